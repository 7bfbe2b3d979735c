"""A call as a model wrote it, and the rule on which of those count."""

from dataclasses import dataclass

from ...generation import Reasoning
from ..shape import ReplyShape


@dataclass(frozen=True, slots=True)
class WrittenCall:
    name: str
    arguments: str  # a JSON object
    source: str  # its text in the reply, with its tags


Part = str | WrittenCall  # of a reply; their texts, joined, are the reply's
Section = Reasoning | Part  # a plain text is a piece of the answer


def is_call(shape: ReplyShape, name: str, well_formed: bool) -> bool:
    """Whether this name makes a call.

    A well-formed call of an unknown tool is passed on, so that the client can tell the model. In any other
    form, only the name of a callable tool shows that a call was meant.
    """
    if shape.tool(name):
        return True
    return well_formed and bool(name) and name.isprintable() and name not in shape.barred_tools
