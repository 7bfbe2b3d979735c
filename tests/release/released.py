"""Reads the lists, and fails if an item has left one."""

from pathlib import Path

import pytest

LISTS = Path(__file__).with_name("lists")
CORRECTIONS = Path(__file__).with_name("corrections.txt")


def corrections():
    """For each released item that was a wrong result, the item that must be offered in its place."""
    corrected = {}
    for line in CORRECTIONS.read_text().splitlines():
        if line and not line.startswith("#"):
            item, right_type = line.split(" -> ")
            field, _ = item.rsplit(" ", 1)
            corrected[item] = f"{field} {right_type}"
    return corrected


def check_each(name, is_offered):
    corrected = corrections()
    released = [corrected.get(item, item) for item in (LISTS / f"{name}.txt").read_text().splitlines()]
    assert released
    if missing := [item for item in released if not is_offered(item)]:
        pytest.fail("\n".join([f"Released in {name}.txt, and no longer offered:", *missing]), pytrace=False)


def check(name, today):
    """An item may have grown after a comma, as the log line does when it gains a field."""
    today = set(today)
    check_each(name, lambda item: item in today or any(other.startswith(f"{item}, ") for other in today))
