"""POST /v1/completions"""

import codecs
from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from ..errors import RequestError
from ..generation import Generation, Infill, Prompt, Reply, ScoredToken
from .adapter import Json
from .fields import MAX_CHOICES, Alternatives, is_token_list
from .json_pieces import mapped
from .openai_common import OpenAiAdapter, OpenAiRequest

DEFAULT_MAX_TOKENS = 16  # OpenAI's


def is_prompt(value: Any) -> bool:
    return isinstance(value, str) or is_token_list(value)


def prompts_of(value: Any) -> list[Prompt]:
    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("must be text, a list of token ids, or a list of either")


class CompletionRequest(OpenAiRequest):
    prompt: Annotated[list[Prompt], PlainValidator(prompts_of)]
    suffix: str = ""
    add_special_tokens: bool = True
    max_tokens: Annotated[int, Field(ge=-1)] | None = None  # -1 is llama.cpp's "no limit"
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @property
    def limit(self) -> int | None:
        for given in (self.max_completion_tokens, self.max_tokens, self.n_predict):
            if given is not None:
                return None if given < 0 else given
        return DEFAULT_MAX_TOKENS


def token_name(piece: bytes) -> str:
    """As OpenAI writes a token that is not whole characters."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Offsets:
    """Where in a choice's text each token starts."""

    def __init__(self) -> None:
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def next(self, piece: bytes) -> int:
        start = self._length
        self._length += len(self._characters.decode(piece))
        return start


class TextCompletion(OpenAiAdapter):
    """OpenAI's text completions: prompts as they are, with no template, and plain text back."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def read(self, body: Json) -> Generation:
        request = CompletionRequest.read(body)
        if request.best_of not in (None, 1, request.n):
            raise RequestError(
                "best_of: a value other than n is not supported; leave it out, and compare n choices",
                "best_of",
                "unsupported_value",
            )
        if request.echo and request.suffix:
            raise RequestError(
                "echo: it cannot be combined with suffix; leave it out", "echo", "unsupported_value"
            )
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise RequestError(
                f"prompt: n times the number of prompts is over {MAX_CHOICES}", "prompt", "limit_exceeded"
            )
        self.include_usage = request.stream_options.include_usage
        self._offsets = defaultdict[int, Offsets](Offsets)
        return request.generation(
            request.prompt,
            request.logprobs,
            max_tokens=request.limit,
            add_special_tokens=request.add_special_tokens,
            echo=request.echo,
            infill=Infill(request.suffix) if request.suffix else None,
            source_field="prompt",
        )

    def choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        return {"text": reply.text, "logprobs": self._logprobs(index, reply.scores) if reply.scores else None}

    def _logprobs(self, index: int, scores: list[ScoredToken]) -> Json:
        def alternatives(score: ScoredToken) -> Json | None:
            if score.logprob is None:
                return None
            return {
                token_name(piece): logprob
                for piece, logprob in [*score.alternatives, (score.piece, score.logprob)]
            }

        return {
            "tokens": [token_name(score.piece) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": mapped(alternatives, scores),
            "text_offset": [self._offsets[index].next(score.piece) for score in scores],
        }
