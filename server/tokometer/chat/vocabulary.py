"""The bytes that each token stands for."""

import json
import re
from collections.abc import Collection
from typing import Any

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SENTENCEPIECE_SPACE = "\u2581"


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable Latin-1 bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def decoder_steps(backend: Any) -> dict[str, Any]:
    """The settings of each step of a tokenizer's decoder, by the step's type."""
    if not backend.decoder:
        return {}
    decoder = json.loads(backend.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}


def pads_start(steps: dict[str, Any]) -> bool:
    """SentencePiece puts a space before the first word, which is no part of the text."""
    return "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"


class Vocabulary:
    """Decodes one token at a time, to bytes, since a token may hold only part of a character.

    It reads byte-level BPE and SentencePiece vocabularies. An id that has no token gives no bytes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self._special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        steps = decoder_steps(self._backend)
        self._alphabet = byte_level_alphabet() if "ByteLevel" in steps else None
        self.pads_start = pads_start(steps)
        self._pieces: dict[int, bytes] = {}  # so that a reply's many scores share their bytes

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        name: str = self._backend.id_to_token(token) or ""  # models pad their vocabulary
        if self._alphabet:
            return bytes(self._alphabet.get(character, ord("?")) for character in name)
        if byte := BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace(SENTENCEPIECE_SPACE, " ").encode()

    def visible_piece(self, token: int, markers: Collection[str]) -> bytes:
        """Special tokens are no text, but for the markers that a parser is looking for."""
        return b"" if token in self._special and self._added[token] not in markers else self.piece(token)

    def text(self, tokens: list[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def added_token(self, text: str) -> int | None:
        return next((number for number, content in self._added.items() if content == text), None)
