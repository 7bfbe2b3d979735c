"""POST /v1/responses, without stored state."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Message, Reasoning, Text, ToolCall
from .adapter import Json
from .content import Content, Parts
from .fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    SamplingFields,
    Schema,
    unsupported,
)
from .openai_chat import (
    ChatRole,
    Effort,
    ToolChoice,
    ToolChoiceFields,
    Verbosity,
    effort_options,
    with_verbosity,
)
from .openai_common import ResponseFormat
from .segments import Segment, SegmentAdapter
from .tools import Arguments, Function

# The request's fields that a response repeats.
ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "reasoning", "text")
# `write` ends each event with its number. JSON escapes newlines, so no text can look like this.
EVENT_END = re.compile(rb'"sequence_number":(\d+)\}\n\n\Z')
EVENT_END_BYTES = 64  # more than it takes


def as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


def stateless(_: Any) -> None:
    raise unsupported("this server stores no responses; send the whole conversation as input")


def no_logprobs(extras: list[str]) -> list[str]:
    if "message.output_text.logprobs" in extras:
        raise unsupported("logprobs are given by /v1/chat/completions only")
    return extras


class Item(Schema):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: ChatRole = "user"
    content: Content = Parts()
    summary: Content = Parts()
    call_id: str = ""
    name: str = ""
    arguments: Arguments = "{}"
    output: Content = Parts()


class ResponsesTool(Function):
    type: str = "function"


def name_built_in(tool: Any) -> Any:
    """Give a built-in tool a name, since it need not have one."""
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        return {"name": "unnamed"} | tool
    return tool


class TextOptions(Schema):
    verbosity: Verbosity = "medium"
    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ReasoningOptions(Schema):
    effort: Effort | None = None


class ResponsesRequest(SamplingFields):
    refused: ClassVar = {
        **dict.fromkeys(("prompt", "moderation", "max_tool_calls"), ()),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "context_management": ([],),
    }

    previous_response_id: Annotated[None, BeforeValidator(stateless)] = None
    conversation: Annotated[None, BeforeValidator(stateless)] = None
    model: str | None = None
    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(as_items)]
    include: Annotated[list[str], AfterValidator(no_logprobs)] = []
    instructions: str = ""
    stream: bool = False
    max_output_tokens: Count | None = None
    tools: Annotated[
        list[Annotated[ResponsesTool, BeforeValidator(name_built_in)]], Field(max_length=MAX_TOOLS)
    ] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoiceFields)
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def messages(self) -> list[Message]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        for item in self.input:
            if item.type == "function_call_output":
                messages.append(Message("tool", item.output.text, tool_call_id=item.call_id))
                continue
            if item.type == "message" and item.role != "assistant":
                messages.append(Message(item.role, item.content.text, left_out=item.content.left_out))
                continue
            # The items of one reply become one message again.
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant"))
            reply = messages[-1]
            if item.type == "function_call":
                reply.tool_calls.append(ToolCall(item.call_id, item.name, item.arguments))
            elif item.type == "reasoning":
                reply.reasoning += item.content.text or item.summary.text
            elif reply.content:
                reply.content += "\n" + item.content.text
            else:
                reply.content = item.content.text
        return messages


def text_part(segment: Segment) -> Json:
    if isinstance(segment.first, Reasoning):
        return {"type": "reasoning_text", "text": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": []}


class OpenAiResponse(SegmentAdapter):
    """OpenAI's Responses API. Each segment of the reply is an output item, and events are numbered."""

    id_prefix = "resp_"
    _events_sent = 0

    def read(self, body: Json) -> Generation:
        request = ResponsesRequest.read(body)
        self._echo = {name: body.get(name) for name in ECHOED} | {
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
        }
        chat = Chat(
            with_verbosity(request.messages(), request.text.verbosity),
            [tool.tool() for tool in request.tools if tool.type == "function"],
            has_built_in_tools=any(tool.type != "function" for tool in request.tools),
            parallel_tool_calls=request.parallel_tool_calls,
            **request.tool_choice.options(),
            **effort_options(request.reasoning.effort, request.chat_template_kwargs),
        )
        return Generation(
            chat,
            model=request.model,
            stream=request.stream,
            sampling=request.sampling(),
            max_tokens=request.max_output_tokens,
            json_schema=request.text.format.wanted("text.format"),
            strict_schema=request.text.format.is_strict,
            source_field="input",
            schema_field="text.format",
        )

    def response(self) -> Json:
        response = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._item(segment) for segment in self.segments] if self.end else [],
            "usage": self._usage() if self.end else None,
            "store": False,
            **self._echo,
        }
        return response | ({"timings": timings(self.job.account.work)} if self.end else {})

    def write(self, payloads: list[Json]) -> str:
        numbered = [
            payload | {"sequence_number": self._events_sent + i} for i, payload in enumerate(payloads)
        ]
        self._events_sent += len(payloads)
        return super().write(numbered)

    def opening(self) -> str:
        return self.write([{"type": "response.created", "response": self.response()}]) + self.heartbeat()

    def heartbeat(self) -> str:
        return self.write([{"type": "response.in_progress", "response": self.response()}])

    def relayed(self, piece: bytes) -> None:
        if last := EVENT_END.search(piece[-EVENT_END_BYTES:]):
            self._events_sent = int(last[1]) + 1

    def failure(self, error: RequestError) -> str:
        failed = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self.write([{"type": "response.failed", "response": self.response() | failed}])

    def segment_opened(self, segment: Segment) -> list[Json]:
        item = self._item(segment) | {"status": "in_progress"}
        if isinstance(segment.first, ToolCall):
            return [self._payload(segment, "output_item.added", item=item)]
        return [
            self._payload(segment, "output_item.added", item=item | {"content": []}),
            self._payload(segment, "content_part.added", content_index=0, part=text_part(segment)),
        ]

    def segment_grew(self, segment: Segment, piece: str) -> list[Json]:
        return [self._text_payload(segment, "delta", delta=piece)]

    def segment_closed(self, segment: Segment) -> list[Json]:
        done = self._payload(segment, "output_item.done", item=self._item(segment))
        if isinstance(segment.first, ToolCall):
            call_done = self._text_payload(segment, "done", arguments=segment.text, name=segment.first.name)
            return [call_done, done]
        part_done = self._payload(segment, "content_part.done", content_index=0, part=text_part(segment))
        return [self._text_payload(segment, "done", text=segment.text), part_done, done]

    def closing(self) -> list[Json]:
        response = self.response()
        return [{"type": f"response.{response['status']}", "response": response}]

    @property
    def _status(self) -> str:
        if not self.end:
            return "in_progress"
        return "incomplete" if self.end.finish == "length" else "completed"

    def _item_id(self, segment: Segment) -> str:
        prefix = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}[type(segment.first)]
        return f"{prefix}_{self.id.removeprefix(self.id_prefix)}_{segment.index}"

    def _item(self, segment: Segment) -> Json:
        cut_short = self._status == "incomplete" and segment is self.segments[-1]
        item = {"id": self._item_id(segment), "status": "incomplete" if cut_short else "completed"}
        match segment.first:
            case Text():
                return item | {"type": "message", "role": "assistant", "content": [text_part(segment)]}
            case Reasoning():
                return item | {"type": "reasoning", "summary": [], "content": [text_part(segment)]}
            case ToolCall(call_id, name):
                return item | {
                    "type": "function_call",
                    "call_id": call_id,
                    "name": name,
                    "arguments": segment.text,
                }

    def _payload(self, segment: Segment, kind: str, **fields: Any) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": self._item_id(segment),
            "output_index": segment.index,
            **fields,
        }

    def _text_payload(self, segment: Segment, stage: str, **fields: Any) -> Json:
        match segment.first:
            case Text():
                return self._payload(segment, f"output_text.{stage}", content_index=0, logprobs=[], **fields)
            case Reasoning():
                return self._payload(segment, f"reasoning_text.{stage}", content_index=0, **fields)
            case ToolCall():
                return self._payload(segment, f"function_call_arguments.{stage}", **fields)

    def _usage(self) -> Json:
        work = self.job.account.work
        return {
            "input_tokens": work.prompt_tokens,
            "input_tokens_details": {"cached_tokens": work.cached_prompt_tokens, "cache_write_tokens": 0},
            "output_tokens": work.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.job.reasoning_tokens},
            "total_tokens": work.prompt_tokens + work.completion_tokens,
        }
