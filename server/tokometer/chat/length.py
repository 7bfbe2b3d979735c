"""Refuses a text that is far too long. Tokenising all of it could take a minute and gigabytes."""

from typing import Any

from ..errors import RequestError
from ..workers import stop_if_abandoned

PIECE_CHARACTERS = 32 << 10
SHORT_CHARACTERS = 256 << 10  # a text up to this long is not checked
ALWAYS_COUNTED_TOKENS = 128 << 10  # so that a client is told by how much a prompt overruns a small context
# Tokenising costs by the character, and one token may stand for a run of a hundred. Prose has about four.
MAX_CHARACTERS_PER_TOKEN = 16
ALWAYS_READ_CHARACTERS = 1 << 20


def too_long(ctx: int, tokens: str, field: str, more: str = "") -> RequestError:
    return RequestError(
        f"This model's maximum context length is {ctx} tokens. However, the prompt has {tokens} tokens, "
        f"which leaves no room for a reply.{more}",
        field,
        "context_length_exceeded",
    )


def check_rough_length(tokenizer: Any, text: str, ctx: int, field: str) -> None:
    """Count a long text's tokens piece by piece, and stop as soon as it is far too long to tokenise whole.

    Each cut may add a token or so to the count. The limit is a whole context too high, which covers that.
    """
    stop_if_abandoned()
    if len(text) <= SHORT_CHARACTERS:
        return
    max_tokens = max(2 * ctx, ALWAYS_COUNTED_TOKENS)
    max_characters = max(MAX_CHARACTERS_PER_TOKEN * ctx, ALWAYS_READ_CHARACTERS)
    starts = range(0, min(len(text), max_characters), PIECE_CHARACTERS)
    count = 0
    for start in starts:
        piece = text[start : start + PIECE_CHARACTERS]
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > max_tokens:
            raise too_long(ctx, f"over {max_tokens}", field)
        stop_if_abandoned()
    if len(text) > max_characters:
        if (without_cuts := count - len(starts)) > ctx:
            raise too_long(ctx, f"over {without_cuts}", field)
        raise RequestError(f"{field}: the text has over {max_characters} characters", field, "limit_exceeded")
