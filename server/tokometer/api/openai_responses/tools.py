"""A request's tools, and the flat names by which the model knows them."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator

from ...errors import RequestError
from ...generation import Tool
from ..fields import MAX_TOOLS, Many, Schema
from ..tools import CustomTool, Function, ToolName

SEPARATOR = "__"  # models know it from the names of MCP tools
DEFAULT_NAMESPACE = "functions"  # OpenAI's, for tools that are in no other
TOOL_SEARCH = "tool_search"
DIGEST_BYTES = 4

Kind = Literal["function", "custom", "tool_search"]


class ToolSearch(Function):
    """A search for further tools that the client runs. To the model it is a function."""

    name: ToolName = TOOL_SEARCH


class BuiltIn(Schema):
    """A tool that the server would have to run, or that only OpenAI's models know."""

    type: str


def is_function(tool: dict[str, Any]) -> bool:
    """Whatever its type says. A search that the server would run has parameters too."""
    return "name" in tool and "parameters" in tool and tool["type"] != TOOL_SEARCH


def read_member(tool: Any) -> Function | CustomTool | BuiltIn:
    match tool:
        case {"type": "custom"}:
            return CustomTool.model_validate(tool)
        case {"type": "tool_search", "execution": "client"}:
            return ToolSearch.model_validate(tool)
        case {"type": kind} if kind not in ("function", None):
            built_in = BuiltIn.model_validate(tool)  # also refuses a type that is no string
            if not is_function(tool):
                return built_in
    return Function.model_validate(tool)


Member = Annotated[Function | CustomTool | BuiltIn, PlainValidator(read_member)]


class Namespace(Schema):
    name: ToolName
    description: str = ""
    tools: Annotated[Many[Member], Field(max_length=MAX_TOOLS)]


Declaration = Namespace | Function | CustomTool | BuiltIn


def read_declaration(tool: Any) -> Declaration:
    if isinstance(tool, dict) and tool.get("type") == "namespace":
        return Namespace.model_validate(tool)
    return read_member(tool)


Declarations = Annotated[
    Many[Annotated[Declaration, PlainValidator(read_declaration)]], Field(max_length=MAX_TOOLS)
]
# Some clients send an empty string for a tool that has none.
NamespaceName = Annotated[str | None, BeforeValidator(lambda name: None if name == "" else name)]


class Address(NamedTuple):
    """What the client calls a tool."""

    namespace: str | None
    name: str

    def fields(self) -> dict[str, str]:
        return {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})

    def joined(self) -> str:
        if self.namespace is None or self.namespace == DEFAULT_NAMESPACE:
            return self.name
        return self.namespace.removesuffix(SEPARATOR) + SEPARATOR + self.name

    def digest(self) -> str:
        return hashlib.blake2s(repr(tuple(self)).encode(), digest_size=DIGEST_BYTES).hexdigest()


@dataclass(frozen=True)
class Offer:
    """A tool that the model may be shown, as the client declared it."""

    address: Address
    kind: Kind
    tool: Tool


def offer_of(namespace: str | None, member: Function | CustomTool) -> Offer:
    address = Address(namespace, member.name)
    if isinstance(member, CustomTool):
        return Offer(address, "custom", member.tool())
    return Offer(address, "tool_search" if isinstance(member, ToolSearch) else "function", member.tool())


class Toolset:
    """The tools of one request. Open models know no namespaces, so each tool gets a unique flat name.

    A tool outside a namespace keeps its name. One inside is `namespace__name`, and gains a digest of the two
    if another tool has that name too. So a name does not depend on the order of the tools, or on the turn.
    A tool that is declared again keeps its place, and takes the later definition.
    """

    def __init__(self, declarations: list[Declaration]) -> None:
        self.has_built_in_tools = False
        self._offers: dict[Address, Offer] = {}
        self._descriptions: dict[str | None, str] = {}  # of namespaces
        for declaration in declarations:
            if isinstance(declaration, Namespace):
                self._descriptions[declaration.name] = declaration.description
                for member in declaration.tools:
                    self._add(declaration.name, member)
            else:
                self._add(None, declaration)
        self._claims = Counter(address.joined() for address in self._offers)
        self.by_flat_name = {self.flat_name(address): offer for address, offer in self._offers.items()}
        if len(self.by_flat_name) < len(self._offers):
            raise RequestError("tools: a tool has the name that one in a namespace needs; rename it", "tools")

    def declares(self, address: Address) -> bool:
        return address in self._offers

    def flat_name(self, address: Address) -> str:
        """Also for a tool that an earlier turn called, and that is no longer declared."""
        joined = address.joined()
        own_claim = 1 if address in self._offers else 0
        if address.namespace and self._claims[joined] > own_claim:
            return f"{joined}_{address.digest()}"
        return joined

    def called(self, flat_name: str) -> Offer:
        """A name that the model made up is handed to the client as a function's."""
        made_up = Offer(Address(None, flat_name), "function", Tool(flat_name))
        return self.by_flat_name.get(flat_name, made_up)

    def tools(self) -> list[Tool]:
        """As the model sees them. The first tool of a namespace also carries the namespace's description."""
        unsaid = dict(self._descriptions)
        tools = []
        for flat_name, offer in self.by_flat_name.items():
            description = offer.tool.description
            if about := unsaid.pop(offer.address.namespace, ""):
                description = (
                    f"{description or ''}\n\nAbout all {offer.address.namespace} tools: {about}".strip()
                )
            tools.append(replace(offer.tool, name=flat_name, description=description))
        return tools

    def _add(self, namespace: str | None, member: Function | CustomTool | BuiltIn) -> None:
        if isinstance(member, BuiltIn):
            self.has_built_in_tools = True
            return
        offer = offer_of(namespace, member)
        self._offers[offer.address] = offer
        if len(self._offers) > MAX_TOOLS:
            message = f"tools: there are more than {MAX_TOOLS}, with those in namespaces and in the input"
            raise RequestError(message, "tools", "limit_exceeded")
