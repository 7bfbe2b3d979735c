"""Predicts how long a drafter's passes take."""

from ..peaks import Peaks

SMOOTHING = 0.1  # the weight of the newest pass in the slowness
LARGEST_JUMP = 2.0  # a pass may be interrupted, so it counts as at most this many times its prediction
IDLE_DECAY = 0.998  # at each step with no pass, so that one busy spell does not end drafting for good


class PassTimer:
    """Takes a pass's time at the machine's peaks, times how much slower than that the last ones were."""

    def __init__(self, peaks: Peaks) -> None:
        self._peaks = peaks
        self._slowness = 1.0

    def seconds(self, bytes_read: int, operations: int) -> float:
        return self._slowness * self._peaks.seconds_for(bytes_read, operations)

    def record(self, seconds: float, bytes_read: int, operations: int) -> None:
        at_peak = self._peaks.seconds_for(bytes_read, operations)
        slowness = min(seconds / at_peak, LARGEST_JUMP * self._slowness)
        self._slowness += SMOOTHING * (slowness - self._slowness)

    def idle(self) -> None:
        self._slowness = min(self._slowness, max(1.0, IDLE_DECAY * self._slowness))
