"""What single families' templates want in a form of their own, or write wrongly."""

import json
import re
from typing import Any

from ..gemma import RESULT_CLOSE, RESULT_OPEN, TURN_CLOSE, TURN_OPEN

Json = dict[str, Any]
TOOLS_IN_MESSAGE = re.compile(r"""message(\[['"]tools['"]\]|\.tools)""")
THINKING_PART = re.compile(r"""==\s*['"]thinking['"]""")
# Gemma 4's templates scan the whole history for each message, and go on when they have found what they seek.
SCAN_ENDS = re.compile(r"\{%- set (prev_nt\.found|next_nt\.found|ns_tool_scan\.stopped) = true -%\}")
KEYWORD_FILTER = "{%- if key not in standard_keys -%}"  # its first also hide a parameter named like a keyword
MODEL_TURN = f"{TURN_OPEN}model\n"
TURN_END = f"{TURN_CLOSE}\n"
UNOPENED_TURN = re.compile(rf"{re.escape(TURN_END)}(?!\s*({re.escape(TURN_OPEN)}|\Z))")


def mended(template: str) -> str:
    """The template that is run in this one's place."""
    if RESULT_OPEN not in template:
        return template
    template = template.replace(KEYWORD_FILTER, "{%- if key not in standard_keys or value is mapping -%}")
    return SCAN_ENDS.sub(r"\g<0>{%- break -%}", template)


def in_own_form(template: str, messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """The messages, with the tools, the results or the reasoning where this template looks for them."""
    if tools and TOOLS_IN_MESSAGE.search(template) and "<|/tool|>" in template:
        return with_tools_in_system_message(messages, tools)
    if RESULT_OPEN in template and "tool_responses" in template and "tool_call_id" not in template:
        return with_results_beside_calls(messages)
    if "[THINK]" in template and THINKING_PART.search(template) and "reasoning_content" not in template:
        return [with_reasoning_as_part(message) for message in messages]
    return messages


def with_reasoning_as_part(message: Json) -> Json:
    """Mistral's templates show it only as a part of the content."""
    if "thinking" not in message:
        return message
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": message["thinking"]}, *parts]}


def with_tools_in_system_message(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Phi-4-mini's template takes them as a text there, and ignores the variable."""
    if not messages or messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": functions}, *messages[1:]]


def with_results_beside_calls(messages: list[Json]) -> list[Json]:
    """Gemma 4's first templates take them there. They would show a tool's turn, which the model lacks."""
    fitted: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            fitted.append(message)
        elif fitted and "tool_calls" in fitted[-1] and isinstance(message["content"], str):
            result = {"name": message.get("name", ""), "response": message["content"]}
            fitted[-1].setdefault("tool_responses", []).append(result)
        else:
            fitted.append({"role": "user", "content": message["content"]})
    return fitted


def with_whole_turns(prompt: str, open_reply: bool) -> str:
    """Gemma 4's turn goes on after a result, and each of its templates loses track of that somewhere.

    A client's text holds none of these tags, since its control tokens have been neutralised.
    """
    prompt = prompt.replace(RESULT_CLOSE + MODEL_TURN, RESULT_CLOSE)
    prompt = prompt.replace(RESULT_CLOSE + TURN_OPEN, RESULT_CLOSE + TURN_END + TURN_OPEN)
    prompt = prompt.replace(RESULT_OPEN + TURN_OPEN, TURN_END + TURN_OPEN)  # a call that got no result
    if open_reply and prompt.endswith(RESULT_OPEN):
        prompt = prompt.removesuffix(RESULT_OPEN) + TURN_END + MODEL_TURN
    return UNOPENED_TURN.sub(TURN_END + MODEL_TURN, prompt)


def with_defaults_as_text(schema: Json) -> Json:
    """gpt-oss's template adds the default of a parameter with choices to a string, whatever its type."""
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema

    def fitted(parameter: Any) -> Any:
        has_choices = isinstance(parameter, dict) and (parameter.get("enum") or parameter.get("oneOf"))
        if not has_choices or isinstance(parameter.get("default", ""), str):
            return parameter
        return parameter | {"default": json.dumps(parameter["default"], ensure_ascii=False)}

    return schema | {"properties": {name: fitted(parameter) for name, parameter in properties.items()}}
