"""POST /v1/messages"""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from tokometer_exporter.timings import timings

from ..errors import RequestError
from ..generation import Chat, Generation, Message, Reasoning, Text, ToolCall
from .adapter import Events, Json, to_json
from .blocks import Block, BlockAdapter
from .fields import MAX_MESSAGES, MAX_TOOLS, Content, Count, Function, SamplingFields, Schema, Stops, text_of
from .openai_chat import ChatRole, Effort
from .openai_common import ResponseFormat


def as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def readable(kind: Any) -> Any:
    if kind not in ("text", "thinking", "redacted_thinking", "tool_use", "tool_result"):
        text_of([{"type": kind}])  # raises the error that says that the model is text-only
    return kind


class ContentBlock(Schema):
    type: Annotated[str, BeforeValidator(readable)] = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False


Blocks = Annotated[list[ContentBlock], BeforeValidator(as_blocks)]


class Turn(Schema):
    role: ChatRole
    content: Blocks = Field(default_factory=list)

    def messages(self) -> list[Message]:
        def of(kind: str) -> list[ContentBlock]:
            return [block for block in self.content if block.type == kind]

        results = [
            Message("tool", "Error: " * block.is_error + block.content, tool_call_id=block.tool_use_id)
            for block in of("tool_result")
        ]
        text = "\n".join(block.text for block in of("text"))
        calls = [ToolCall(block.id, block.name, to_json(block.input)) for block in of("tool_use")]
        rest = Message(self.role, text, "\n".join(block.thinking for block in of("thinking")), calls)
        return results if results and not text else [*results, rest]


class AnthropicTool(Function):
    refused: ClassVar = {"type": ("custom",)}

    parameters: dict[str, Any] | None = Field(None, alias="input_schema")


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
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Blocks = Field(default_factory=list)
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only fills the prefix cache
    stream: bool = False
    stop_sequences: Stops = Field(default_factory=list)
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None

    def chat(self) -> Chat:
        system = "\n".join(block.text for block in self.system)
        messages = [message for turn in self.messages for message in turn.messages()]
        choice, last, effort = self.tool_choice, messages[-1], self.output_config.effort
        return Chat(
            [Message("system", system), *messages] if system else messages,
            [tool.tool() for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
            thinking_budget=self.thinking.budget_tokens,
            template_variables={"reasoning_effort": effort} if effort else {},
            continue_last=last.role == "assistant" and bool(last.content) and not last.tool_calls,
        )


def content_block(block: Block, empty: bool = False) -> Json:
    text = "" if empty else block.text
    match block.first:
        case Text():
            return {"type": "text", "text": text}
        case Reasoning():
            return {"type": "thinking", "thinking": text, "signature": ""}
        case ToolCall(call_id, name):
            return {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(text or "{}")}


class AnthropicMessage(BlockAdapter):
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
        # This shape has no code, so clients know by these words when to compact a conversation.
        message = "prompt is too long: " * (error.code == "context_length_exceeded") + error.message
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
            schema_field="output_config.format",
        )

    def response(self) -> Json:
        message = (
            self._message() | {"content": [content_block(block) for block in self.blocks]} | self._stop()
        )
        return message | {"timings": timings(self.job.account.work)}

    def stream(self, events: Events, last: bool) -> str:
        return self._start() + super().stream(events, last)

    def heartbeat(self) -> str:
        return self._start() + self.write([{"type": "ping"}])

    def failure(self, error: RequestError) -> str:
        return self.write([self.error_body(error)])

    def block_opened(self, block: Block) -> list[Json]:
        return [
            {
                "type": "content_block_start",
                "index": block.index,
                "content_block": content_block(block, empty=True),
            }
        ]

    def block_grew(self, block: Block, piece: str) -> list[Json]:
        deltas = {Text: ("text_delta", "text"), Reasoning: ("thinking_delta", "thinking")}
        kind, field = deltas.get(type(block.first), ("input_json_delta", "partial_json"))
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}]

    def block_closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def closing(self) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": self._usage()},
            {"type": "message_stop", "timings": timings(self.job.account.work)},
        ]

    def _start(self) -> str:
        """Held back until there is more to say, because its usage is not known before admission."""
        if self._started:
            return ""
        self._started, message = True, self._message()
        message["usage"]["output_tokens"] = 0
        return self.write([{"type": "message_start", "message": message}])

    def _message(self) -> Json:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return {"id": self.id, "type": "message", "role": "assistant", "model": self.model, **unfinished}

    def _stop(self) -> Json:
        assert self.end
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(self.end.finish)
        stop_string = None if reason else self.end.stop_string
        return {
            "stop_reason": reason or ("stop_sequence" if stop_string else "end_turn"),
            "stop_sequence": stop_string,
        }

    def _usage(self) -> Json:
        work = self.job.account.work
        return {
            "input_tokens": len(self.job.prepared.prompts[0]) - work.cached_prompt_tokens,
            "cache_read_input_tokens": work.cached_prompt_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": work.completion_tokens,
        }
