"""A released import path for these names. They are defined in `records`."""

from .records import Done, Finish, Outcome, Refusal, Work, ratio

__all__ = ["Done", "Finish", "Outcome", "Refusal", "Work", "ratio"]
