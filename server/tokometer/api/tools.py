"""Tools as requests declare them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..generation import CUSTOM_INPUT, InputGrammar, Tool
from .fields import Schema
from .json_pieces import json_text

ToolName = Annotated[str, Field(pattern=r"^[\w.:/ -]+$", max_length=256)]
Arguments = Annotated[
    str, BeforeValidator(lambda value: json_text(value) if isinstance(value, dict) else value)
]


class Function(Schema):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def flatten_grammar(format: Any) -> Any:
    """Chat completions nest the grammar's fields, and Responses do not."""
    if isinstance(format, dict) and isinstance(format.get("grammar"), dict):
        return format | format["grammar"]
    return format


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(Schema):
    """A tool that takes free text. Open models know only functions, so it is one with a single string."""

    name: ToolName
    description: str | None = None
    format: Annotated[InputFormat, BeforeValidator(flatten_grammar)] = Field(default_factory=InputFormat)

    def tool(self) -> Tool:
        format = self.format
        grammar = InputGrammar(format.syntax, format.definition) if format.type == "grammar" else None
        about = "The tool's whole input, as text."
        if grammar:
            about += f" It must match this {grammar.syntax} grammar:\n{grammar.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
            "required": [CUSTOM_INPUT],
        }
        # Strict, because a call with other arguments could not be handed over as one text.
        return Tool(self.name, self.description, parameters, strict=True, input_grammar=grammar)


def custom_arguments(text: str) -> str:
    return json_text({CUSTOM_INPUT: text})


def custom_input(arguments: str) -> str:
    """The text in a call of a custom tool. Arguments of any other form are handed over whole."""
    match json.loads(arguments):
        case {"input": str(text), **others} if not others:
            return text
    return arguments


def spelled_out(choice: Any) -> Any:
    """A tool_choice that is a bare mode, or that nests its details, as one flat object."""
    if isinstance(choice, str):
        return {"type": "required" if choice == "any" else choice}  # Mistral's word
    for key in ("function", "custom", "allowed_tools"):
        if isinstance(choice, dict) and isinstance(choice.get(key), dict):
            return {"type": key} | choice | choice[key]
    return choice
