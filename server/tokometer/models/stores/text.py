"""Writes sizes for people."""

UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def size_text(nbytes: float) -> str:
    unit, size = next((each for each in UNITS if nbytes >= each[1]), UNITS[-1])
    return f"{nbytes / size:,.1f} {unit}"
