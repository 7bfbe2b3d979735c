"""How models write tool calls and reasoning. A new family is an entry here."""

import json
from dataclasses import dataclass
from typing import Literal

from ..generation import ToolCall
from . import gemma, harmony
from .json_text import Numeral, write_json

ARGS_TAG = "[ARGS]"
CALL_ID_TAG = "[CALL_ID]"
FUNCTION_OPEN = "<function="
FUNCTION_CLOSE = "</function>"
PARAMETER_OPEN = "<parameter="
PARAMETER_CLOSE = "</parameter>"


@dataclass(frozen=True)
class ReasoningFormat:
    """How one family sets its reasoning apart. A chat template that holds either tag asks for it."""

    open: str
    close: str
    answer_tags: tuple[str, str] | None = None  # the answer that follows may stand between these
    label: str = ""  # a word that follows `open`, on a line of its own
    channels: bool = False  # Harmony's: any message of a reply may be reasoning, and all have the same tags

    @property
    def markers(self) -> frozenset[str]:
        """The format's tags, each of which may be a special token."""
        if self.channels:
            return harmony.MARKERS
        return frozenset({self.open, self.close, *(self.answer_tags or ())})

    @property
    def opening(self) -> str:
        return self.open + self.label


HARMONY = ReasoningFormat(
    harmony.header(harmony.ANALYSIS), harmony.NEXT_MESSAGE + harmony.header(harmony.FINAL), channels=True
)
GEMMA = ReasoningFormat("<|channel>", "<channel|>", label="thought")
REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("<think>", "</think>", ("<response>", "</response>")),  # Granite 3.3
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    GEMMA,
)


def reasoning_format_of(template: str) -> ReasoningFormat | None:
    """A format with answer tags applies only if the template names them too, and then it comes first."""
    if harmony.CHANNEL in template and harmony.MESSAGE in template:
        return HARMONY
    named = [
        format
        for format in REASONING_FORMATS
        if (format.open in template or format.close in template)
        and all(tag in template for tag in format.answer_tags or ())
    ]
    return max(named, key=lambda format: len(format.markers), default=None)


@dataclass(frozen=True)
class ToolFormat:
    """How one family writes its calls. Both the parser and the grammar are built from this."""

    name: str
    sign: str  # a chat template that holds this text asks for this format
    open: str
    close: str | None = None  # None: a call ends with its JSON
    # object: {"name": ..., "arguments": ...}; list: a list of those; named: name[ARGS]{...};
    # xml: <function=name><parameter=key>value</parameter></function>; gemma and harmony: see their modules
    body: Literal["object", "list", "named", "xml", "gemma", "harmony"] = "object"
    arguments_key: str = "arguments"
    padding: str = ""  # between the body and its tags
    bare: bool = False  # a reply that starts with a JSON object may be a call, with or without `open`
    id_tag: str | None = None  # in a named call, this tag and an id may follow the name
    id_key: str | None = None  # in a call's object, this key holds an id
    unshown: bool = False  # the template shows only the tools, and the model knows how to call them
    list_word: str | None = None  # the model may also write its list with no tags: after this word, or first

    @property
    def markers(self) -> frozenset[str]:
        """The format's tags, each of which may be a special token."""
        if self.body == "harmony":
            return harmony.MARKERS
        tags = {self.open}
        if self.close:
            tags.add(self.close)
        if self.body == "named":
            # A model may write an id that its template does not show, and it must not join the name.
            tags.update((ARGS_TAG, self.id_tag or CALL_ID_TAG))
        if self.body == "gemma":
            tags.add(gemma.QUOTE)
        return frozenset(tags)


# The first whose sign is in the template applies.
TOOL_FORMATS = (
    ToolFormat("harmony", harmony.CALL, harmony.START, body="harmony"),
    ToolFormat("gemma-4", gemma.QUOTE, gemma.CALL_OPEN, gemma.CALL_CLOSE, body="gemma"),
    ToolFormat("qwen-xml", FUNCTION_OPEN, "<tool_call>", "</tool_call>", body="xml", padding="\n"),
    ToolFormat("hermes", "<tool_call>", "<tool_call>", "</tool_call>", padding="\n"),
    ToolFormat("mistral-named-id", CALL_ID_TAG, "[TOOL_CALLS]", body="named", id_tag=CALL_ID_TAG),
    ToolFormat("mistral-named", ARGS_TAG, "[TOOL_CALLS]", body="named"),
    ToolFormat("mistral", "[TOOL_CALLS]", "[TOOL_CALLS]", body="list", id_key="id"),
    ToolFormat(
        "phi-4",
        "<|/tool|>",
        "<|tool_call|>",
        "<|/tool_call|>",
        body="list",
        unshown=True,
        list_word="functools",
    ),
    ToolFormat("granite-3", "<|tool_call|>", "<|tool_call|>", body="list"),
    ToolFormat("llama-3", "<|start_header_id|>", "<|python_tag|>", arguments_key="parameters", bare=True),
)
# These templates hold one of the signs above, but ask for calls in a syntax of their own.
FOREIGN_SIGNS = (
    "<arg_key>",  # GLM
    "<tool_calls>",  # Apriel
    "functools[",  # FireFunction
    ">>>all",  # Functionary 3.2
)


def tool_format_of(template: str) -> ToolFormat | None:
    """None if the template asks for no calls, or for calls that the parser cannot read."""
    format = next((format for format in TOOL_FORMATS if format.sign in template), None)
    if format is None or any(sign in template for sign in FOREIGN_SIGNS):
        return None
    # Seed-OSS and Functionary 3.1 have Qwen's function tag, but not the tag around it.
    return format if format.bare or format.unshown or format.open in template else None


def reply_ends(template: str) -> tuple[frozenset[str], frozenset[str]]:
    """The tags that end a reply and those that do not, for the formats whose configs may get them wrong."""
    if reasoning_format_of(template) is HARMONY:
        return frozenset({harmony.RETURN, harmony.CALL}), harmony.MARKERS
    if gemma.RESULT_OPEN in template:
        return frozenset({gemma.RESULT_OPEN, gemma.TURN_CLOSE}), frozenset()
    return frozenset(), frozenset()


def write_calls(calls: list[ToolCall], format: ToolFormat) -> str:
    """Calls as the model writes them. The arguments of each must be a JSON object."""
    bodies = [write_body(call, format) for call in calls]
    if format.body == "list":
        return f"{format.open}[{', '.join(bodies)}]{format.close or ''}" if calls else ""
    if format.body == "harmony":
        return harmony.NEXT_MESSAGE.join(bodies)
    if format.body == "gemma":
        return "".join(gemma.CALL_OPEN + body + gemma.CALL_CLOSE for body in bodies)
    if format.bare:
        return "\n".join(bodies)
    if format.close:
        return "\n".join(format.padding.join((format.open, body, format.close)) for body in bodies)
    return "".join(format.open + body for body in bodies)


def write_body(call: ToolCall, format: ToolFormat) -> str:
    arguments = json.loads(call.arguments, parse_float=Numeral)
    if format.body == "harmony":
        return harmony.write_call(call.name, write_json(arguments))
    if format.body == "gemma":
        return gemma.CALL_PREFIX + call.name + gemma.write_value(arguments)
    if format.body == "xml":
        lines = [f"{FUNCTION_OPEN}{call.name}>"]
        for key, value in arguments.items():
            text = value if isinstance(value, str) else write_json(value)
            lines += [f"{PARAMETER_OPEN}{key}>", text, PARAMETER_CLOSE]
        return "\n".join([*lines, FUNCTION_CLOSE])
    if format.body == "named":
        call_id = format.id_tag + call.id if format.id_tag else ""
        return call.name + call_id + ARGS_TAG + write_json(arguments)
    members = {"name": call.name, format.arguments_key: arguments}
    if format.id_key:
        members[format.id_key] = call.id
    return "{" + ", ".join(f'"{key}": {write_json(value)}' for key, value in members.items()) + "}"
