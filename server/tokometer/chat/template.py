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
from .formats import reasoning_format_of, tool_format_of
from .length import check_rough_length

PROBE = "tokometer_probe"  # text that no template writes by itself
PROBE_CALL_ID = "123456789"  # Mistral's templates insist on nine characters
BILLING_HEADER = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)
RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError)


def tool_json(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description or "", "parameters": parameters},
    }


def call_json(call: ToolCall) -> dict[str, Any]:
    """Templates expect parsed arguments. Those that do not parse are left as text."""
    try:
        arguments = json.loads(call.arguments or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # fails on half a surrogate pair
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
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def without_billing_header(messages: list[Message]) -> list[Message]:
    """It changes with every request, and would defeat the prefix cache. Gateways carry it into other APIs."""
    kept = []
    for message in messages:
        text = BILLING_HEADER.sub("", message.content) if message.role == "system" else message.content
        only_header = bool(message.content) and not text
        if not only_header:
            kept.append(replace(message, content=text))
    return kept


def keys_within(value: Any) -> list[str]:
    """The keys of a JSON value, at every depth."""
    if isinstance(value, dict):
        return [*value, *keys_within(list(value.values()))]
    return [key for item in value for key in keys_within(item)] if isinstance(value, list) else []


def join_neighbours(originals: list[Message], recast: list[Message]) -> list[Message]:
    """Join the opening system messages, and neighbours that share a role only since they were recast.

    Some templates insist on turns that alternate, or on one system message. Other neighbours of one
    role are as the client sent them, and stay apart.
    """
    joined: list[Message] = []
    previous_changed_role = False
    for original, message in zip(originals, recast, strict=True):
        changed_role = message.role != original.role
        same_role = bool(joined) and joined[-1].role == message.role
        opening_system = len(joined) == 1 and message.role == "system"
        if same_role and (changed_role or previous_changed_role or opening_system):
            joined[-1] = replace(joined[-1], content=f"{joined[-1].content}\n\n{message.content}")
        else:
            joined.append(message)
        previous_changed_role = changed_role
    return joined


class ChatTemplate:
    """Turns a chat into a prompt's tokens, through the model's Jinja template.

    A template does not declare what it supports, and many silently drop the rest. So this class first
    renders a few sample chats to see what comes through, and then rewrites each real chat to fit.
    It is not safe to use from two threads.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.tool_format = tool_format_of(self.source)
        self.reasoning_format = reasoning_format_of(self.source)
        self._control_tokens = [
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        ]
        self._reserved_variables = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }

        user = Message("user", "a")
        reply = Message("assistant", "the reply")
        system = Message("system", PROBE)
        self._takes_system = PROBE in self._render_sample([system, user])
        after_reply = self._render_sample([user, reply, system, user]).partition(reply.content)[2]
        self._takes_late_system = PROBE in after_reply

        call = Message("assistant", tool_calls=[ToolCall(PROBE_CALL_ID, PROBE, "{}")])
        result = Message("tool", "the result", tool_call_id=PROBE_CALL_ID)
        tool_use = self._render_sample([user, call, result], [Tool("other")])
        self._shows_calls = PROBE in tool_use
        self._shows_results = result.content in tool_use
        self.takes_tools = PROBE in self._render_sample([user], [Tool(PROBE)])

    def encode(self, chat: Chat, field: str, ctx: int) -> list[int]:
        """The prompt's tokens. A chat that cannot be rendered raises a RequestError, which may name `field`.

        Only a text that is far longer than `ctx` is refused here. The caller checks the exact length.
        """
        self._check_supported(chat, field)
        messages = [message_json(message) for message in self._adapt(without_billing_header(chat.messages))]
        tools = [tool_json(tool) for tool in self._shown_tools(chat)]
        self._check_keys([messages, tools, chat.template_variables], field)
        # Templates name the switch in one of two ways.
        switches = (
            {} if chat.thinking is None else {"enable_thinking": chat.thinking, "thinking": chat.thinking}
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

    def _check_supported(self, chat: Chat, field: str) -> None:
        if not self.source:
            raise RequestError(
                "This model has no chat template; use /v1/completions", field, "unsupported_value"
            )
        last = chat.messages[-1] if chat.messages else None
        if last and last.role == "user" and last.left_out:
            raise RequestError(
                f"{field}: the model is text-only, and the last message holds {last.left_out}; "
                "send text in its place",
                field,
                "unsupported_value",
            )
        if reserved := self._reserved_variables.intersection(chat.template_variables):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")

    def _check_keys(self, value: Any, field: str) -> None:
        """transformers keeps a control token as plain text in a JSON value, but not in a key."""
        keys = "\0".join(keys_within(value))
        for token in self._control_tokens:
            if token in keys:
                raise RequestError(
                    f"{field}: the name of a JSON field may not hold the control token {token}", field
                )

    def _shown_tools(self, chat: Chat) -> list[Tool]:
        """tool_choice none bans a call's opening token. A bare call has none, so its tools are hidden."""
        if not (self.takes_tools and self.tool_format):
            return []
        if chat.tool_choice == "none" and self.tool_format.bare:
            return []
        return chat.tools

    def _adapt(self, messages: list[Message]) -> list[Message]:
        """Rewrite a chat so that the template drops none of it, and keep its order.

        First each message that the template has no form for is recast as one that it has. That can put
        two user messages side by side, so they are then joined. For a template that knows only users
        and assistants:

            given    system a, user b, assistant (a call), tool c, tool d
            recast   user a,   user b, assistant (the call as text), user c, user d
            joined   user a+b,         assistant (the call as text), user c+d
        """
        return join_neighbours(messages, self._recast_each(messages))

    def _recast_each(self, messages: list[Message]) -> list[Message]:
        recast = []
        at_start = True  # only system messages have come so far
        for message in messages:
            recast.append(self._recast(message, at_start))
            at_start = at_start and recast[-1].role == "system"
        return recast

    def _recast(self, message: Message, at_start: bool) -> Message:
        takes_system = self._takes_system if at_start else self._takes_late_system
        if message.role == "system" and not takes_system:
            return replace(message, role="user")
        if message.role == "tool" and not self._shows_results:
            return Message("user", message.content)
        if message.tool_calls and not self._shows_calls:
            return replace(message, content=self._content_with_calls(message), tool_calls=[])
        return message

    def _content_with_calls(self, message: Message) -> str:
        """The message's text, and then each call as JSON between the model's own tags."""
        format = self.tool_format
        lines = [message.content] if message.content else []
        for call in message.tool_calls:
            body = json.dumps(call_json(call)["function"], ensure_ascii=False)
            lines.append(format.padding.join((format.open, body, format.close or "")) if format else body)
        return "\n".join(lines)

    def _render_sample(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        """The text is empty if the template refuses the sample."""
        try:
            text: str = self._tokenizer.apply_chat_template(
                [message_json(message) for message in messages],
                tools=[tool_json(tool) for tool in tools] if tools else None,
                tokenize=False,
            )
        except RENDER_ERRORS:
            return ""
        return text
