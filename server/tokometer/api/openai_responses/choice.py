"""`tool_choice`, in each of its forms."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ...errors import RequestError
from ..adapter import Json
from ..fields import MAX_TOOLS, Many, Schema, missing, unsupported
from ..tools import spelled_out
from .tools import TOOL_SEARCH, Address, NamespaceName, Toolset

MODES = ("auto", "none", "required")
NAMED_TYPES = ("function", "custom", "namespace")


class Selector(Schema):
    """Picks one tool, or all of a namespace's."""

    type: str = "function"
    name: str = ""
    namespace: NamespaceName = None

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.type in NAMED_TYPES and not self.name:
            raise missing("name")
        return self

    def flat_names(self, toolset: Toolset) -> list[str]:
        """Empty for a built-in tool, or for one that was not declared."""
        offers = toolset.by_flat_name.items()
        if self.type == "namespace":
            return [flat for flat, offer in offers if offer.address.namespace == self.name]
        if self.type not in NAMED_TYPES:
            return [flat for flat, offer in offers if offer.kind == self.type]
        address = Address(self.namespace, self.name)
        if toolset.declares(address):
            return [toolset.flat_name(address)]
        if self.namespace:
            return []
        # OpenAI's SDKs have no field for the namespace here.
        namesakes = [flat for flat, offer in offers if offer.address.name == self.name]
        if len(namesakes) > 1:
            message = "tool_choice: several namespaces have a tool of this name; add its namespace"
            raise RequestError(message, "tool_choice")
        return namesakes


class ToolChoiceFields(Selector):
    type: str = "auto"
    mode: Literal["auto", "none", "required"] = "auto"
    tools: Annotated[
        Many[Annotated[Selector, BeforeValidator(spelled_out)]], Field(max_length=MAX_TOOLS)
    ] = []

    @model_validator(mode="after")
    def _is_no_built_in_tool(self) -> Self:
        if self.type not in (*MODES, *NAMED_TYPES, "allowed_tools", TOOL_SEARCH):
            raise unsupported(
                "this server runs no built-in tools; use auto or required, or name a function or custom tool"
            )
        return self

    def options(self, toolset: Toolset) -> dict[str, Any]:
        """As fields of a Chat. Its tool policy refuses a required call if no tool is left to call."""
        if self.type in MODES:
            return {"tool_choice": self.type}
        names = self._chosen(toolset)
        if self.type == "allowed_tools":
            return {"tool_choice": self.mode, "allowed_tools": frozenset(names)}
        if len(names) == 1:
            return {"tool_choice": "required", "required_tool": names[0]}
        return {"tool_choice": "required", "allowed_tools": frozenset(names)}

    def check(self, toolset: Toolset) -> None:
        if self.type not in (*MODES, "allowed_tools") and not self._chosen(toolset):
            message = "tool_choice asks for a tool that is not in tools, or that is built in"
            raise RequestError(message, "tool_choice")

    def reported(self, toolset: Toolset) -> str | Json:
        """Open Responses can name only functions, so the choice of another tool is given by its mode."""
        if self.type in MODES:
            return self.type
        offers = [toolset.by_flat_name[name] for name in self._chosen(toolset)]
        functions = [
            {"type": "function", **each.address.fields()} for each in offers if each.kind == "function"
        ]
        if self.type == "allowed_tools":
            return {"type": self.type, "mode": self.mode, "tools": functions}
        return functions[0] if self.type == "function" and functions else "required"

    def _chosen(self, toolset: Toolset) -> list[str]:
        selectors = self.tools if self.type == "allowed_tools" else [self]
        return list(dict.fromkeys(name for each in selectors for name in each.flat_names(toolset)))


ToolChoice = Annotated[ToolChoiceFields, BeforeValidator(spelled_out)]
