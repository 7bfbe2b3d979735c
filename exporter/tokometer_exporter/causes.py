"""Divides a request's whole time among its causes. docs/accounting.md defines each."""

from typing import Literal, NamedTuple, get_args

Cause = Literal[
    "preparing",
    "model_load",
    "waiting",
    "own_prefill",
    "own_decode",
    "others_prefill",
    "others_decode",
    "other_models",
    "preempted",
    "unfinished_step",
    "own_images",
    "others_images",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)  # each is a column of the history, so a new one needs a migration


class EngineTime(NamedTuple):
    """How one model's engine has spent its seconds so far."""

    prefill: float = 0.0
    decode: float = 0.0
    without_turn: float = 0.0
    images: float = 0.0  # a part of `prefill`


class Stopwatch:
    """Gives each second of one request to exactly one cause.

    The request is always in one `state`, which gets the time that passes, less what the engine spent on
    others meanwhile. That part is read from the engine's totals when the state ends, so a step costs nothing
    here, however many requests wait.
    """

    def __init__(self, arrival: float, engine: EngineTime) -> None:
        self.state: Cause = "waiting"
        self._seconds = dict.fromkeys(CAUSES, 0.0)
        self._since = arrival
        self._engine_then = engine
        self._own_prefill = 0.0  # in this state
        self._own_images = 0.0  # likewise

    def switch(self, state: Cause, at: float, engine: EngineTime) -> None:
        self._seconds = self.read(at, engine)
        self.state = state
        self._since = max(self._since, at)
        self._engine_then = engine
        self._own_prefill = 0.0
        self._own_images = 0.0

    def claim_prefill(self, seconds: float) -> None:
        """So much of the engine's prefill was for this request."""
        self._own_prefill += seconds

    def claim_images(self, seconds: float) -> None:
        """So much of the engine's encoding was of this request's images."""
        self._own_images += seconds

    def read(self, at: float, engine: EngineTime, stepping_since: float | None = None) -> dict[Cause, float]:
        """The seconds from the arrival to `at`, by cause.

        Whose work a step does is known only when it ends. `stepping_since` is when the one under way began.
        """
        seconds = self._seconds.copy()
        left = max(0.0, at - self._since)
        if stepping_since is not None and self.state in ("own_prefill", "own_decode"):
            seconds["unfinished_step"] = min(max(0.0, at - stepping_since), left)
            left -= seconds["unfinished_step"]
        for cause, amount in self._interruptions(engine):
            taken = min(max(0.0, amount), left)
            seconds[cause] += taken
            left -= taken
        seconds[self.state] += left
        return seconds

    def _interruptions(self, engine: EngineTime) -> list[tuple[Cause, float]]:
        """What the present state's time may have gone to instead."""
        then = self._engine_then
        other_models = engine.without_turn - then.without_turn
        images = engine.images - then.images
        others_images = images - self._own_images
        others_prefill = engine.prefill - then.prefill - images - self._own_prefill
        match self.state:
            case "waiting" | "preempted":
                return [("own_images", self._own_images), ("other_models", other_models)]
            case "own_prefill":
                return [
                    ("own_images", self._own_images),
                    ("others_images", others_images),
                    ("others_prefill", others_prefill),
                    ("others_decode", engine.decode - then.decode),
                    ("other_models", other_models),
                ]
            case "own_decode":  # streams share the reading of the weights, so that is nobody else's
                return [
                    ("own_images", self._own_images),
                    ("others_images", others_images),
                    ("others_prefill", others_prefill),
                    ("own_prefill", self._own_prefill),
                    ("other_models", other_models),
                ]
            case _:
                return []
