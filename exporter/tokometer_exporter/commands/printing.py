"""Makes text safe for a terminal."""


def printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
