"""Predicts how long a drafter's passes take."""

from ..peaks import Peaks

SMOOTHING = 0.1  # the weight of the newest pass in the slowness
LARGEST_JUMP = (
    2.0  # a pass counts as at most this many times as slow as expected, since it may be interrupted
)
IDLE_DECAY = 0.998  # at each step with no pass, so that one busy spell does not end drafting for good


class PassTimer:
    """Takes a pass's time at the machine's peaks, times how much slower than that the last ones were."""

    def __init__(self, peaks: Peaks) -> None:
        self._peaks = peaks
        self._slowness = 1.0

    def seconds(self, bytes_read: int, operations: int) -> float:
        return self._slowness * self._seconds_at_peak(bytes_read, operations)

    def record(self, seconds: float, bytes_read: int, operations: int) -> None:
        slowness = min(seconds / self._seconds_at_peak(bytes_read, operations), LARGEST_JUMP * self._slowness)
        self._slowness += SMOOTHING * (slowness - self._slowness)

    def idle(self) -> None:
        self._slowness = min(self._slowness, max(1.0, IDLE_DECAY * self._slowness))

    def _seconds_at_peak(self, bytes_read: int, operations: int) -> float:
        return bytes_read / self._peaks.bytes_per_second + operations / self._peaks.operations_per_second
