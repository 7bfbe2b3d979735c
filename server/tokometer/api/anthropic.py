"""POST /v1/messages"""

import json
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Message, Reasoning, Text, ToolCall, ends_with_partial_reply
from .adapter import Events, Json, Pieces
from .content import Content, Parts, join_parts, read_parts
from .effort import Effort
from .fields import MAX_MESSAGES, MAX_TOOLS, Count, Many, SamplingFields, Schema, Stops, missing
from .json_pieces import json_text
from .openai_common import ResponseFormat
from .openai_messages import ChatRole
from .segments import Segment, SegmentAdapter
from .tools import Function, ToolName

STRUCTURAL_BLOCKS = ("thinking", "redacted_thinking", "tool_use", "tool_result")


def as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_result(content: Any) -> Any:
    """The result of a tool that Anthropic runs may be one bare block."""
    return [content] if isinstance(content, dict) else content


class ContentBlock(Schema):
    """A call, a result, reasoning, or any other block, which is read as `content`."""

    type: str = "text"
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[Content, BeforeValidator(as_result)] = Parts()
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _read_other_as_content(cls, block: Any) -> Any:
        if isinstance(block, dict) and block.get("type") not in STRUCTURAL_BLOCKS:
            return {"content": read_parts([block])}
        return block

    def tool_result(self) -> Message:
        result = join_parts([Parts("Error: "), self.content], separator="") if self.is_error else self.content
        return result.message("tool", tool_call_id=self.tool_use_id)


ContentBlocks = Annotated[Many[ContentBlock], BeforeValidator(as_blocks)]


class Turn(Schema):
    """One turn of a chat. Each tool result in it becomes a message of its own, ahead of the rest."""

    role: ChatRole
    content: ContentBlocks = Field(default_factory=list)

    def messages(self) -> list[Message]:
        results = [block.tool_result() for block in self._blocks_of("tool_result")]
        parts = join_parts([block.content for block in self._blocks_of("text")])
        if results and not parts.text:
            return results
        reasoning = "\n".join(block.thinking for block in self._blocks_of("thinking"))
        calls = [
            ToolCall(block.id, block.name, json_text(block.input)) for block in self._blocks_of("tool_use")
        ]
        return [*results, parts.message(self.role, reasoning=reasoning, tool_calls=calls)]

    def _blocks_of(self, kind: str) -> list[ContentBlock]:
        return [block for block in self.content if block.type == kind]


class AnthropicTool(Function):
    """One with a type of its own and no schema is built in: the model would have to know it by that type."""

    type: str = "custom"
    name: ToolName = ""
    parameters: dict[str, Any] | None = Field(None, alias="input_schema")

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.is_built_in or self.name):
            raise missing("name")
        return self

    @property
    def is_built_in(self) -> bool:
        return self.type != "custom" and self.parameters is None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: str = "summarized"
    budget_tokens: Count | None = None


class OutputConfig(Schema):
    format: ResponseFormat | None = None
    effort: Effort | None = None


class MessagesRequest(SamplingFields):
    refused: ClassVar = {"container": (), "mcp_servers": ([],)}

    model: str | None = None
    messages: Annotated[Many[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: ContentBlocks = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only fills the prefix cache
    stream: bool = False
    stop_sequences: Stops = Field(default_factory=list)
    tools: Annotated[Many[AnthropicTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None

    def chat(self) -> Chat:
        system = "\n".join(block.content.text for block in self.system)
        messages = [message for turn in self.messages for message in turn.messages()]
        choice = self.tool_choice
        effort = self.output_config.effort
        return Chat(
            [Message("system", system), *messages] if system else messages,
            [tool.tool() for tool in self.tools if not tool.is_built_in],
            has_built_in_tools=any(tool.is_built_in for tool in self.tools),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            thinking_budget=self.thinking.budget_tokens,
            template_variables={"reasoning_effort": effort} if effort else {},
            continue_last=ends_with_partial_reply(messages),
        )


def content_block(segment: Segment, empty: bool = False) -> Json:
    text = "" if empty else segment.text
    match segment.first:
        case Text():
            return {"type": "text", "text": text}
        case Reasoning():
            return {"type": "thinking", "thinking": text, "signature": ""}
        case ToolCall(call_id, name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(text or "{}")}


class AnthropicMessage(SegmentAdapter):
    """Anthropic's Messages API. Each segment of the reply is a content block."""

    id_prefix = "msg_"
    _started = False

    @staticmethod
    def error_body(error: RequestError) -> Json:
        kinds = {
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            413: "request_too_large",
            429: "rate_limit_error",
            500: "api_error",
            503: "overloaded_error",
        }
        message = error.message
        if error.code == "context_length_exceeded":
            # This shape has no code, so clients know by these words when to compact a conversation.
            message = f"prompt is too long: {message}"
        return {
            "type": "error",
            "error": {"type": kinds.get(error.status, "invalid_request_error"), "message": message},
        }

    def read(self, body: Json) -> Generation:
        request = MessagesRequest.read(body)
        self.shows_reasoning = request.thinking.display != "omitted"
        format = request.output_config.format or request.output_format
        return Generation(
            request.chat(),
            model=request.model,
            stream=request.stream,
            sampling=request.sampling(),
            max_tokens=request.max_tokens,
            stop=request.stop_sequences,
            json_schema=format.wanted("output_config.format") if format else None,
            strict_schema=bool(format and format.is_strict),
            schema_field="output_config.format",
        )

    def response(self) -> Json:
        return {
            **self._message(),
            "content": [content_block(segment) for segment in self.segments],
            **self._stop(),
            "timings": timings(self.job.account.work),
        }

    def stream(self, events: Events, last: bool) -> Pieces:
        return chain(self._start(), super().stream(events, last))

    def heartbeat(self) -> Pieces:
        return chain(self._start(), self.write([{"type": "ping"}]))

    def failure(self, error: RequestError) -> Pieces:
        return self.write([self.error_body(error)])

    def segment_opened(self, segment: Segment) -> list[Json]:
        return [
            {
                "type": "content_block_start",
                "index": segment.index,
                "content_block": content_block(segment, empty=True),
            }
        ]

    def segment_grew(self, segment: Segment, piece: str) -> list[Json]:
        deltas = {Text: ("text_delta", "text"), Reasoning: ("thinking_delta", "thinking")}
        kind, field = deltas.get(type(segment.first), ("input_json_delta", "partial_json"))
        return [
            {"type": "content_block_delta", "index": segment.index, "delta": {"type": kind, field: piece}}
        ]

    def segment_closed(self, segment: Segment) -> list[Json]:
        return [{"type": "content_block_stop", "index": segment.index}]

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage()},
            {"type": "message_stop", "timings": timings(self.job.account.work)},
        ]

    def _start(self) -> Pieces:
        """Held back until there is more to say, because its usage is not known before admission."""
        if self._started:
            return []
        self._started = True
        message = self._message()
        message["usage"]["output_tokens"] = 0
        return self.write([{"type": "message_start", "message": message}])

    def _message(self) -> Json:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model, **unfinished}

    def _stop(self) -> Json:
        assert self.end
        if reason := {"length": "max_tokens", "tool_calls": "tool_use"}.get(self.end.finish):
            return {"stop_reason": reason, "stop_sequence": None}
        stop_string = self.end.stop_string
        return {"stop_reason": "stop_sequence" if stop_string else "end_turn", "stop_sequence": stop_string}

    def _usage(self) -> Json:
        work = self.job.account.work
        return {
            "input_tokens": len(self.job.prepared.prompts[0]) - work.cached_prompt_tokens,
            "cache_read_input_tokens": work.cached_prompt_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": work.completion_tokens,
        }
