"""Gemma 4's notation for calls. It is JSON with bare keys, and with raw strings between two of one token.

    <|tool_call>call:book{crew:[<|"|>Ann<|"|>],when:{day:3}}<tool_call|>

The model then writes `<|tool_response>` and waits. The results, and its answer, are part of the same turn.
"""

import re
from typing import Any

from .json_text import write_json

CALL_OPEN = "<|tool_call>"
CALL_CLOSE = "<tool_call|>"
CALL_PREFIX = "call:"
QUOTE = '<|"|>'
RESULT_OPEN = "<|tool_response>"
RESULT_CLOSE = "<tool_response|>"
TURN_OPEN = "<|turn>"
TURN_CLOSE = "<turn|>"
KEY_WORD = r"""[^\s:,{}\[\]<"']+"""
BARE_KEY = re.compile(f"{KEY_WORD}( {KEY_WORD})*")  # any other key needs quotes


def write_key(key: str) -> str:
    return key if BARE_KEY.fullmatch(key) else write_value(key)


def write_value(value: Any) -> str:
    """Keys come in the order that the model's template gives them."""
    if isinstance(value, dict):
        members = [f"{write_key(key)}:{write_value(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join([write_value(item) for item in value]) + "]"
    return QUOTE + value + QUOTE if isinstance(value, str) else write_json(value)
