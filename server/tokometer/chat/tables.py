"""What is worked out once for a request, so that reading its replies on the event loop is cheap."""

from collections.abc import Sequence

from .parsing.parameters import ToolParameters
from .shape import ReplyShape
from .stops import StopStrings


def spares_reasoning(stop: str, shape: ReplyShape) -> bool:
    """A stop string is meant for the answer, unless it holds one of the reasoning's own tags."""
    tags = shape.reasoning
    return tags is not None and tags.open not in stop and tags.close not in stop


class ReplyTables:
    """All the choices share these. Building them takes time that the client chooses."""

    def __init__(self, shape: ReplyShape, stops: Sequence[str] = ()) -> None:
        self.stops_anywhere = StopStrings([stop for stop in stops if not spares_reasoning(stop, shape)])
        self.stops_in_answer = StopStrings([stop for stop in stops if spares_reasoning(stop, shape)])
        self.tools = ToolParameters(shape.tools)
