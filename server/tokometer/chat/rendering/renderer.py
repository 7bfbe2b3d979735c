"""Runs a model's Jinja template on messages as they stand."""

import json
from typing import Any

from ...generation import Message, Tool, ToolCall
from ...workers import Abandoned
from ..gemma import RESULT_OPEN
from .deadline import deadline_for
from .quirks import in_own_form, mended, with_whole_turns


class TemplateFailure(Exception):
    """The template refused its input, broke on it, or ran out of time."""


def tool_json(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description or "", "parameters": parameters},
    }


def call_json(call: ToolCall) -> dict[str, Any]:
    """Templates expect parsed arguments."""
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def message_json(message: Message) -> dict[str, Any]:
    optional = {
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,  # gpt-oss's name for it
        "tool_calls": [call_json(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    present = {key: value for key, value in optional.items() if value}
    parts = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in message.parts
    ]
    return {"role": message.role, "content": parts or message.content, **present}


def render(
    tokenizer: Any,
    messages: list[Message],
    tools: list[Tool] | None,
    open_reply: bool,
    variables: dict[str, Any],
) -> str:
    """`open_reply` ends the text with the header of the assistant's turn."""
    shown_tools = None if tools is None else [tool_json(tool) for tool in tools]
    try:
        template = mended(tokenizer.get_chat_template(variables.get("chat_template"), shown_tools))
        with deadline_for(template):
            text: str = tokenizer.apply_chat_template(
                in_own_form(template, [message_json(message) for message in messages], shown_tools),
                tools=shown_tools,
                add_generation_prompt=open_reply,
                tokenize=False,
                **variables | {"chat_template": template},
            )
    except Abandoned:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        raise TemplateFailure(str(error) or type(error).__name__) from error
    return with_whole_turns(text, open_reply) if RESULT_OPEN in template else text
