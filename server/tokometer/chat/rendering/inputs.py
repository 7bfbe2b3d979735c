"""Makes what a client sent safe to give to a template."""

import json
import re
from dataclasses import replace
from typing import Any

from ...errors import RequestError
from ...generation import Chat, Message, Tool, ToolCall
from ...json_size import JsonCounter
from ...workers import stop_if_abandoned
from ..formats import ReasoningFormat, ToolFormat
from ..json_text import read_json
from .control import ControlTokens
from .quirks import with_defaults_as_text
from .schemas import SchemaInliner
from .traits import EFFORTS, Traits

BILLING_HEADER = re.compile(r"^x-anthropic-billing-header.*\n*", re.MULTILINE)
# A template writes these with json.dumps, which lets no other thread run.
MAX_TEMPLATE_VALUES = 1 << 16
MAX_ARGUMENT_TOKENS = 1 << 20  # JSON's, in all calls; reading them costs as much if they then fail to parse


def count_values(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(count_values, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(count_values, value))
    return 1


def without_billing_header(messages: list[Message]) -> list[Message]:
    """It changes with every request, and would defeat the prefix cache. Gateways carry it into other APIs."""
    kept = []
    for message in messages:
        text = BILLING_HEADER.sub("", message.content) if message.role == "system" else message.content
        only_header = bool(message.content) and not text
        if not only_header:
            kept.append(replace(message, content=text))
    return kept


def with_type_lists_as_choices(schema: Any) -> Any:
    if isinstance(schema, list):
        return [with_type_lists_as_choices(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    fitted = {key: with_type_lists_as_choices(value) for key, value in schema.items()}
    if isinstance(fitted.get("type"), list):
        fitted.setdefault("anyOf", [{"type": kind} for kind in fitted.pop("type")])
    return fitted


def nearest_effort(effort: str, accepted: tuple[str, ...], thinking: bool | None) -> str | None:
    """A tie goes to the higher level, and a request to reason never becomes `none`."""
    if effort in accepted:
        return effort
    levels = [level for level in reversed(accepted) if level != "none" or thinking is False]
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)), default=None)


class Inputs:
    """Gives a chat's messages, tools and variables with their control tokens neutralised.

    Each call's arguments come out as valid JSON: an object, or else a string with the text that was sent.
    """

    def __init__(
        self,
        control: ControlTokens,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormat | None,
        traits: Traits,
    ) -> None:
        self._control = control
        self._reasoning = reasoning
        self._traits = traits
        self._call_body = tool_format.body if tool_format else None
        self._inliner = SchemaInliner()
        self._template_values = 0
        self._argument_tokens = 0
        # A body holds them as strings, so they have not been counted yet.
        self._arguments_counter = JsonCounter("The JSON in the arguments of tool calls")

    def messages(self, chat: Chat) -> list[Message]:
        return [self._message(message) for message in without_billing_header(chat.messages)]

    def tool(self, tool: Tool) -> Tool:
        self._count(tool.parameters, "tools")
        neutralise = self._control.neutralise
        schema = tool.parameters
        if schema and self._call_body in ("gemma", "harmony"):
            schema = self._inliner.spelled_out(schema)
        if not self._traits.type_lists:
            schema = with_type_lists_as_choices(schema)
        if schema and self._call_body == "harmony":
            schema = with_defaults_as_text(schema)
        return Tool(neutralise(tool.name), neutralise(tool.description), neutralise(schema))

    def variables(self, chat: Chat) -> dict[str, Any]:
        self._count(chat.template_variables, "chat_template_kwargs")
        # Templates name the switch in one of two ways.
        switches = {"enable_thinking": chat.thinking, "thinking": chat.thinking}
        variables = switches | self._control.neutralise(chat.template_variables)
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables["reasoning_effort"] = nearest_effort(effort, self._traits.efforts, chat.thinking)
        return {name: value for name, value in variables.items() if value is not None}

    def _count(self, value: Any, field: str) -> None:
        self._template_values += count_values(value)
        if self._template_values > MAX_TEMPLATE_VALUES:
            message = (
                f"{field}: tools and template variables hold more than {MAX_TEMPLATE_VALUES} JSON values"
            )
            raise RequestError(message, field, "limit_exceeded")

    def _message(self, message: Message) -> Message:
        neutralise = self._control.neutralise
        if message.role != "assistant":
            call_id = neutralise(message.tool_call_id)
            return Message(
                message.role, neutralise(message.content), tool_call_id=call_id, name=neutralise(message.name)
            )
        reasoning, content = self._reasoning_and_answer(message)
        calls = [
            ToolCall(neutralise(call.id), neutralise(call.name), self._arguments(call.arguments))
            for call in message.tool_calls
        ]
        return Message("assistant", content, reasoning, calls, name=neutralise(message.name))

    def _reasoning_and_answer(self, message: Message) -> tuple[str, str]:
        """Some clients leave the reasoning in the text, and some templates look for it only in its field."""
        neutralise_reply = self._control.neutralise_reply
        reasoning = neutralise_reply(message.reasoning)
        tags = self._reasoning
        if tags and tags.label and not message.content.lstrip().startswith(tags.open):
            return reasoning, self._control.neutralise(message.content)  # Gemma's would cut it at either tag
        if not tags or tags.close not in message.content:
            return reasoning, neutralise_reply(message.content)
        thought, _, answer = message.content.partition(tags.close)
        opened = thought.lstrip().startswith(tags.open)
        # Without the opening tag, which the prompt may have held, the closing one ends or starts a line.
        set_off = tags.open not in thought and (thought.endswith("\n") or answer.startswith("\n"))
        if reasoning or not (opened or set_off):  # the text only speaks of the tag, and would be cut at it
            return reasoning, self._control.neutralise(message.content)
        thought = thought.lstrip().removeprefix(tags.open).removeprefix(tags.label)
        if self._traits.reasoning and thought.strip():
            return neutralise_reply(thought.strip("\n")), neutralise_reply(answer.lstrip("\n"))
        return "", neutralise_reply(message.content)

    def _count_argument_token(self) -> None:
        self._argument_tokens += 1
        if self._argument_tokens > MAX_ARGUMENT_TOKENS:
            message = f"The arguments of tool calls hold more than {MAX_ARGUMENT_TOKENS} JSON tokens"
            raise RequestError(message, None, "limit_exceeded")

    def _arguments(self, arguments: str) -> str:
        stop_if_abandoned()
        try:
            value, _ = read_json(arguments.strip() or "{}", self._count_argument_token)
            if value is None or isinstance(value, dict):
                text = json.dumps(self._control.neutralise(value or {}), ensure_ascii=False)
                text.encode()  # fails on half a surrogate pair
                self._arguments_counter.feed(text)
                return text
        except ValueError:
            pass
        return json.dumps(self._control.neutralise(arguments), ensure_ascii=False)
