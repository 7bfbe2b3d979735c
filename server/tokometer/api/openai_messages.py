"""Messages, tools and the choice of a tool, as chat completions send them. Other APIs borrow these."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..generation import Message, Role, ToolCall
from .content import Content, Parts, join_parts, read_parts
from .fields import MAX_TOOLS, Many, Schema, missing, unsupported
from .tools import Arguments, CustomTool, Function, custom_arguments, spelled_out


def as_role(role: Any) -> Any:
    if role == "function":
        raise unsupported("the role function is not supported; use tools, and the role tool for a result")
    return "system" if role == "developer" else role


ChatRole = Annotated[Role, BeforeValidator(as_role)]


class CalledFunction(Schema):
    name: str
    arguments: Arguments = "{}"


class CustomCall(Schema):
    name: str
    input: str = ""


class ChatToolCall(Schema):
    id: str = ""
    function: CalledFunction | None = None
    custom: CustomCall | None = None

    @model_validator(mode="after")
    def _calls_something(self) -> Self:
        if not (self.function or self.custom):
            raise missing("function")
        return self

    def call(self) -> ToolCall:
        if self.function:
            return ToolCall(self.id, self.function.name, self.function.arguments)
        assert self.custom
        return ToolCall(self.id, self.custom.name, custom_arguments(self.custom.input))


def is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


class ChatMessage(Schema):
    refused: ClassVar = {"function_call": (), "audio": ()}
    instead: ClassVar = {"function_call": "tool_calls"}

    role: ChatRole
    content: Content = Parts()
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[ChatToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_thinking(cls, data: Any) -> Any:
        """Mistral's clients, and gateways from Anthropic's API, send reasoning as a part of the content."""
        parts = data.get("content") if isinstance(data, dict) else None
        if not isinstance(parts, list) or not any(map(is_thinking, parts)):
            return data
        thoughts = [
            read_parts(part.get("thinking") or part.get("text") or "") for part in parts if is_thinking(part)
        ]
        return data | {
            "content": [part for part in parts if not is_thinking(part)],
            "reasoning": join_parts(thoughts).text,
        }

    def whole_content(self) -> Parts:
        return self.content if self.content.text else Parts(self.refusal)

    def message(self) -> Message:
        return self.whole_content().message(
            self.role,
            reasoning=self.reasoning_content or self.reasoning,
            tool_calls=[call.call() for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class ChatTool(Schema):
    """One that declares neither is built in, such as web search. Ollama's clients may send any type."""

    type: str = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _is_declared(self) -> Self:
        if self.type in ("function", "custom") and not self.declared:
            raise missing(self.type)
        return self

    @property
    def declared(self) -> Function | CustomTool | None:
        return self.custom if self.type == "custom" else self.function


ChatTools = Annotated[Many[ChatTool], Field(max_length=MAX_TOOLS)]


def tool_options(tools: list[ChatTool]) -> dict[str, Any]:
    """As fields of a Chat."""
    return {
        "tools": [tool.declared.tool() for tool in tools if tool.declared],
        "has_built_in_tools": not all(tool.declared for tool in tools),
    }


class AllowedTool(Schema):
    name: str = ""


class ToolChoiceFields(Schema):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"] = "auto"
    name: str = ""
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Many[Annotated[AllowedTool, BeforeValidator(spelled_out)]] = Field(default_factory=list)

    def options(self) -> dict[str, Any]:
        """As fields of a Chat."""
        if self.type in ("function", "custom"):
            return {"tool_choice": "required", "required_tool": self.name}
        if self.type == "allowed_tools":
            return {"tool_choice": self.mode, "allowed_tools": frozenset(tool.name for tool in self.tools)}
        return {"tool_choice": self.type}


ToolChoice = Annotated[ToolChoiceFields, BeforeValidator(spelled_out)]
