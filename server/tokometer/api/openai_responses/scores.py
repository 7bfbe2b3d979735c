"""Finds the tokens that wrote each piece of an answer, for their log-probabilities."""

from ...generation import ScoredToken
from ..adapter import Events


def scores_first(events: Events) -> Events:
    """A token's score follows the events that the token completed. Here it comes before them."""
    reordered: Events = []
    completed: Events = []
    for entry in events:
        _, event = entry
        if isinstance(event, ScoredToken):
            reordered += [entry, *completed]
            completed = []
        else:
            completed.append(entry)
    return reordered + completed


def without_markup(scores: list[ScoredToken], piece: str) -> list[ScoredToken]:
    """The last tokens, as many as spell an answer's first piece. Those before closed the reasoning."""
    unspelled = len(piece.encode())
    start = len(scores)
    while start and unspelled > 0:
        start -= 1
        unspelled -= len(scores[start].piece)
    return scores[start:]
