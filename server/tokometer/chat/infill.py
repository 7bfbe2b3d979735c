"""Writes the prompt that asks a model for the text between a prefix and a suffix."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from ..errors import RequestError
from ..generation import ContextFile, Infill, Prompt
from .length import check_rough_length
from .vocabulary import decoder_steps, pads_start


@dataclass(frozen=True)
class InfillFormat:
    """How a family spells its tokens. A new family is a row of FORMATS."""

    prefix: str
    suffix: str
    middle: str | None  # None: the suffix comes first, and the model goes on from the prefix
    # A family whose chat models learnt the task as a user's message has this text in its chat template.
    chat_mark: str | None = None


FORMATS = (
    # Qwen, CodeGemma, and Granite 4, whose mark this is
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|start_of_role|>"),
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    InfillFormat("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    InfillFormat("<PRE>", "<SUF>", "<MID>"),
    InfillFormat("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillFormat("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
# Of each of these two, a tokenizer's first is used.
REPOSITORY_TOKENS = ("<|repo_name|>", "<|fim_repo|>", "<|reponame|>", "<repo_name>", "<reponame>")
FILE_TOKENS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|filename|>", "<filename>")
# A chat model's config may name only the end of a turn, and a middle ends as a document does.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>", "<|EOT|>", "▁<EOT>", "<EOT>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
)
# The formats want these two names, and clients send neither.
REPOSITORY_NAME = "project"
EDITED_FILE_NAME = "file"

TAG = re.compile(r"▁?<.+>|\[.+\]")
SENTINEL = "\u263a"  # merges with nothing that follows it


class PlainEncoder:
    """Encodes text in which a control token's spelling is ordinary text.

    transformers can do that only for tokens that are marked special, and Qwen's and Granite's are not.
    """

    def __init__(self, tokenizer: Any) -> None:
        backend = tokenizer.backend_tokenizer
        words = {
            number: token
            for number, token in tokenizer.added_tokens_decoder.items()
            if not (token.special or TAG.fullmatch(token.content))  # such as a run of spaces
        }
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.add_tokens(list(words.values()))
        self._true_ids = {self._plain.token_to_id(token.content): number for number, token in words.items()}
        self._pads_start = pads_start(decoder_steps(backend))

    def encode(self, text: str) -> list[int]:
        [encoding] = self._plain.encode_batch([text])  # `encode` would hold the GIL
        return [self._true_ids.get(token, token) for token in encoding.ids]

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        if not self._pads_start:
            return self.encode(text)
        return self.encode(SENTINEL + text)[len(self.encode(SENTINEL)) :]


class InfillTemplate:
    """Turns a prefix, a suffix and other files into a prompt's tokens, by the tokenizer's own markers:

        BOS  REPOSITORY project  FILE a.py …  FILE b.py …  FILE file  PREFIX …  SUFFIX …  MIDDLE

    The other files come first, where the prefix cache keeps them while the user types.
    It is not safe to use from two threads.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._encoder = PlainEncoder(tokenizer)
        self._format = next(filter(self._has_tokens_of, FORMATS), None)
        self._repository_token = self._tokens(*REPOSITORY_TOKENS)[:1]
        self._file_token = self._tokens(*FILE_TOKENS)[:1]
        self._start, self._end = self._frame()
        # A model that starts another file or another gap has finished this one.
        markers = [self._format.prefix, self._format.suffix, self._format.middle] if self._format else []
        self.end_tokens = frozenset(self._tokens(*END_TOKENS, *REPOSITORY_TOKENS, *FILE_TOKENS, *markers))

    @property
    def supported(self) -> bool:
        return self._format is not None

    def encode(self, prefix: Prompt, infill: Infill, field: str, ctx: int, reply_room: int) -> list[int]:
        """The oldest of the other files are dropped, as far as that helps to leave `reply_room` tokens.

        Only a text that is far longer than `ctx` is refused here. The caller checks the exact length.
        """
        gap = self._gap(prefix, infill, field, ctx)
        room = ctx - reply_room - len(self._start) - len(gap) - len(self._end)
        return [*self._start, *self._other_files(infill.files, room), *gap, *self._end]

    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens before and after all else: a BOS if the model has one, or a chat's around a message."""
        tokenizer = self._tokenizer
        chat_mark = self._format.chat_mark if self._format else None
        if chat_mark and chat_mark in str(tokenizer.chat_template):
            message = {"role": "user", "content": SENTINEL}
            with suppress(TemplateError):
                chat = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
                start, _, end = chat.partition(SENTINEL)
                encode = partial(tokenizer.encode, add_special_tokens=False)
                return encode(start), encode(end)
        return [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id], []

    def _gap(self, prefix: Prompt, infill: Infill, field: str, ctx: int) -> list[int]:
        format = self._format
        if not format:
            raise RequestError(
                f"{infill.suffix_field}: this model has no tokens to fill in the middle; serve a code model "
                "such as ibm-granite/granite-4.0-350m, or send /v1/completions a prompt with no suffix",
                infill.suffix_field,
                "unsupported_value",
            )
        if isinstance(prefix, str):
            check_rough_length(self._tokenizer, prefix, ctx, field)
            prefix = self._encoder.encode(prefix)
        check_rough_length(self._tokenizer, infill.suffix, ctx, infill.suffix_field)
        before = self._tokens(format.prefix) + prefix
        after = self._tokens(format.suffix) + self._encoder.encode_continuation(infill.suffix)
        return before + after + self._tokens(format.middle) if format.middle else after + before

    def _other_files(self, files: list[ContextFile], room: int) -> list[int]:
        """The newest files that fit, whole and in order, with the headings around them."""
        encode = self._encoder.encode_continuation
        opening = self._repository_token + encode(f"{REPOSITORY_NAME}\n") if self._repository_token else []
        closing = self._file_token + encode(f"{EDITED_FILE_NAME}\n") if self._file_token else []
        room -= len(opening) + len(closing)
        kept = []
        for file in reversed(files):
            tokens = self._file(file, room)
            if tokens is None:
                break
            kept.append(tokens)
            room -= len(tokens)
        if not kept:
            return []
        return [*opening, *(token for tokens in reversed(kept) for token in tokens), *closing]

    def _file(self, file: ContextFile, room: int) -> list[int] | None:
        """None if it does not fit."""
        text = f"{file.name}\n{file.text}" if self._file_token else f"{file.name}\n{file.text}\n\n"
        try:
            check_rough_length(self._tokenizer, text, room, "input_extra")
        except RequestError:
            return None
        tokens = self._file_token + self._encoder.encode_continuation(text)
        return tokens if len(tokens) <= room else None

    def _has_tokens_of(self, format: InfillFormat) -> bool:
        return all(self._tokens(name) for name in (format.prefix, format.suffix, format.middle) if name)

    def _tokens(self, *names: str | None) -> list[int]:
        """The ids of those that the tokenizer has."""
        ids = [self._tokenizer.backend_tokenizer.token_to_id(name) for name in names if name]
        return [number for number in ids if number is not None]
