"""POST /api/chat and /api/generate"""

import json
from abc import abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import (
    Chat,
    Generation,
    Infill,
    Message,
    Prompt,
    Reasoning,
    Reply,
    Text,
    ends_with_partial_reply,
)
from .adapter import Adapter, Events, Json, Pieces, collect, logprob_entry
from .content import Parts, image, join_parts
from .effort import Effort, effort_options
from .fields import MAX_MESSAGES, Alternatives, Many, SamplingFields, Schema, Stops
from .json_pieces import json_text, mapped
from .keep_alive import KeepAlive
from .openai_messages import ChatMessage, ChatTools, tool_options
from .stencil import BLANK, Stencil, are_plain


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(seconds, UTC) if seconds else datetime.now(UTC)
    return moment.isoformat().replace("+00:00", "Z")


def json_line(value: Json) -> str:
    return json_text(value) + "\n"


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def as_schema(format: Any) -> Any:
    if format == "json":
        return {"type": "object"}
    return None if format == "" else format


def keep_level(think: Any, read_switch: ValidatorFunctionWrapHandler) -> Any:
    if think in get_args(Effort):
        return think
    try:
        return read_switch(think)
    except ValidationError:
        raise ValueError(f"must be true, false or one of {', '.join(get_args(Effort))}") from None


Think = Annotated[bool | Effort, WrapValidator(keep_level)]


def is_only_reasoning(message: Message) -> bool:
    return (
        message.role == "assistant"
        and bool(message.reasoning)
        and not (message.content or message.tool_calls)
    )


def join_reasoning(messages: list[Message]) -> list[Message]:
    """Reasoning that came in messages of its own joins the assistant's message that it led to."""
    joined = []
    thoughts: list[str] = []
    for message, following in zip_longest(messages, messages[1:]):
        if is_only_reasoning(message) and following and following.role == "assistant":
            thoughts.append(message.reasoning)
        else:
            reasoning = "\n".join(filter(None, [*thoughts, message.reasoning]))
            joined.append(replace(message, reasoning=reasoning))
            thoughts = []
    return joined


def with_images(content: Parts, images: list[str]) -> Parts:
    return join_parts([*map(image, images), content])


class Options(SamplingFields):
    refused: ClassVar = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}

    num_predict: int = -1  # no limit
    stop: Stops = Field(default_factory=list)


class OllamaRequest(Schema):
    model: str | None = None
    stream: bool = True
    options: Options = Field(default_factory=Options)
    format: Annotated[dict[str, Any] | None, BeforeValidator(as_schema)] = None
    think: Think | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    keep_alive: KeepAlive = None

    def thinking_options(self) -> dict[str, Any]:
        """As fields of a Chat."""
        return effort_options(self.think, {}) if isinstance(self.think, str) else {"thinking": self.think}

    def generation(self, source: Chat | list[Prompt], field: str, infill: Infill | None = None) -> Generation:
        return Generation(
            source,
            model=self.model,
            stream=self.stream,
            sampling=self.options.sampling(logprobs=self.top_logprobs if self.logprobs else None),
            max_tokens=self.options.num_predict if self.options.num_predict > 0 else None,
            stop=self.options.stop,
            infill=infill,
            json_schema=self.format,
            keep_alive=self.keep_alive,
            source_field=field,
            schema_field="format",
        )


class OllamaMessage(ChatMessage):
    reasoning_content: str = Field("", alias="thinking")
    name: str | None = Field(None, alias="tool_name")
    images: Many[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _read_role(cls, data: Any) -> Any:
        """Ollama takes a role in any case. A `thinking` message holds the assistant's reasoning."""
        if not (isinstance(data, dict) and isinstance(data.get("role"), str)):
            return data
        role = data["role"].lower()
        if role != "thinking":
            return data | {"role": role}
        return data | {
            "role": "assistant",
            "content": "",
            "thinking": data.get("content") or data.get("thinking"),
        }

    def whole_content(self) -> Parts:
        return with_images(super().whole_content(), self.images)


class ChatRequest(OllamaRequest):
    messages: Annotated[Many[OllamaMessage], Field(max_length=MAX_MESSAGES)] = []
    tools: ChatTools = []


class GenerateRequest(OllamaRequest):
    refused: ClassVar = {"template": ("",), "context": ([],)}
    instead: ClassVar = {
        "template": "raw with a prompt that you have formatted",
        "context": "/api/chat with the earlier messages",
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Many[str] = Field(default_factory=list)


class OllamaAdapter(Adapter):
    """A stream is lines of JSON, each in the form of a whole response. The last one has the totals."""

    id_prefix = "ollama-"
    stream_type = "application/x-ndjson"
    empty = False  # such a request asks Ollama to load the model, or with a keep_alive of 0 to unload it

    def __init__(self, body: Json, request_id: str) -> None:
        super().__init__(body, request_id)
        self._stencils: dict[type[Text | Reasoning], Stencil] = {}

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {"error": error.message}

    @abstractmethod
    def content(self, reply: Reply) -> Json:
        """The fields that carry a reply, or the piece of one that a line holds."""

    def answer_at_once(self) -> Json | None:
        if not self.empty:
            return None
        return self._line(Reply()) | {"done": True, "done_reason": "unload" if self.only_unloads else "load"}

    @property
    def only_unloads(self) -> bool:
        return self.empty and self.generation.keep_alive == 0

    def whole(self, events: Events) -> Json:
        [reply] = collect(self.job, events)
        return self._line(reply) | (self._totals(reply.end.finish) if reply.end else {})

    def stream(self, events: Events, last: bool) -> Pieces:
        if not last and len(events) == 1 and are_plain(events):
            [(_, event)] = events
            return [self._plain_line(event)]
        # Clients take the last line for its totals alone, so it carries no text.
        parts = [events[:-1], events[-1:]] if last else [events]
        return [json_line(self.whole(part)) for part in parts if part]

    def heartbeat(self) -> Pieces:
        return [json_line(self.whole([]))]

    def failure(self, error: RequestError) -> Pieces:
        return [json_line(self.error_body(error))]

    def _plain_line(self, event: Text | Reasoning) -> str:
        kind = type(event)
        if kind not in self._stencils:
            line = self.whole([(0, kind(BLANK))]) | {"created_at": BLANK}
            self._stencils[kind] = Stencil([json_line(line)])
        return self._stencils[kind].fill(timestamp(), event.text)

    def _line(self, reply: Reply) -> Json:
        logprobs = {"logprobs": mapped(logprob_entry, reply.scores)} if reply.scores else {}
        return {
            "model": self.model,
            "created_at": timestamp(),
            **self.content(reply),
            **logprobs,
            "done": False,
        }

    def _totals(self, finish: str) -> Json:
        work = self.job.account.work
        queue = nanoseconds(work.queue_seconds)
        prefill = nanoseconds(work.prefill_seconds)
        decode = nanoseconds(work.decode_seconds)
        reason: Literal["stop", "length"] = "length" if finish == "length" else "stop"
        return {
            "done": True,
            "done_reason": reason,
            "total_duration": queue + prefill + decode,
            "load_duration": queue,
            "prompt_eval_count": work.prompt_tokens,
            "prompt_eval_cached_count": work.cached_prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": work.completion_tokens,
            "eval_duration": decode,
            "timings": timings(work),
        }


class OllamaChat(OllamaAdapter):
    def read(self, body: Json) -> Generation:
        request = ChatRequest.read(body)
        self.empty = not request.messages
        messages = join_reasoning([each.message() for each in request.messages])
        chat = Chat(
            messages,
            continue_last=ends_with_partial_reply(messages),
            **request.thinking_options(),
            **tool_options(request.tools),
        )
        return request.generation(chat, "messages")

    def content(self, reply: Reply) -> Json:
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": json.loads(call.arguments)}}
            for call in reply.tool_calls
        ]
        optional = {"thinking": reply.reasoning, "tool_calls": calls}
        present = {name: value for name, value in optional.items() if value}
        return {"message": {"role": "assistant", "content": reply.text, **present}}


class OllamaGenerate(OllamaAdapter):
    def read(self, body: Json) -> Generation:
        request = GenerateRequest.read(body)
        self.empty = not (request.prompt or request.suffix or request.images)
        if request.images and (request.raw or request.suffix):
            raise RequestError(
                "images: they need the chat template; leave them out, or leave out raw and suffix",
                "images",
                "unsupported_value",
            )
        if request.raw:  # Ollama takes any suffix to be in the prompt already
            return request.generation([request.prompt], "prompt")
        if request.suffix:
            return request.generation([request.prompt], "prompt", Infill(request.suffix))
        system = [Message("system", request.system)] if request.system else []
        chat = Chat(
            [*system, with_images(Parts(request.prompt), request.images).message("user")],
            **request.thinking_options(),
        )
        return request.generation(chat, "prompt")

    def content(self, reply: Reply) -> Json:
        return {"response": reply.text} | ({"thinking": reply.reasoning} if reply.reasoning else {})
