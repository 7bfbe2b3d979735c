"""Keeps text from being read as the tokens that structure a chat."""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from ...workers import stop_if_abandoned

MARK_BYTES = 8
BATCH_PIECES = 256


def new_mark() -> str:
    """Text that no client sends, and that a template's escaping and trimming leave as it is."""
    return f"mark{secrets.token_hex(MARK_BYTES)}"


def first_character_of_any(tokens: Iterable[str]) -> re.Pattern[str]:
    rests = defaultdict(list)
    for token in tokens:
        # At the end of a text, the template may write the last character: <parameter=KEY> does.
        rests[token[0]].append(rf"{re.escape(token[1:-1])}(?:{re.escape(token[-1])}|\Z)")
    choices = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")


class ControlTokens:
    """Neutralises control tokens in a client's text, on its way through a template to the tokenizer.

    `neutralise` puts a mark inside each one, so that neither the template nor the tokenizer sees it. `encode`
    cuts the rendered text at the marks and tokenises the pieces, so the model reads the same characters.

    The control tokens are the special ones, and any other added token that the template holds.
    """

    def __init__(self, tokenizer: Any, template: str, reply_markup: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._mark = new_mark()
        self.ids = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip()
            and (token.special or token.content in template or token.content in reply_markup)
        }
        breakable = {token for token in self.ids if len(token) > 1}
        self._all = first_character_of_any(breakable)
        self._all_but_markup = first_character_of_any(breakable.difference(reply_markup))

    def neutralise(self, value: Any) -> Any:
        """The same text or JSON value, with no control token in any string or key."""
        if isinstance(value, str):
            return self._all.sub(self._marked, value)
        if isinstance(value, list):
            return [self.neutralise(item) for item in value]
        if isinstance(value, dict):
            return {self.neutralise(key): self.neutralise(item) for key, item in value.items()}
        return value

    def neutralise_reply(self, text: str) -> str:
        """The tags of reasoning and of calls stay tokens, since the model wrote them so."""
        return self._all_but_markup.sub(self._marked, text)

    def plain(self, text: str) -> str:
        return text.replace(self._mark, "")

    def encode(self, text: str) -> list[int]:
        first, *others = text.split(self._mark)
        tokens = self._encode(first)
        # SentencePiece puts a space before a text. A newline ahead of each piece takes it, and is dropped.
        newline = self._encode("\n")
        for start in range(0, len(others), BATCH_PIECES):  # a call for each piece would take far longer
            stop_if_abandoned()
            pieces = others[start : start + BATCH_PIECES]
            batch = self._tokenizer(
                [f"\n{piece}" for piece in pieces], add_special_tokens=False, verbose=False
            )
            for piece, led in zip(pieces, batch["input_ids"], strict=True):
                tokens += led[len(newline) :] if led[: len(newline)] == newline else self._encode(piece)
        return tokens

    def _marked(self, first_character: re.Match[str]) -> str:
        """A function and no template, so that other threads can run between matches."""
        return first_character[0] + self._mark

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens
