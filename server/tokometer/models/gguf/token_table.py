"""Reads a GGUF file's list of tokens, and checks it."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ...errors import StartupError
from ..files import Integer
from .header import Header, damage, refusal
from .metadata import Metadata

PREFIX = "tokenizer.ggml."
ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")
NO_TOKEN = (-1, 0xFFFF_FFFF)  # how a converter copies a config's -1
SHOWN_CHARACTERS = 40

PADDING = re.compile(r"\[PAD\d+\]")  # what a converter calls a row of the embeddings that has no token
TAG = re.compile(r"<[^<>]*[A-Za-z][^<>]*>")
# Never text, though a converter marks them so if it did not find the added tokens, or wants them printed.
CONTROL_MARKS = (
    *("<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "<|eot_id|>", "<|eom_id|>"),
    *("<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", "<|tool>", "<tool|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
)


@dataclass(frozen=True)
class TokenTable:
    """A vocabulary, without the padding at its end. A token's id is its place in `texts` and `types`.

    The texts are distinct, not empty and valid Unicode, and every id in `roles` has one.
    """

    texts: list[str]
    types: list[int]  # values of TokenType
    ids: dict[str, int]
    roles: dict[str, int]  # those of ROLES that the file names
    stored_count: int  # with the padding

    def of_type(self, *types: TokenType) -> list[str]:
        wanted = {int(kind) for kind in types}
        return [text for text, kind in zip(self.texts, self.types, strict=True) if kind in wanted]


def shown(text: str) -> str:
    """A file's text, short and on one line."""
    return repr(text[:SHOWN_CHARACTERS])


def read_list(header: Header, name: str, kinds: set[type], count: int | None = None) -> list[Any]:
    """A long list, which an error names and does not quote. `count` is the number of tokens."""
    key = PREFIX + name
    if key not in header.metadata:
        raise refusal(header.path, f"it lacks the key {key}")
    values = header.metadata[key]
    if not isinstance(values, list) or not set(map(type, values)) <= kinds:
        raise damage(header.path, f"{key} is not a list of {'texts' if str in kinds else 'numbers'}")
    if count is not None and len(values) != count:
        raise damage(header.path, f"{key} has {len(values):,} values for {count:,} tokens")
    return values


def read_merges(header: Header, ids: dict[str, int]) -> list[tuple[str, str]]:
    """They are checked here because the tokenizers library panics at some bad ones."""
    merges: list[tuple[str, str]] = []
    for merge in read_list(header, "merges", {str}):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damage(header.path, f"merge {len(merges)}, {shown(merge)}, names a token that it lacks")
        merges.append((left, right))
    return merges


def is_unicode(text: str) -> bool:
    """The header keeps bytes that are not UTF-8 as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_roles(header: Header, count: int) -> dict[str, int]:
    roles = {}
    for role in ROLES:
        key = f"{PREFIX}{role}_token_id"
        token = Metadata(header).get(key, Integer)
        if token is None or token in NO_TOKEN:
            continue
        if not 0 <= token < count:
            raise damage(header.path, f"{key} is {token}, and the vocabulary has ids from 0 to {count - 1}")
        roles[role] = token
    return roles


def count_before_padding(texts: list[str], types: list[int], least: int) -> int:
    """Older converters gave the padding the type of a user's token."""
    count = len(texts)
    while count > least and types[count - 1] != TokenType.NORMAL and PADDING.fullmatch(texts[count - 1]):
        count -= 1
    return count


def bad_texts(header: Header, texts: list[str]) -> StartupError:
    for token, text in enumerate(texts):
        if not text:
            return damage(header.path, f"token {token} is empty")
        if not is_unicode(text):
            return damage(header.path, f"token {token}, {shown(text)}, is not UTF-8")
    [(repeated, _)] = Counter(texts).most_common(1)
    return damage(header.path, f"it has the token {shown(repeated)} twice")


def read_token_table(header: Header) -> TokenTable:
    """Raises StartupError."""
    stored = read_list(header, "tokens", {str})
    if not stored:
        raise damage(header.path, f"{PREFIX}tokens is empty")
    types = read_list(header, "token_type", {int}, len(stored))
    if unknown := set(types).difference(TokenType):
        raise damage(header.path, f"token {types.index(min(unknown))} has the unknown type {min(unknown)}")
    roles = read_roles(header, len(stored))

    count = count_before_padding(stored, types, least=max(roles.values(), default=0) + 1)
    texts = stored[:count]
    types = types[:count]
    ids = dict(zip(texts, range(count), strict=True))
    if len(ids) < count or "" in ids or not is_unicode("".join(texts)):
        raise bad_texts(header, texts)

    # A role's id may be a config's stale default. Then it names a word, which must stay one.
    named_tags = [texts[token] for token in roles.values() if TAG.fullmatch(texts[token])]
    for text in ids.keys() & {*CONTROL_MARKS, *named_tags}:
        if types[ids[text]] not in (TokenType.UNKNOWN, TokenType.BYTE):
            types[ids[text]] = TokenType.CONTROL
    return TokenTable(texts, types, ids, roles, len(stored))
