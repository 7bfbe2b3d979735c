"""Turns the inputs of an embedding or a reranking request into one model's tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..chat.length import ALWAYS_READ_CHARACTERS, MAX_CHARACTERS_PER_TOKEN
from ..chat.vocabulary import Vocabulary
from ..errors import RequestError
from ..models.checkpoint import Checkpoint
from ..models.config import BYTES_32_BIT, EncoderConfig, FallbackConfig
from ..pooling import PoolingRequest
from ..workers import stop_if_abandoned
from .frame import Frame, Input
from .prepare import MAX_PROMPT_TOKENS

BATCH_INPUTS = 64  # for one call of the tokenizer
FIRST_READ_CHARACTERS = 32 << 10  # of a longer text, more is tokenised only if the model could read it


class Text(NamedTuple):
    tokens: Sequence[int] = ()  # without special ones
    is_whole: bool = True  # or else these are already too many, and the rest was not read


@dataclass(frozen=True)
class PreparedPooling:
    """A request in the tokens of one model. Inputs are framed and cut only once the context is known."""

    request: PoolingRequest
    query: Text  # empty for an embedding
    texts: list[Text]
    frame: Frame
    vocabulary: Vocabulary
    vector_bytes: int  # of one result

    @property
    def keep_alive(self) -> float | None:
        return self.request.keep_alive

    @property
    def nbytes(self) -> int:
        """The memory that its tokens and its results take."""
        return sum(len(text.tokens) * BYTES_32_BIT + self.vector_bytes for text in self.texts)

    def input(self, index: int, ctx: int) -> Input:
        return self.frame.around(self.query.tokens, self.texts[index].tokens, self._limit(ctx))

    def check_length(self, ctx: int) -> None:
        request = self.request
        limit = self._limit(ctx)
        if limit <= len(self.frame):
            raise RequestError(
                f"Cut to {limit} tokens, an input would hold no text", "truncate_prompt_tokens"
            )
        beside_text = len(self.frame) + len(self.query.tokens)
        if beside_text >= limit and not request.truncate:
            raise self._too_long("query", beside_text, self.query.is_whole, limit)
        total = 0
        for index, text in enumerate(self.texts):
            length = beside_text + len(text.tokens)
            if not length:
                raise RequestError(f"{request.path_of(index)} must not be empty", request.path_of(index))
            if length > limit and not request.truncate:
                raise self._too_long(request.path_of(index), length, text.is_whole, limit)
            total += min(length, limit)
        if total > MAX_PROMPT_TOKENS:
            message = f"{request.field}: together the inputs have more than {MAX_PROMPT_TOKENS} tokens"
            raise RequestError(f"{message}; send fewer at a time", request.field, "limit_exceeded")

    def _limit(self, ctx: int) -> int:
        return ctx if self.request.most_tokens is None else min(ctx, self.request.most_tokens)

    def _too_long(self, path: str, tokens: int, is_exact: bool, limit: int) -> RequestError:
        count = tokens if is_exact else f"over {tokens}"
        beside = " with the query" if self.request.query is not None and path != "query" else ""
        return RequestError(
            f"{path} has {count} tokens{beside}, and this model's maximum context length is {limit} tokens. "
            'Send less, or "truncate": true',
            path,
            "context_length_exceeded",
        )


class PoolingPreparer:
    """Prepares the requests of one embedder or reranker, as sentence-transformers would tokenise them.

    `prepare` blocks, so run it on one of the model's tokenizer threads, with that thread's tokenizer.
    Whatever is wrong with a request raises a RequestError.
    """

    def __init__(self, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        config = checkpoint.config
        assert not isinstance(config, FallbackConfig)
        self.dimensions = config.pooling.dimensions(config.width) if config.pooling else 1
        self._rules = checkpoint.input_rules
        self._vocabulary = vocabulary
        self._vocabulary_size = config.vocabulary
        has_types = isinstance(config, EncoderConfig) and config.token_types > 1
        self._frame = Frame.of(checkpoint.tokenizer, pair=not config.pooling, has_types=has_types)

    def prepare(self, tokenizer: Any, request: PoolingRequest, ctx: int) -> PreparedPooling:
        if request.dimensions and request.dimensions > self.dimensions:
            raise RequestError(f"dimensions: this model's vectors have only {self.dimensions}", "dimensions")
        query = Text()
        if request.query is not None:
            [query] = self._encode(tokenizer, {"query": self._rules.prompt + request.query}, ctx)
        texts = []
        for start in range(0, len(request.inputs), BATCH_INPUTS):
            stop_if_abandoned()
            texts += self._batch(tokenizer, request, start, ctx)
        if most := request.most_document_tokens:
            beside_query = ctx - len(self._frame) - len(query.tokens)
            kept = most if request.truncate else min(most, beside_query)
            texts = [Text(text.tokens[:kept]) for text in texts]
        vector_bytes = self.dimensions * BYTES_32_BIT
        prepared = PreparedPooling(request, query, texts, self._frame, self._vocabulary, vector_bytes)
        prepared.check_length(ctx)
        return prepared

    def _batch(self, tokenizer: Any, request: PoolingRequest, start: int, ctx: int) -> list[Text]:
        """A request's inputs are all texts, or all token ids."""
        given = request.inputs[start : start + BATCH_INPUTS]
        by_path = {request.path_of(index): each for index, each in enumerate(given, start)}
        prompt = self._rules.prompt if request.query is None else ""
        if texts := {path: prompt + each for path, each in by_path.items() if isinstance(each, str)}:
            return self._encode(tokenizer, texts, ctx)
        return [self._given(path, each) for path, each in by_path.items() if isinstance(each, list)]

    def _encode(self, tokenizer: Any, texts: dict[str, str], ctx: int) -> list[Text]:
        starts = self._tokens(tokenizer, [text[:FIRST_READ_CHARACTERS] for text in texts.values()])
        return [
            self._read_on(tokenizer, path, text, tokens, ctx)
            for (path, text), tokens in zip(texts.items(), starts, strict=True)
        ]

    def _read_on(self, tokenizer: Any, path: str, text: str, tokens: list[int], ctx: int) -> Text:
        """From the tokens of its start. A cut may split a word, so they must go well past the context."""
        read = FIRST_READ_CHARACTERS
        while read < len(text) and len(tokens) <= 2 * ctx:
            if read >= max(ALWAYS_READ_CHARACTERS, 2 * MAX_CHARACTERS_PER_TOKEN * ctx):
                raise RequestError(f"{path} has over {read} characters", path, "limit_exceeded")
            stop_if_abandoned()
            read *= 2
            [tokens] = self._tokens(tokenizer, [text[:read]])
        if max(tokens, default=0) >= self._vocabulary_size:
            raise RequestError(f"{path} holds a token that the tokenizer has and the model lacks", path)
        return Text(array("i", tokens), is_whole=read >= len(text))

    def _tokens(self, tokenizer: Any, texts: list[str]) -> list[list[int]]:
        if self._rules.lower_case:
            texts = [text.lower() for text in texts]
        encoded = tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        tokens: list[list[int]] = encoded["input_ids"]
        return tokens

    def _given(self, path: str, tokens: list[int]) -> Text:
        """Ids from another tokenizer would give a vector that means nothing. The frame tells them apart."""
        inner = self._frame.within(tokens)
        if inner is None:
            form = ", ".join(map(str, [*self._frame.before, "...", *self._frame.after]))
            raise foreign_tokens(path, f"this model's token ids have the form [{form}]")
        if inner and not 0 <= min(inner) <= max(inner) < self._vocabulary_size:
            raise foreign_tokens(path, f"token ids must be from 0 to {self._vocabulary_size - 1}")
        return Text(array("i", inner))


def foreign_tokens(path: str, rule: str) -> RequestError:
    return RequestError(
        f"{path}: {rule}. Send text, or ids from /tokenize. LangChain's OpenAIEmbeddings sends OpenAI's ids "
        "unless it has check_embedding_ctx_length=False",
        path,
    )
