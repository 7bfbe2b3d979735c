"""Builds a SentencePiece BPE tokenizer, which GGUF calls `llama`, or `gemma4` if it lists the merges."""

import math
import re
from typing import Literal

from gguf import TokenType
from pydantic import StrictBool
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from .header import Header, damage
from .metadata import Metadata
from .token_table import PREFIX, TokenTable, read_list, read_merges, shown

SPACE = "\u2581"
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
LONGEST_PIECE = 256  # far above any model's; finding a piece's merges takes the square of its length


def read_scores(header: Header, table: TokenTable) -> list[float]:
    """The higher a piece's score, the sooner it is merged."""
    scores = read_list(header, "scores", {float, int}, table.stored_count)[: len(table.texts)]
    if any(map(math.isnan, scores)):
        raise damage(header.path, f"{PREFIX}scores holds values that are not numbers")
    if len({scores[table.ids[piece]] for piece in table.of_type(TokenType.NORMAL)}) > 1:
        return scores
    # A converter that had only tokenizer.json gives all one score. The ids are in the order of the real
    # ones, but for runs of spaces, which are merged last.
    return [0.0 if piece.strip(SPACE) else -1.0 for piece in table.texts]


def derive_merges(header: Header, table: TokenTable) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a piece, so each way to split a piece is a merge."""
    scores = read_scores(header, table)
    pieces = table.of_type(TokenType.NORMAL)
    if len(longest := max(pieces, key=len, default="")) > LONGEST_PIECE:
        raise damage(header.path, f"the token {shown(longest)} has more than {LONGEST_PIECE} characters")
    known = set(pieces)
    pieces.sort(key=lambda piece: -scores[table.ids[piece]])
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]


def check_bytes(header: Header, table: TokenTable) -> None:
    for text in table.of_type(TokenType.BYTE):
        if not BYTE_TOKEN.fullmatch(text):
            raise damage(header.path, f"token {table.ids[text]}, {shown(text)}, names no byte")


def space_prefix(only_first: bool) -> pre_tokenizers.PreTokenizer:
    """Puts a space before a text, even one that starts with a space, as SentencePiece does.

    After a control token a space is added only if there is none, since templates write their own there.
    """
    before_the_text = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
    scheme = "never" if only_first else "always"
    after_control_tokens = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    return pre_tokenizers.Sequence([before_the_text, after_control_tokens])


def sentencepiece_tokenizer(header: Header, table: TokenTable, lists_merges: bool = False) -> Tokenizer:
    """It has no added tokens yet. Raises StartupError."""
    check_bytes(header, table)
    unknown = next(iter(table.of_type(TokenType.UNKNOWN)), None)
    merges = read_merges(header, table.ids) if lists_merges else derive_merges(header, table)
    model = models.BPE(table.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    keys = Metadata(header, PREFIX)
    # Google's own files do not say that Gemma has no space before a text.
    usual = "never" if header.metadata.get("general.architecture") in ("gemma3", "gemma4") else "always"
    scheme = keys.get("metaspace.prepend_scheme", Literal["always", "first", "never"], usual)
    if keys.get("add_space_prefix", StrictBool, scheme != "never"):
        tokenizer.pre_tokenizer = space_prefix(only_first=scheme == "first")
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
