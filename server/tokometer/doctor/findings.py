"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    """A failure means that no model could be served, and a warning that one could, with a loss."""

    subject: str
    text: str
    status: Status = "ok"
    advice: str = ""  # what to do about a warning or a failure


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB"
