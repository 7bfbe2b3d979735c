"""How hard a model is to think, and how much it is to say."""

from itertools import takewhile
from typing import Any, Literal

from ..generation import Message

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


def effort_options(effort: Effort | None, variables: dict[str, Any]) -> dict[str, Any]:
    """Fields of a Chat. The template's own switch, if it is among the variables, wins over the effort."""
    given = {name: value for name, value in variables.items() if value is not None}
    switch = given.get("enable_thinking", given.get("thinking"))
    by_effort = effort not in ("none", "minimal") if effort else None
    return {
        "thinking": switch if isinstance(switch, bool) else by_effort,
        "template_variables": {"reasoning_effort": effort} | given if effort else given,
    }


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    """Open models have no such setting, so they are told, after the opening system messages."""
    if verbosity == "medium":
        return messages
    opening = list(takewhile(lambda message: message.role == "system", messages))
    wish = Message("system", "Answer briefly." if verbosity == "low" else "Answer in detail.")
    return [*opening, wish, *messages[len(opening) :]]
