"""Recasts the items that only other servers write, so that a conversation begun there can go on here."""

from typing import Any

from ..adapter import Json
from ..json_pieces import json_text

# The server ran these, so one item holds both the call and its result.
HOSTED_CALLS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
COMPACTIONS = ("compaction", "compaction_summary", "context_compaction")
ARGUMENT_KEYS = ("arguments", "action", "operation")
RESULT_KEYS = ("output", "outputs", "result", "results", "error")
ENVELOPE_KEYS = (
    *("type", "id", "call_id", "status", "name", "namespace", "role", "caller", "execution"),
    *("encrypted_content", "fingerprint", "internal_chat_message_metadata_passthrough"),
)
UNREADABLE_SUMMARY = "[The earlier conversation was left out here, because its summary is encrypted.]"
NO_RESULT = "[The result was not kept.]"


def details(item: Json) -> Json:
    """The fields that are the item's own."""
    return {key: value for key, value in item.items() if key not in ENVELOPE_KEYS and value is not None}


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def as_content(value: Any) -> Any:
    """Text and parts stay as they are, and anything else becomes its JSON."""
    if is_part(value):
        return [value]
    if isinstance(value, str) or (isinstance(value, list) and all(map(is_part, value))):
        return value
    return json_text(value)


def result_of(item: Json) -> Any:
    if item["type"] == "image_generation_call" and item.get("result"):
        return [{"type": "image", "data": item["result"]}]
    if result := next((item[key] for key in RESULT_KEYS if item.get(key)), None):
        return as_content(result)
    return (
        NO_RESULT
        if item["type"] in HOSTED_CALLS
        else json_text(details(item) or {"status": item.get("status")})
    )


def as_call(item: Json) -> Json:
    own = {key: value for key, value in details(item).items() if key not in RESULT_KEYS}
    arguments = next((own[key] for key in ARGUMENT_KEYS if isinstance(own.get(key), str | dict)), own)
    call = {
        "type": "function_call",
        "call_id": item.get("call_id") or item.get("id"),
        "name": item.get("name") or item["type"].removesuffix("_call"),
        "namespace": item.get("namespace"),
        "arguments": arguments,
    }
    return call | {"output": result_of(item)} if item["type"] in HOSTED_CALLS else call


def as_output(item: Json) -> Json:
    output = {"type": "function_call_output", "call_id": item.get("call_id") or item.get("id")}
    if item["type"] == "tool_search_output":
        return output | {"type": "tool_search_output", "tools": item.get("tools")}
    return output | {"output": result_of(item)}


def as_message(item: Json) -> Json:
    """Whatever an item says is read. It is the user's, since nothing shows that it may be trusted further."""
    content = item.get("content") or item.get("summary") or item.get("text") or details(item)
    if not content and item["type"] in COMPACTIONS and item.get("encrypted_content"):
        content = UNREADABLE_SUMMARY
    if not content:
        return {"type": "empty"}
    role = "assistant" if item.get("role") == "assistant" else "user"
    return {"type": "message", "role": role, "content": as_content(content)}


def recast(item: Json) -> Json:
    """As one of the items that `items.Item` reads."""
    kind = item["type"]
    if kind.endswith("_call") or kind == "program":
        return as_call(item)
    if kind.endswith("_output"):
        return as_output(item)
    return as_message(item)
