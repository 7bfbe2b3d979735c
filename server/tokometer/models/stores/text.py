"""Writes sizes and names for people."""

UNITS = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def size_text(nbytes: float) -> str:
    unit, size = next((each for each in UNITS if nbytes >= each[1]), UNITS[-1])
    return f"{nbytes / size:,.1f} {unit}"


def printable(text: str) -> str:
    """With escapes for what would break the line or steer a terminal. A file's name may hold anything."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
