"""POST /v1/chat/completions"""

from collections import Counter
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from ..generation import Chat, Generation, Reply, ToolCall
from .adapter import Json, Pieces, logprob_entry
from .effort import Effort, Verbosity, effort_options, with_verbosity
from .fields import MAX_MESSAGES, Alternatives, Limit, Many, unsupported
from .json_pieces import mapped
from .openai_common import OpenAiAdapter, OpenAiRequest, data
from .openai_messages import ChatMessage, ChatTools, ToolChoice, ToolChoiceFields, tool_options
from .tools import custom_input


class ChatRequest(OpenAiRequest):
    refused: ClassVar = OpenAiRequest.refused | {
        **dict.fromkeys(("audio", "web_search_options", "moderation", "chat_template"), ()),
        **dict.fromkeys(("functions", "documents"), ([],)),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "echo": (False,),
    }
    instead: ClassVar = OpenAiRequest.instead | {
        "functions": "tools",
        "function_call": "tool_choice",
        "documents": "a message that holds their text",
        **dict.fromkeys(("echo", "chat_template"), "/v1/completions"),
    }

    messages: Annotated[Many[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: ChatTools = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoiceFields)
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @model_validator(mode="after")
    def _has_a_reply_to_write(self) -> Self:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("false needs continue_final_message", "add_generation_prompt")
        return self


class ChatCompletion(OpenAiAdapter):
    """OpenAI's chat completions. A choice is a `message`, or in a stream a `delta` of one."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, body: Json) -> Generation:
        request = ChatRequest.read(body)
        self.include_usage = request.stream_options.include_usage
        self._calls_sent = Counter[int]()
        self._custom_tools = {
            tool.custom.name for tool in request.tools if tool.custom and tool.type == "custom"
        }
        chat = Chat(
            with_verbosity([message.message() for message in request.messages], request.verbosity),
            parallel_tool_calls=request.parallel_tool_calls,
            continue_last=request.continue_final_message,
            **tool_options(request.tools),
            **request.tool_choice.options(),
            **effort_options(request.reasoning_effort, request.chat_template_kwargs),
        )
        logprobs = request.top_logprobs if request.logprobs or request.top_logprobs else None
        return request.generation(
            chat, logprobs, max_tokens=request.max_completion_tokens or request.max_tokens
        )

    def opening(self) -> Pieces:
        first = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [data(self.chunk([{"index": choice.index, **first}])) for choice in self.job.choices]

    def choice(self, index: int, reply: Reply, streaming: bool) -> Json:
        calls: list[Json] = [self._call(call) for call in reply.tool_calls]
        if streaming:  # a choice's calls are numbered across its chunks
            for call in calls:
                call["index"] = self._calls_sent[index]
                self._calls_sent[index] += 1
        parts = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
        message = {name: part for name, part in parts.items() if part}
        logprobs = {"content": mapped(logprob_entry, reply.scores)} if reply.scores else None
        if streaming:
            return {"delta": message, "logprobs": logprobs}
        return {
            "message": {"role": "assistant", "content": None if calls else ""} | message,
            "logprobs": logprobs,
        }

    def _call(self, call: ToolCall) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}
