"""The states of a model's engine, and the moves between them."""

from collections.abc import Mapping
from enum import Enum, auto


class State(Enum):
    """Where one model's engine stands. It alone decides whether the model takes requests and holds memory."""

    # While the server starts. Requests are refused.
    NEW = auto()
    DOWNLOADING = auto()
    READING = auto()  # the config and the tokenizer; then it waits here for the other models
    STARTING = auto()  # the server's first model loads
    # Requests are accepted. They run in SERVING, and are held in the others.
    UNLOADED = auto()
    LOADING = auto()  # on demand; the wait for memory is part of it
    SERVING = auto()
    PAUSED = auto()  # the running requests finish, so that the model can make room for another
    UNLOADING = auto()  # to make room, or because it has been idle for too long
    # After a crash, a hang or a failed load. Requests are refused.
    BACKING_OFF = auto()
    RESTARTING = auto()  # a sole model loads again at once; one of several becomes UNLOADED instead
    # The server is ending. Any state may move here.
    STOPPED = auto()

    @property
    def accepts_requests(self) -> bool:
        return self in (State.UNLOADED, State.LOADING, State.SERVING, State.PAUSED, State.UNLOADING)

    @property
    def loaded(self) -> bool:
        return self in (State.SERVING, State.PAUSED)

    @property
    def phase(self) -> str:
        """The word that /health and a 503 have for this state."""
        return "ok" if self.accepts_requests else PHASES[self]

    def may_become(self, other: "State") -> bool:
        return other is State.STOPPED or other in MOVES[self]


MOVES: Mapping[State, tuple[State, ...]] = {
    State.NEW: (State.DOWNLOADING,),
    State.DOWNLOADING: (State.READING,),
    State.READING: (State.STARTING, State.UNLOADED),
    State.STARTING: (State.SERVING,),
    State.UNLOADED: (State.LOADING,),
    State.LOADING: (State.SERVING, State.BACKING_OFF),
    State.SERVING: (State.PAUSED, State.UNLOADING, State.BACKING_OFF),
    State.PAUSED: (State.SERVING, State.UNLOADING, State.BACKING_OFF),
    State.UNLOADING: (State.UNLOADED,),
    State.BACKING_OFF: (State.RESTARTING, State.UNLOADED),
    State.RESTARTING: (State.SERVING, State.BACKING_OFF),
    State.STOPPED: (),
}

PHASES: Mapping[State, str] = {
    State.NEW: "starting",
    State.DOWNLOADING: "downloading",
    State.READING: "loading",
    State.STARTING: "loading",
    State.BACKING_OFF: "restarting",
    State.RESTARTING: "restarting",
    State.STOPPED: "stopping",
}
