"""Turns the inputs of an embedding or a reranking request into one model's tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..chat.length import MAX_CHARACTERS_PER_TOKEN, PIECE_CHARACTERS, check_rough_length
from ..chat.vocabulary import Vocabulary
from ..errors import RequestError
from ..models.checkpoint import Checkpoint
from ..models.config import BYTES_32_BIT, EncoderConfig, FallbackConfig
from ..pooling import PoolingRequest
from ..workers import stop_if_abandoned
from .prepare import MAX_PROMPT_TOKENS

BATCH_INPUTS = 64  # for one call of the tokenizer


class Input(NamedTuple):
    tokens: Sequence[int]
    second_text: int = 0  # where its tokens of the second type begin, if it has any


@dataclass(frozen=True)
class PreparedPooling:
    """A request that has passed every check, in the tokens of one model. It is ready to be queued."""

    request: PoolingRequest
    inputs: list[Input]
    vocabulary: Vocabulary
    vector_bytes: int  # of one result

    @property
    def keep_alive(self) -> float | None:
        return self.request.keep_alive

    @property
    def nbytes(self) -> int:
        """The memory that its tokens and its results take."""
        return sum(len(each.tokens) * BYTES_32_BIT + self.vector_bytes for each in self.inputs)

    def check_length(self, ctx: int) -> None:
        """Check the inputs again, against a context that may be shorter than the one that they had."""
        for index, each in enumerate(self.inputs):
            if len(each.tokens) > ctx:
                raise input_too_long(self.request, index, str(len(each.tokens)), ctx)


def input_too_long(request: PoolingRequest, index: int, tokens: str, ctx: int) -> RequestError:
    path = request.path_of(index)
    beside = "" if request.query is None else " with the query"
    advice = f", or {request.truncation_advice}" if request.truncation_advice else ""
    return RequestError(
        f"{path} has {tokens} tokens{beside}, and this model's maximum context length is {ctx} tokens. "
        f"Split it{advice}",
        path,
        "context_length_exceeded",
    )


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around every text."""

    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "Frame":
        encoded = tokenizer("a", return_special_tokens_mask=True)
        tokens = encoded["input_ids"]
        plain = [place for place, special in enumerate(encoded["special_tokens_mask"]) if not special]
        return cls(tokens[: plain[0]], tokens[plain[-1] + 1 :])

    def is_around(self, tokens: list[int]) -> bool:
        ending = tokens[len(tokens) - len(self.after) :]
        return tokens[: len(self.before)] == self.before and ending == self.after

    def cut(self, tokens: list[int], limit: int) -> list[int]:
        return tokens if len(tokens) <= limit else tokens[: limit - len(self.after)] + self.after


class PoolingPreparer:
    """Prepares the requests of one embedder or reranker, as sentence-transformers would tokenise them.

    `prepare` blocks, so run it on one of the model's tokenizer threads, with that thread's tokenizer.
    Whatever is wrong with a request raises a RequestError.
    """

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        config = checkpoint.config
        assert not isinstance(config, FallbackConfig)
        self.dimensions = config.width * len(config.pooling.modes) if config.pooling else 1
        self._rules = checkpoint.input_rules
        self._vocabulary = vocabulary
        self._vocabulary_size = config.vocabulary
        self._has_second_type = isinstance(config, EncoderConfig) and config.token_types > 1
        self._frame = Frame.of(checkpoint.tokenizer)

    def prepare(self, tokenizer: Any, request: PoolingRequest, ctx: int) -> PreparedPooling:
        if request.dimensions and request.dimensions > self.dimensions:
            raise RequestError(f"dimensions: this model's vectors have only {self.dimensions}", "dimensions")
        limit = ctx if request.most_tokens is None else min(ctx, request.most_tokens)
        if request.truncate and limit <= tokenizer.num_special_tokens_to_add(pair=request.query is not None):
            raise RequestError(
                f"Cut to {limit} tokens, an input would hold no text", "truncate_prompt_tokens"
            )
        query = request.query
        if query is not None:
            query = self._readable(tokenizer, self._rules.prompt + query, "query", limit)

        inputs: list[Input] = []
        total = 0
        for start in range(0, len(request.inputs), BATCH_INPUTS):
            stop_if_abandoned()
            indices = range(start, min(start + BATCH_INPUTS, len(request.inputs)))
            if isinstance(request.inputs[start], str):  # and then all are
                batch = self._encode(tokenizer, request, query, indices, limit)
            else:
                batch = [self._given(request, index, limit) for index in indices]
            inputs += batch
            total += sum(len(each.tokens) for each in batch)
            if total > MAX_PROMPT_TOKENS:
                message = f"{request.field}: together the inputs have more than {MAX_PROMPT_TOKENS} tokens"
                raise RequestError(f"{message}; send fewer at a time", request.field, "limit_exceeded")
        return PreparedPooling(request, inputs, self._vocabulary, self.dimensions * BYTES_32_BIT)

    def _encode(
        self, tokenizer: Any, request: PoolingRequest, query: str | None, indices: range, limit: int
    ) -> list[Input]:
        prompt = self._rules.prompt if query is None else ""
        whole = [f"{prompt}{request.inputs[index]}" for index in indices]
        texts = [
            self._readable(tokenizer, text, request.path_of(index), limit)
            for index, text in zip(indices, whole, strict=True)
        ]
        if request.most_document_tokens:
            texts = first_tokens(tokenizer, texts, min(limit, request.most_document_tokens))
        encoded = tokenizer(
            *([texts] if query is None else [[query] * len(texts), texts]),
            truncation=request.truncate,
            max_length=limit if request.truncate else None,
            return_attention_mask=False,
            verbose=False,
        )
        types = encoded.get("token_type_ids") if self._has_second_type else None
        inputs = []
        for place, (index, tokens) in enumerate(zip(indices, encoded["input_ids"], strict=True)):
            if len(tokens) > limit:
                were_cut = len(texts[place]) < len(whole[place]) or len(query or "") < len(
                    request.query or ""
                )
                raise input_too_long(request, index, f"{'over ' if were_cut else ''}{len(tokens)}", limit)
            self._check_tokens(request, index, tokens)
            second_text = types[place].index(1) if types and 1 in types[place] else 0
            inputs.append(Input(array("i", tokens), second_text))
        return inputs

    def _readable(self, tokenizer: Any, text: str, path: str, limit: int) -> str:
        """The text, or a start of it that is already too long. Tokenising megabytes would take a minute."""
        start = text[: max(PIECE_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * limit)]
        if len(start) < len(text) and len(tokenizer.encode(start, verbose=False)) > 2 * limit:
            text = start
        check_rough_length(tokenizer, text, limit, path)
        return text.lower() if self._rules.lower_case else text

    def _given(self, request: PoolingRequest, index: int, limit: int) -> Input:
        """Ids from another tokenizer would give a vector that means nothing. The frame tells them apart."""
        tokens = request.inputs[index]
        assert isinstance(tokens, list)
        if not self._frame.is_around(tokens):
            frame = ", ".join(map(str, [*self._frame.before, "...", *self._frame.after]))
            raise foreign_tokens(request.path_of(index), f"this model's token ids have the form [{frame}]")
        self._check_tokens(request, index, tokens)
        if len(tokens) > limit and not request.truncate:
            raise input_too_long(request, index, str(len(tokens)), limit)
        return Input(array("i", self._frame.cut(tokens, limit)))

    def _check_tokens(self, request: PoolingRequest, index: int, tokens: list[int]) -> None:
        path = request.path_of(index)
        if not tokens:
            raise RequestError(f"{path} must not be empty", path)
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary_size:
            raise foreign_tokens(path, f"token ids must be from 0 to {self._vocabulary_size - 1}")


def foreign_tokens(path: str, rule: str) -> RequestError:
    return RequestError(
        f"{path}: {rule}. Send text, or ids from /tokenize. LangChain's OpenAIEmbeddings sends OpenAI's ids "
        "unless it has check_embedding_ctx_length=False",
        path,
    )


def first_tokens(tokenizer: Any, texts: list[str], count: int) -> list[str]:
    """Each text, up to the end of so many tokens."""
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [
        text if len(offsets) <= count else text[: offsets[count - 1][1]]
        for text, offsets in zip(texts, encoded["offset_mapping"], strict=True)
    ]
