"""Renders a chat through the model's template, and makes up for what the template would drop."""

import inspect
import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

from jinja2 import TemplateError

from ..errors import RequestError
from ..generation import Chat, Message, Tool, ToolCall
from .formats import TOOL_FORMATS
from .length import check_rough_length

PROBE = "tokometer_probe"
BILLING_HEADER = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)
RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)


def tool_json(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description or "", "parameters": parameters},
    }


def call_json(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def message_json(message: Message) -> dict[str, Any]:
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": [call_json(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {
        key: value for key, value in optional.items() if value
    }


def without_billing_header(messages: list[Message]) -> list[Message]:
    """It changes with every request, and would defeat the prefix cache. Gateways carry it into other APIs."""
    kept = []
    for message in messages:
        text = BILLING_HEADER.sub("", message.content) if message.role == "system" else message.content
        if text or not message.content:
            kept.append(replace(message, content=text))
    return kept


def keys_within(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [*value, *keys_within(list(value.values()))]
    return [key for item in value for key in keys_within(item)] if isinstance(value, list) else []


class ChatTemplate:
    """Finds out what a template can do by trying it. It is not safe to use from two threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self._control_tokens = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }
        user, reply, system = (
            Message("user", "a"),
            Message("assistant", "the reply"),
            Message("system", PROBE),
        )
        call = Message("assistant", tool_calls=[ToolCall("123456789", PROBE, "{}")])
        result = Message("tool", "the result", tool_call_id="123456789")
        adapter = self._try([user, call, result], [Tool("other")])
        self._takes_system = PROBE in self._try([system, user])
        self._takes_late_system = PROBE in self._try([user, reply, system, user]).partition(reply.content)[2]
        self._shows_calls = PROBE in adapter
        self._shows_results = result.content in adapter
        self.takes_tools = PROBE in self._try([user], [Tool(PROBE)])
        self.tool_format = next((format for format in TOOL_FORMATS if format.sign in self.source), None)

    def encode(self, chat: Chat, field: str, ctx: int) -> list[int]:
        if not self.source:
            raise RequestError(
                "This model has no chat template; use /v1/completions", field, "unsupported_value"
            )
        if chat.tools and not (self.takes_tools and self.tool_format):
            reason = "in a format that this server reads" if self.takes_tools else "at all"
            raise RequestError(
                f"tools: this model's chat template does not support tools {reason}",
                "tools",
                "unsupported_value",
            )
        if reserved := self._reserved.intersection(chat.template_variables):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
        # Templates name the switch in one of two ways.
        switches = (
            {} if chat.thinking is None else {"enable_thinking": chat.thinking, "thinking": chat.thinking}
        )
        messages = [message_json(message) for message in self._adapt(without_billing_header(chat.messages))]
        # A bare call has no opening token to forbid.
        hidden = chat.tool_choice == "none" and self.tool_format and self.tool_format.bare
        tools = [] if hidden else [tool_json(tool) for tool in chat.tools]
        # transformers keeps control tokens in values as text, but not in keys.
        keys = "\0".join(keys_within([messages, tools, chat.template_variables]))
        if token := next((token for token in self._control_tokens if token in keys), None):
            raise RequestError(
                f"{field}: the name of a JSON field may not hold the control token {token}", field
            )
        render = partial(
            self._tokenizer.apply_chat_template,
            messages,
            tools=tools or None,
            add_generation_prompt=not chat.continue_last,
            continue_final_message=chat.continue_last,
            **switches | chat.template_variables,
        )
        try:
            check_rough_length(self._tokenizer, render(tokenize=False), ctx, field)
            tokens: list[int] = render(
                sanitize_control_tokens=True, return_dict=False, tokenizer_kwargs={"verbose": False}
            )
        except RENDER_ERRORS as error:
            raise RequestError(f"{field}: the model's chat template refuses them: {error}", field) from error
        return tokens

    def _adapt(self, messages: list[Message]) -> list[Message]:
        """Recast, in place, each message that the template has no form for."""
        adapted: list[Message] = []
        joinable = False
        for original in messages:
            message = original
            leading = all(earlier.role == "system" for earlier in adapted[-1:]) and len(adapted) < 2
            if message.role == "system" and not (self._takes_system if leading else self._takes_late_system):
                message = replace(message, role="user")
            elif message.role == "tool" and not self._shows_results:
                message = Message("user", message.content)
            elif message.tool_calls and not self._shows_calls:
                message = replace(message, content=self._with_calls(message), tool_calls=[])
            recast = message.role != original.role
            # Some templates insist on one system message, or on turns that alternate.
            if (
                adapted
                and adapted[-1].role == message.role
                and (recast or joinable or (leading and message.role == "system"))
            ):
                adapted[-1] = replace(adapted[-1], content=f"{adapted[-1].content}\n\n{message.content}")
            else:
                adapted.append(message)
            joinable = recast
        return adapted

    def _with_calls(self, message: Message) -> str:
        format, lines = self.tool_format, [message.content] if message.content else []
        for call in message.tool_calls:
            body = json.dumps(call_json(call)["function"], ensure_ascii=False)
            lines.append(format.padding.join((format.open, body, format.close or "")) if format else body)
        return "\n".join(lines)

    def _try(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [message_json(message) for message in messages],
                tools=[tool_json(tool) for tool in tools] if tools else None,
                tokenize=False,
            )
        except RENDER_ERRORS:
            return ""
        return text
