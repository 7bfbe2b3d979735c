"""POST /api/chat and /api/generate"""

import json
from abc import abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokometer_exporter.responses import to_json
from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Message, Prompt, Reply, ends_with_partial_reply
from .adapter import Adapter, Events, Json, collect, logprob_entry
from .content import Parts, join_parts, leave_out
from .fields import MAX_MESSAGES, Alternatives, SamplingFields, Schema, Stops, unsupported
from .openai_chat import ChatMessage, ChatTools, tool_options


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(seconds, UTC) if seconds else datetime.now(UTC)
    return moment.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def as_schema(format: Any) -> Any:
    if format == "json":
        return {"type": "object"}
    return None if format == "" else format


def as_switch(think: Any) -> Any:
    """A level of effort only switches reasoning on."""
    return True if think in ("low", "medium", "high", "max") else think


def with_images(message: Message, images: list[Any]) -> Message:
    if not images:
        return message
    parts = join_parts([*(leave_out("an image") for _ in images), Parts(message.content)])
    return replace(message, content=parts.text, left_out=parts.left_out)


class Options(SamplingFields):
    refused: ClassVar = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}

    num_predict: int = -1  # no limit
    stop: Stops = Field(default_factory=list)
    repeat_last_n: int = -1  # the whole context

    @model_validator(mode="after")
    def _penalties_have_no_window(self) -> Self:
        penalised = (
            self.sampling().get("repetition_penalty", 1) != 1
            or self.presence_penalty
            or self.frequency_penalty
        )
        if penalised and self.repeat_last_n != -1:
            raise unsupported("penalties apply to the whole context; send -1", "repeat_last_n")
        return self


class OllamaRequest(Schema):
    model: str | None = None
    stream: bool = True
    options: Options = Field(default_factory=Options)
    format: Annotated[dict[str, Any] | None, BeforeValidator(as_schema)] = None
    think: Annotated[bool | None, BeforeValidator(as_switch)] = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def generation(self, source: Chat | list[Prompt], field: str) -> Generation:
        return Generation(
            source,
            model=self.model,
            stream=self.stream,
            sampling=self.options.sampling(logprobs=self.top_logprobs if self.logprobs else None),
            max_tokens=self.options.num_predict if self.options.num_predict > 0 else None,
            stop=self.options.stop,
            json_schema=self.format,
            source_field=field,
            schema_field="format",
        )


class OllamaMessage(ChatMessage):
    reasoning_content: str = Field("", alias="thinking")
    name: str | None = Field(None, alias="tool_name")
    images: list[Any] = []


class ChatRequest(OllamaRequest):
    messages: Annotated[list[OllamaMessage], Field(max_length=MAX_MESSAGES)] = []
    tools: ChatTools = []


class GenerateRequest(OllamaRequest):
    refused: ClassVar = {"suffix": ("",), "template": ("",), "context": ([],)}

    prompt: str = ""
    system: str = ""
    raw: bool = False
    images: list[Any] = []


class OllamaAdapter(Adapter):
    """A stream is lines of JSON, each in the form of a whole response. The last one has the totals."""

    id_prefix = "ollama-"
    stream_type = "application/x-ndjson"
    only_loads = False  # an empty request asks Ollama to load the model

    @staticmethod
    def error_body(error: RequestError) -> Json:
        return {"error": error.message}

    @abstractmethod
    def content(self, reply: Reply) -> Json:
        """The fields that carry a reply, or the piece of one that a line holds."""

    def answer_at_once(self) -> Json | None:
        return self._line(Reply()) | {"done": True, "done_reason": "load"} if self.only_loads else None

    def whole(self, events: Events) -> Json:
        [reply] = collect(self.job, events)
        return self._line(reply) | (self._totals(reply.end.finish) if reply.end else {})

    def stream(self, events: Events, last: bool) -> str:
        # Clients take the last line for its totals alone, so it carries no text.
        parts = [events[:-1], events[-1:]] if last else [events]
        return "".join(to_json(self.whole(part)) + "\n" for part in parts if part)

    def heartbeat(self) -> str:
        return to_json(self.whole([])) + "\n"

    def failure(self, error: RequestError) -> str:
        return to_json(self.error_body(error)) + "\n"

    def _line(self, reply: Reply) -> Json:
        logprobs = {"logprobs": [logprob_entry(score) for score in reply.scores]} if reply.scores else {}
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
            "prompt_eval_duration": prefill,
            "eval_count": work.completion_tokens,
            "eval_duration": decode,
            "timings": timings(work),
        }


class OllamaChat(OllamaAdapter):
    def read(self, body: Json) -> Generation:
        request = ChatRequest.read(body)
        self.only_loads = not request.messages
        messages = [with_images(message.message(), message.images) for message in request.messages]
        chat = Chat(
            messages,
            thinking=request.think,
            continue_last=ends_with_partial_reply(messages),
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
        self.only_loads = not request.prompt
        system = [Message("system", request.system)] if request.system else []
        chat = Chat(
            [*system, with_images(Message("user", request.prompt), request.images)], thinking=request.think
        )
        return request.generation([request.prompt] if request.raw else chat, "prompt")

    def content(self, reply: Reply) -> Json:
        return {"response": reply.text} | ({"thinking": reply.reasoning} if reply.reasoning else {})
