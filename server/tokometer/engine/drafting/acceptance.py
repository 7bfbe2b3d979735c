"""Measures how often a drafter's guesses are right, by how sure it was of them and by sequence."""

BANDS = 10  # of the probability that the drafter gave its guess
PRIOR_WEIGHT = 1.0  # each band begins with so many guesses, which were as good as the drafter claimed
GUESS_DECAY = 0.995  # at each guess, so that the counts follow the traffic
IDLE_DECAY = 0.999  # at each step with no guess, so that drafting is tried again now and then

TOLERATED_MISSES = 4  # drafts in a row whose first guess was wrong
RESTS = (16, 64, 256)  # the tokens that a sequence then goes without, after each further miss


def band_of(confidence: float) -> int:
    return min(int(confidence * BANDS), BANDS - 1)


class Acceptance:
    """Counts of recent guesses and hits. A guess counts only if those before it in its draft were right."""

    def __init__(self) -> None:
        self._guesses = [0.0] * BANDS
        self._hits = [0.0] * BANDS

    def record(self, confidence: float, hit: bool) -> None:
        self._decay(GUESS_DECAY)
        band = band_of(confidence)
        self._guesses[band] += 1
        if hit:
            self._hits[band] += 1

    def idle(self) -> None:
        self._decay(IDLE_DECAY)

    def chance(self, confidence: float) -> float:
        """That a guess is right, once it has been made."""
        return self._rate(band_of(confidence))

    def worth(self, reached: float, row_price: float) -> float:
        """The tokens that one more guess is expected to gain, if `reached` is the chance that it is needed.

        The guess will be verified only if it then seems worth its row.
        """
        weights = [guesses + PRIOR_WEIGHT for guesses in self._guesses]
        gains = (max(0.0, reached * self._rate(band) - row_price) for band in range(BANDS))
        return sum(weight * gain for weight, gain in zip(weights, gains, strict=True)) / sum(weights)

    @property
    def mean(self) -> float:
        """The chance of a guess that has yet to be made."""
        return self.worth(reached=1.0, row_price=0.0)

    def _rate(self, band: int) -> float:
        claimed = (band + 0.5) / BANDS
        return (self._hits[band] + PRIOR_WEIGHT * claimed) / (self._guesses[band] + PRIOR_WEIGHT)

    def _decay(self, factor: float) -> None:
        self._guesses = [count * factor for count in self._guesses]
        self._hits = [count * factor for count in self._hits]


class Streak:
    """One sequence's run of useless drafts. It shows at once what the counts take many guesses to learn."""

    def __init__(self) -> None:
        self._misses = 0
        self._rests_until = 0

    def record(self, hit: bool, length: int) -> None:
        """`length` is the sequence's."""
        self._misses = 0 if hit else self._misses + 1
        if self._misses > TOLERATED_MISSES:
            rest = RESTS[min(self._misses - TOLERATED_MISSES, len(RESTS)) - 1]
            self._rests_until = length + rest

    def rests_at(self, length: int) -> bool:
        return length < self._rests_until
