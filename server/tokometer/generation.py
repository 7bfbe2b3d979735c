"""The one request type and the one event stream that every API is an adapter for."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokometer_exporter.records import Finish

Role = Literal["system", "user", "assistant", "tool"]
Prompt = str | list[int]
Capability = Literal["completion", "vision", "embedding", "rerank"]
CUSTOM_INPUT = "input"  # a custom tool takes free text, and models see it as a function of this one string


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class InputGrammar:
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # its arguments must fit `parameters` even when the call is the model's choice
    input_grammar: InputGrammar | None = None  # of a custom tool's text, whoever chose the call


@dataclass(frozen=True, slots=True)
class ImageSource:
    """An image as the client sent it. Nothing is checked until a model is to read it."""

    text: str  # a data URL or base64, if all is well


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """What stands for one image in a model's prompt."""

    placeholder: str  # what its chat template writes for an image
    marker: str  # the token within that, which `text` replaces
    text: str
    token: int  # the image token. Each one in `text` takes an embedding.
    tokens: int
    columns: int = 0  # if they are a grid whose rows and columns are positions


@dataclass(frozen=True, slots=True)
class Image:
    """An image file that has passed every check, for one model."""

    file: bytes = field(repr=False)
    digest: bytes
    layout: ImageLayout


Part = str | ImageSource | Image


@dataclass
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    left_out: str | None = None  # what it held that no model reads, such as "a sound"; `content` has a note
    # Its texts and images in order, if it has an image. For a model that reads none, `content` has a note.
    parts: tuple[Part, ...] = ()


def ends_with_partial_reply(messages: list[Message]) -> bool:
    """Anthropic's API and Ollama's take a last message of assistant text as a reply to be continued."""
    if not messages:
        return False
    last = messages[-1]
    return last.role == "assistant" and bool(last.content) and not last.tool_calls


@dataclass(frozen=True)
class Chat:
    """A conversation, with all that decides how it is rendered and which calls the reply may make."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # narrows "required" to one
    allowed_tools: frozenset[str] | None = None  # the others are shown, for the cache, but may not be called
    has_built_in_tools: bool = False  # the client also offered tools that the server itself would have to run
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    thinking_budget: int | None = None  # in tokens
    template_variables: dict[str, Any] = field(default_factory=dict)
    continue_last: bool = False  # go on with the last message, and start no new one

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        names = self.allowed_tools if self.required_tool is None else {self.required_tool}
        return [tool for tool in self.tools if names is None or tool.name in names]


@dataclass(frozen=True)
class ContextFile:
    name: str
    text: str


@dataclass(frozen=True)
class Infill:
    """Asks for the text between a prompt and a suffix."""

    suffix: str
    files: list[ContextFile] = field(default_factory=list)  # shown if there is room; the oldest is first
    suffix_field: str = "suffix"  # what the API calls it


@dataclass(frozen=True)
class LineLimits:
    """Where an editor wants a suggestion of several lines to end."""

    least_indent: int = 0  # before a line that has fewer spaces and tabs
    seconds: float | None = None  # at the first end of a line this long after the first output


@dataclass(frozen=True)
class Generation:
    """What a client asks for, in no API's terms. An adapter makes it, and nothing in it depends on the model.

    It gets `n` choices for each prompt, and a chat is one prompt.
    """

    source: Chat | list[Prompt]
    model: str | None = None
    stream: bool = False
    sampling: dict[str, Any] = field(default_factory=dict)  # the fields of SamplingParams that the client set
    max_tokens: int | None = None  # None: until the context is full; 0: only read the prompt
    stop: list[str] = field(default_factory=list)
    stop_tokens: frozenset[int] = frozenset()  # the client's own, which ignore_eos leaves in force
    ignore_eos: bool = False
    add_special_tokens: bool = True  # to a prompt that is text
    n: int = 1
    echo: bool = False
    infill: Infill | None = None  # makes each prompt a prefix
    line_limits: LineLimits | None = None
    json_schema: dict[str, Any] | None = None
    strict_schema: bool = False  # refuse the schema, if any part of it cannot be enforced
    keep_alive: float | None = None  # seconds that the model may then be idle in memory; None changes nothing
    # What the API calls the fields that an error may have to name.
    source_field: str = "messages"
    schema_field: str = "response_format"


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token's log-probability, and those of the likeliest tokens in its place."""

    piece: bytes
    logprob: float | None  # None for a prompt's first token
    alternatives: list[tuple[bytes, float]]


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class End:
    """The last event of a choice."""

    finish: Finish
    stop_string: str | None = None


Event = Text | Reasoning | ToolCall | ScoredToken | End


@dataclass
class Reply:
    """One choice's events, collected."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    scores: list[ScoredToken] = field(default_factory=list)
    end: End | None = None

    def add(self, event: Event) -> None:
        match event:
            case Text(text):
                self.text += text
            case Reasoning(text):
                self.reasoning += text
            case ToolCall():
                self.tool_calls.append(event)
            case ScoredToken():
                self.scores.append(event)
            case End():
                self.end = event
