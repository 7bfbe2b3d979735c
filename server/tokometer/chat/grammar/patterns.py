"""Reads just enough of a regular expression to use it as a part of a larger one."""

import re

# An escape, a class, the opening of a group, flags, or one character.
PIECE = re.compile(
    r"\\.|\[\^?\]?(?:\\.|\[:\w{1,8}:\]|[^\]\\])*+\]?|\(\?(?:<?[=!]|P?<\w{1,64}>|[a-zA-Z-]{0,8}[:)])|.",
    re.DOTALL,
)
FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
NAMED_GROUP = re.compile(r"\(\?P?<\w+>")
LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
WORD_BOUNDARIES = (r"\b", r"\B")
BACK_REFERENCE = re.compile(r"\\[1-9k]")
STARTS = ("^", r"\A")
ENDS = ("$", r"\z")
ANYTHING = "(?s:.*)"
ANCHOR_DEPTH = 4  # of the groups in which anchors are looked for


class Untranslatable(Exception):
    """A valid pattern or grammar has no form that fits where it is needed. The message says why."""


def irregular_part(pattern: str) -> str | None:
    """The first thing in the pattern that llguidance's automata cannot match."""
    for piece in PIECE.findall(pattern):
        if piece in LOOK_AROUNDS:
            return "a look-ahead or a look-behind"
        if piece in WORD_BOUNDARIES:
            return "a word boundary"
        if BACK_REFERENCE.fullmatch(piece):
            return "a back-reference"
    return None


def unanchored(pattern: str, search: bool) -> str:
    """A pattern with no anchors and no named groups, for the whole texts that this one matches.

    With `search`, as in a JSON schema, it is enough that a part of the text matches.
    """
    pieces = ["(?:" if NAMED_GROUP.fullmatch(piece) else piece for piece in PIECE.findall(pattern)]
    flags = pieces.pop(0) if pieces and FLAGS.fullmatch(pieces[0]) else ""
    margin = ANYTHING if search else ""
    return f"(?:{flags}{_unanchored(pieces, margin, margin, ANCHOR_DEPTH)})"


def _unanchored(pieces: list[str], before: str, after: str, depth: int) -> str:
    return "|".join(_unanchored_branch(branch, before, after, depth) for branch in _branches(pieces))


def _unanchored_branch(pieces: list[str], before: str, after: str, depth: int) -> str:
    if pieces and pieces[0] in STARTS:
        before = ""
        pieces = pieces[1:]
    if pieces and pieces[-1] in ENDS:
        after = ""
        pieces = pieces[:-1]
    if not any(piece in STARTS + ENDS for piece in pieces):
        return before + "".join(pieces) + after
    is_one_group = pieces[0].startswith("(") and 0 not in _levels(pieces)[:-1]
    if not (is_one_group and depth):
        raise Untranslatable("it has an anchor in its middle")
    return f"{pieces[0]}{_unanchored(pieces[1:-1], before, after, depth - 1)})"


def _levels(pieces: list[str]) -> list[int]:
    """How many groups are open after each piece."""
    levels = []
    level = 0
    for piece in pieces:
        if piece == ")":
            level -= 1
        elif piece.startswith("(") and not piece.endswith(")"):
            level += 1
        levels.append(level)
    return levels


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for piece, level in zip(pieces, _levels(pieces), strict=True):
        if piece == "|" and level == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches
