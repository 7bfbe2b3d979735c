"""Finds the parts of a recursive definition that can come to an end."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Part = TypeVar("Part", bound=Hashable)


def finite_parts(needs: Mapping[Part, Sequence[Sequence[Part]]]) -> set[Part]:
    """A part is finite once each of its needs is met, and any finite part that a need lists meets it.

    This takes linear time, and does not recurse.
    """
    meets = defaultdict(list)
    for part, own in needs.items():
        for number, need in enumerate(own):
            for option in need:
                meets[option].append((part, number))
    unmet = {part: set(range(len(own))) for part, own in needs.items()}
    waiting = [part for part in needs if not unmet[part]]
    finite = set(waiting)
    while waiting:
        for part, number in meets[waiting.pop()]:
            unmet[part].discard(number)
            if not unmet[part] and part not in finite:
                finite.add(part)
                waiting.append(part)
    return finite
