"""Reads input items as a conversation."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ...generation import Message, ToolCall
from ..content import Content, Parts
from ..effort import Effort
from ..fields import MAX_MESSAGES, Many, Schema, missing, unsupported
from ..openai_messages import ChatRole
from ..tools import Arguments, custom_arguments
from .foreign import recast
from .tools import Address, Declaration, Declarations, NamespaceName, Toolset

CALLS = ("function_call", "custom_tool_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")
# Items that are no part of the conversation's text.
SILENT = ("item_reference", "additional_tools", "configuration_update", "compaction_trigger", "empty")
NATIVE = ("message", "reasoning", *CALLS, *OUTPUTS, *SILENT)
CODEX_EFFORTS = ("ultra", "persistent")  # both above OpenAI's highest


class ReasoningOptions(Schema):
    effort: (
        Annotated[Effort, BeforeValidator(lambda given: "max" if given in CODEX_EFFORTS else given)] | None
    ) = None
    summary: Any = None  # only repeated in the response, which has the whole reasoning


def with_known_type(item: Any) -> Any:
    match item:
        case {"type": str(kind)}:
            return item if kind in NATIVE else recast(item)
        case {"id": str(), **others} if all(others.get(key) is None for key in ("type", "role", "content")):
            return item | {"type": "item_reference"}
    return item


class Item(Schema):
    """An input item of any type. Those that only other servers write have been recast as these."""

    type: str = "message"
    id: Annotated[str, BeforeValidator(lambda id: str(id) if isinstance(id, int) else id)] = ""
    role: ChatRole = "user"
    content: Content = Parts()
    summary: Content = Parts()
    call_id: str = ""
    name: str = ""
    namespace: NamespaceName = None
    arguments: Arguments = "{}"
    input: str = ""
    output: Content | None = None  # a call has one if a server ran it
    tools: Declarations = Field(default_factory=list)
    reasoning: ReasoningOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _updates_only_the_effort(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") == "configuration_update":
            for name in ("text", "tools"):
                if data.get(name):
                    raise unsupported(f"an item cannot change this; set the request's own {name}", name)
        return data

    @model_validator(mode="after")
    def _refers_to_something(self) -> Self:
        if self.type == "item_reference" and not self.id:
            raise missing("id")
        return self

    @property
    def thought(self) -> str:
        return (self.content.text or self.summary.text) if self.type == "reasoning" else ""

    @property
    def is_silent(self) -> bool:
        """Reasoning that is only encrypted is silent too."""
        return self.type in SILENT or (self.type == "reasoning" and not self.thought)

    @property
    def is_from_assistant(self) -> bool:
        return self.type in ("reasoning", *CALLS) or (self.type == "message" and self.role == "assistant")


Items = Annotated[Many[Annotated[Item, BeforeValidator(with_known_type)]], Field(max_length=MAX_MESSAGES)]


def declared_in(items: list[Item]) -> list[Declaration]:
    """The tools that the conversation has added to the request's."""
    return [tool for item in items for tool in item.tools]


def updated_effort(items: list[Item]) -> Effort | None:
    efforts = [item.reasoning.effort for item in items if item.reasoning and item.reasoning.effort]
    return efforts[-1] if efforts else None


def tool_call(item: Item, toolset: Toolset) -> ToolCall:
    arguments = custom_arguments(item.input) if item.type == "custom_tool_call" else item.arguments
    return ToolCall(item.call_id, toolset.flat_name(Address(item.namespace, item.name)), arguments)


def reply(items: list[Item], toolset: Toolset) -> Message:
    """The items of one reply become one message again."""
    return Message(
        "assistant",
        content="\n".join(
            item.content.text for item in items if item.type == "message" and item.content.text
        ),
        reasoning="".join(item.thought for item in items),
        tool_calls=[tool_call(item, toolset) for item in items if item.type in CALLS],
    )


def found_tools(item: Item) -> Parts:
    names = ", ".join(Toolset(item.tools).by_flat_name)
    return Parts(f"These tools are now available: {names}" if names else "No tools were found.")


def message(item: Item) -> Message:
    if item.type == "message":
        return item.content.message(item.role)
    output = found_tools(item) if item.type == "tool_search_output" else item.output or Parts()
    return output.message("tool", tool_call_id=item.call_id)


def turns(items: list[Item]) -> Iterator[Item]:
    """The items that say something. The result inside a call follows it as an item of its own."""
    for item in items:
        if not item.is_silent:
            yield item
        if item.type in CALLS and item.output:
            yield item.model_copy(update={"type": "function_call_output"})


def conversation(items: list[Item], toolset: Toolset) -> list[Message]:
    messages = []
    for from_assistant, run in groupby(turns(items), lambda item: item.is_from_assistant):
        if from_assistant:
            messages.append(reply(list(run), toolset))
        else:
            messages += map(message, run)
    return messages
