"""Makes text safe for a terminal."""


def printable(text: str) -> str:
    """With escapes for what would break the line or steer a terminal. A name may hold anything."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
