"""Tokens and seconds by depth: the number of tokens that a sequence already holds."""

from dataclasses import dataclass, field

FIRST_BAND_TOKENS = 256
# Each band's lower bound. The last band has no end. Labels and histories hold these, so they never change.
DEPTH_BANDS = (0, *(FIRST_BAND_TOKENS << doublings for doublings in range(10)))
LAST_BAND = len(DEPTH_BANDS) - 1


def band_of(depth: int) -> int:
    """Its place in DEPTH_BANDS."""
    return min((depth // FIRST_BAND_TOKENS).bit_length(), LAST_BAND)


@dataclass(slots=True)
class DepthTotals:
    """One phase's share of the request counters, for each band."""

    tokens: list[int] = field(default_factory=lambda: [0] * len(DEPTH_BANDS))
    seconds: list[float] = field(default_factory=lambda: [0.0] * len(DEPTH_BANDS))

    def add(self, depth: int, tokens: int, seconds: float) -> None:
        band = band_of(depth)
        self.tokens[band] += tokens
        self.seconds[band] += seconds
