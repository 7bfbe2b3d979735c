"""Refuses a text that is far too long. Tokenising all of it could take a minute and gigabytes."""

from typing import Any

from ..errors import RequestError

PIECE_CHARACTERS = 32 << 10
SHORT_CHARACTERS = 256 << 10  # a text up to this long is not checked
ALWAYS_COUNTED_TOKENS = 128 << 10  # so that a client is told by how much a prompt overruns a small context


def too_long(ctx: int, tokens: str, field: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {ctx} tokens. However, the prompt has {tokens} tokens, "
        "which leaves no room for a reply.",
        field,
        "context_length_exceeded",
    )


def check_rough_length(tokenizer: Any, text: str, ctx: int, field: str) -> None:
    """Count a long text's tokens piece by piece, and stop as soon as there are far too many.

    Each cut may add a token or so to the count. The limit is a whole context too high, which covers that.
    """
    if len(text) <= SHORT_CHARACTERS:
        return
    limit = max(2 * ctx, ALWAYS_COUNTED_TOKENS)
    count = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        piece = text[start : start + PIECE_CHARACTERS]
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > limit:
            raise too_long(ctx, f"over {limit}", field)
