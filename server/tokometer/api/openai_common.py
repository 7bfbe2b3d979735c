"""What OpenAI's chat and text completions share."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Prompt, Reasoning, Reply, ScoredToken, Text
from .adapter import Adapter, Events, Json, Pieces, collect
from .body import parse_json
from .fields import MAX_CHOICES, Many, SamplingFields, Schema, Stops, at_most
from .json_pieces import json_text
from .stencil import BLANK, Stencil, are_plain

MAX_BIASED_TOKENS = 4096
MAX_STOP_TOKENS = 256
ANY_OBJECT = {"type": "object"}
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
        return schema or ANY_OBJECT


def parsed(schema: Any) -> Any:
    """vLLM takes a schema as an object, or as the text of one."""
    try:
        return parse_json(schema.encode()) if isinstance(schema, str) else schema
    except RequestError as error:
        raise ValueError("must be a JSON schema, as an object or as the text of one") from error


SchemaOrText = Annotated[dict[str, Any] | None, BeforeValidator(parsed)]


class StructuredOutputs(Schema):
    """vLLM's."""

    refused: ClassVar = dict.fromkeys(("regex", "choice", "grammar", "structural_tag"), ())
    instead: ClassVar = dict.fromkeys(refused, "json, with a schema")

    json_: SchemaOrText = Field(default=None, alias="json")
    json_object: bool = False

    @property
    def wanted(self) -> dict[str, Any] | None:
        return {} if self.json_object and self.json_ is None else self.json_


class OpenAiRequest(SamplingFields):
    """The options of OpenAI's chat and text completions, with those that vLLM and llama.cpp add."""

    # Other servers' extensions, which clients send to any OpenAI-compatible one.
    refused: ClassVar = {
        **dict.fromkeys(("guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("truncate_prompt_tokens", "allowed_token_ids", "prompt_logprobs"), ()),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("typical_p", "tfs_z"), (1,)),
        "grammar": ("",),
        "skip_special_tokens": (True,),
        "top_n_sigma": (-1, 0),
    }
    instead: ClassVar = {
        **dict.fromkeys(("guided_grammar", "grammar"), "response_format with a JSON schema"),
        **dict.fromkeys(("allowed_token_ids", "bad_words"), "logit_bias"),
        "guided_regex": "response_format with a schema that has a pattern",
        "guided_choice": "response_format with a schema that has an enum",
        "prompt_logprobs": "echo with logprobs on /v1/completions",
        "truncate_prompt_tokens": "/tokenize to find how much of the prompt fits",
        "use_beam_search": "n with logprobs to compare replies",
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: Annotated[Many[int], Field(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n_predict: Annotated[int, Field(ge=-2)] | None = None  # llama.cpp's max_tokens; -1 and -2 are no limit
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logit_bias: Annotated[dict[int, Bias], at_most(MAX_BIASED_TOKENS)] = {}
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    json_schema: SchemaOrText = None  # llama.cpp's
    guided_json: SchemaOrText = None  # vLLM's older name
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)

    def generation(
        self, source: Chat | list[Prompt], logprobs: int | None, max_tokens: int | None = None, **more: Any
    ) -> Generation:
        """`max_tokens` is the limit by OpenAI's own fields."""
        schema_field, schema = self._reply_schema()
        return Generation(
            source,
            model=self.model,
            stream=self.stream,
            sampling=self.sampling(logit_bias=self.logit_bias, logprobs=logprobs, min_tokens=self.min_tokens),
            max_tokens=self._limit(max_tokens),
            stop=self.stop,
            stop_tokens=frozenset(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            n=self.n,
            json_schema=schema,
            strict_schema=self.response_format.is_strict,
            schema_field=schema_field,
            **more,
        )

    def _limit(self, max_tokens: int | None) -> int | None:
        """A limit in n_predict wins, as in llama.cpp."""
        limit = max_tokens if self.n_predict is None or self.n_predict < 0 else self.n_predict
        if limit is not None and self.min_tokens > limit:
            raise RequestError(
                f"min_tokens: it is over the reply's limit of {limit} tokens; lower it, or raise max_tokens",
                "min_tokens",
            )
        return limit

    def _reply_schema(self) -> tuple[str, dict[str, Any] | None]:
        """The field that asks for a JSON reply, and its schema."""
        spellings = {
            "response_format": self.response_format.wanted("response_format"),
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs": self.structured_outputs.wanted,
        }
        given = {name: schema for name, schema in spellings.items() if schema is not None}
        if not given:
            return "response_format", None
        # A client may ask for any object in one field, and say which in another.
        specific = [(name, schema) for name, schema in given.items() if schema not in ({}, ANY_OBJECT)]
        field, schema = specific[0] if specific else (next(iter(given)), ANY_OBJECT)
        for other_field, other in specific:
            if other != schema:
                raise RequestError(f"{other_field}: it differs from {field}; send only one", other_field)
        return field, schema


def data(payload: Json) -> str:
    return f"data: {json_text(payload)}\n\n"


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

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self._stencils: dict[tuple[int, type[Text | Reasoning]], Stencil] = {}  # by choice and kind of text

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

    def stream(self, events: Events, last: bool) -> Pieces:
        if not last and are_plain(events):
            return [self._plain_chunk(index, event) for index, event in events]
        chunks = self._chunks(events)
        if not last:
            return [data(chunk) for chunk in chunks]
        if self.include_usage:
            chunks.append(self.chunk([]) | {"usage": self._usage()})
        chunks[-1]["timings"] = timings(self.job.account.work)
        return [*map(data, chunks), STREAM_END]

    def heartbeat(self) -> Pieces:
        index = next(choice.index for choice in self.job.choices if not choice.finish)
        return [data(self.chunk([self._choice(index, Reply(), streaming=True)]))]

    def failure(self, error: RequestError) -> Pieces:
        return [data(self.error_body(error)), STREAM_END]

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices)

    def _chunks(self, events: Events) -> list[Json]:
        return [
            self.chunk([self._choice(index, piece, streaming=True)]) for index, piece in chunk_pieces(events)
        ]

    def _plain_chunk(self, index: int, event: Text | Reasoning) -> str:
        kind = type(event)
        if (index, kind) not in self._stencils:
            self._stencils[index, kind] = Stencil(map(data, self._chunks([(index, kind(BLANK))])))
        return self._stencils[index, kind].fill(event.text)

    def _choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        finish = reply.end.finish if reply.end else None
        return {"index": index, **self.choice(index, reply, streaming), "finish_reason": finish}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "system_fingerprint": self.job.prepared.fingerprint,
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
