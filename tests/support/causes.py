"""Compares a finished request's causes."""

import pytest


def named(done):
    """The seconds of each cause that has any."""
    return pytest.approx({cause: seconds for cause, seconds in done.causes.items() if seconds})
