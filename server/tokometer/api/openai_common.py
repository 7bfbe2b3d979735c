"""What OpenAI's chat and text completions share."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tokometer_exporter.responses import to_json
from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Prompt, Reply, ScoredToken
from .adapter import Adapter, Events, Json, collect
from .fields import MAX_CHOICES, SamplingFields, Schema, Stops

MAX_BIASED_TOKENS = 4096
STREAM_END = "data: [DONE]\n\n"

Bias = Annotated[float, Field(ge=-100, le=100)]


class StreamOptions(Schema):
    include_usage: bool = False


class JsonSchema(Schema):
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    # Where llama.cpp and the Responses API put it.
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False

    @property
    def is_strict(self) -> bool:
        return self.json_schema.strict if self.json_schema else self.strict

    def wanted(self, field: str) -> dict[str, Any] | None:
        """The schema that the reply must fit, or None for free text."""
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise RequestError(
                f"{field}: the type json_schema needs a schema", field, "missing_required_parameter"
            )
        if self.type == "text":
            return None
        return schema or {"type": "object"}


class OpenAiRequest(SamplingFields):
    # Other servers' extensions, which clients send to any OpenAI-compatible one.
    refused: ClassVar = {
        **dict.fromkeys(
            ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()
        ),
        **dict.fromkeys(
            ("truncate_prompt_tokens", "allowed_token_ids", "json_schema", "prompt_logprobs"), ()
        ),
        **dict.fromkeys(
            ("min_tokens", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)
        ),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("stop_token_ids", "bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
        "grammar": ("",),
        "skip_special_tokens": (True,),
        "top_n_sigma": (-1, 0),
        "n_predict": (-1,),
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    stop: Stops = Field(default_factory=list)
    ignore_eos: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logit_bias: Annotated[dict[int, Bias], Field(max_length=MAX_BIASED_TOKENS)] = {}
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)

    def generation(self, source: Chat | list[Prompt], logprobs: int | None, **more: Any) -> Generation:
        return Generation(
            source,
            model=self.model,
            stream=self.stream,
            sampling=self.sampling(logit_bias=self.logit_bias, logprobs=logprobs),
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            n=self.n,
            json_schema=self.response_format.wanted("response_format"),
            strict_schema=self.response_format.is_strict,
            **more,
        )


def data(payload: Json) -> str:
    return f"data: {to_json(payload)}\n\n"


def chunk_pieces(events: Events) -> list[tuple[int, Reply]]:
    """One piece for each event, with its choice's index. A token's score joins the piece before it."""
    pieces: list[tuple[int, Reply]] = []
    for index, event in events:
        same_choice = bool(pieces) and pieces[-1][0] == index
        if not (same_choice and isinstance(event, ScoredToken)):
            pieces.append((index, Reply()))
        _, piece = pieces[-1]
        piece.add(event)
    return pieces


class OpenAiAdapter(Adapter):
    """A whole response and each chunk of a stream are the same envelope around a list of choices.

    A subclass names the two kinds of object, and says what a choice holds.
    """

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    include_usage = False

    @abstractmethod
    def choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        """The fields that carry a reply, or the piece of one that a chunk holds."""

    def whole(self, events: Events) -> Json:
        choices = [
            self._choice(index, reply, streaming=False)
            for index, reply in enumerate(collect(self.job, events))
        ]
        return self._envelope(self.whole_object, choices) | {
            "usage": self._usage(),
            "timings": timings(self.job.account.work),
        }

    def stream(self, events: Events, last: bool) -> str:
        chunks = [
            self.chunk([self._choice(index, piece, streaming=True)]) for index, piece in chunk_pieces(events)
        ]
        if not last:
            return "".join(map(data, chunks))
        if self.include_usage:
            chunks.append(self.chunk([]) | {"usage": self._usage()})
        chunks[-1]["timings"] = timings(self.job.account.work)
        return "".join(map(data, chunks)) + STREAM_END

    def heartbeat(self) -> str:
        index = next(choice.index for choice in self.job.choices if not choice.finish)
        return data(self.chunk([self._choice(index, Reply(), streaming=True)]))

    def failure(self, error: RequestError) -> str:
        return data(self.error_body(error)) + STREAM_END

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices)

    def _choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        finish = reply.end.finish if reply.end else None
        return {"index": index, **self.choice(index, reply, streaming), "finish_reason": finish}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        work = self.job.account.work
        return {
            "prompt_tokens": work.prompt_tokens,
            "completion_tokens": work.completion_tokens,
            "total_tokens": work.prompt_tokens + work.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": work.cached_prompt_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.job.reasoning_tokens},
        }
