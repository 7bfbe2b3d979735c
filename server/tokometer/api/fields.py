"""The parts that every API's request schema is built from."""

import json
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, PydanticKnownError

from ..errors import RequestError
from ..sampling import WHOLE_CONTEXT

T = TypeVar("T")
MAX_MESSAGES = 10_000
MAX_CHOICES = 128  # n times the number of prompts
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOOLS = 512
MAX_ALTERNATIVES = 20
# The most characters of a client's own text that an error repeats.
SHOWN_TYPE_LENGTH = 40
SHOWN_KEY_LENGTH = 80


def unsupported(reason: str, field: str = "") -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{reason}", {"reason": reason, "field": field})


def missing(field: str) -> PydanticCustomError:
    return PydanticCustomError("missing", "Field required", {"field": field})


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def is_token_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def too_long(kind: str, most: int, length: int) -> PydanticKnownError:
    return PydanticKnownError("too_long", {"field_type": kind, "max_length": most, "actual_length": length})


def at_most(entries: int) -> BeforeValidator:
    """For a mapping. pydantic's own `max_length` first makes an error of each wrong entry."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and len(value) > entries:
            raise too_long("Dictionary", entries, len(value))
        return value

    return BeforeValidator(check)


# A plain list makes an error of each wrong item, though only the first is shown.
Many = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
# -1 is llama.cpp's "no limit".
Limit = Annotated[
    Annotated[int, Field(ge=1)] | None, BeforeValidator(lambda value: None if value == -1 else value)
]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    Many[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(as_list),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]


def field_path(steps: list[str | int]) -> str:
    """Such as messages[0].content."""
    path = ""
    for step in steps:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step:
            path += f".{step[:SHOWN_KEY_LENGTH]}"
    return path.removeprefix(".")


def mapping_fields(schema: type["Schema"]) -> set[str]:
    """The fields of a schema, and of its subclasses, whose keys are the client's own words."""
    fields = schema.model_fields.items()
    own = {field.alias or name for name, field in fields if get_origin(field.annotation) is dict}
    return own.union(*map(mapping_fields, schema.__subclasses__()))


def known_path(steps: list[str | int]) -> str:
    """The path up to the first key that the client chose, such as one of logit_bias."""
    mappings = mapping_fields(Schema)
    length = next((at + 1 for at, step in enumerate(steps) if step in mappings), len(steps))
    return field_path(steps[:length])


class Schema(BaseModel):
    """The base of every request's fields. A null, like an unknown field, counts as absent.

    A client that sends something else in place of an object sees the subclass's name in the error.
    """

    model_config = ConfigDict(allow_inf_nan=False)
    # Options that would change the output and that we lack, each with the values that change nothing.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # For some of those, what does their job here.
    instead: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, harmless in cls.refused.items():
            if name in given and given[name] not in harmless:
                raise unsupported(f"this option is not supported; {cls._advice(name)}", name)
        return given

    @classmethod
    def _advice(cls, option: str) -> str:
        if option in cls.instead:
            return f"leave it out, and use {cls.instead[option]}"
        if harmless := cls.refused[option]:
            return f"leave it out, or send {json.dumps(harmless[0])}"
        return "leave it out"

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        """Validate a body, or raise a RequestError that names its first wrong field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        inner_field = first.get("ctx", {}).get("field", "")  # set by `unsupported` and `missing`
        steps = [*first["loc"], inner_field]
        path = field_path(steps)
        codes = {
            "missing": "missing_required_parameter",
            "unsupported": "unsupported_value",
            "too_long": "limit_exceeded",
        }
        message = first["msg"].removeprefix("Value error, ")
        code = codes.get(first["type"], "invalid_value")
        raise RequestError(f"{path}: {message}", path, code, known_path=known_path(steps))


class SamplingFields(Schema):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), AfterValidator(lambda k: max(k, 0))] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # llama.cpp's and Ollama's name
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_last_n: Annotated[int, Field(ge=WHOLE_CONTEXT)] | None = None
    # llama.cpp's and Ollama's clients send -1 to ask for a random one.
    seed: Annotated[int, AfterValidator(lambda seed: None if seed == -1 else seed)] | None = None

    def sampling(self, **more: Any) -> dict[str, Any]:
        """Those fields of SamplingParams that the client set, here or in `more`."""
        given = {name: getattr(self, name) for name in SamplingFields.model_fields} | more
        alias = given.pop("repeat_penalty")
        given["repetition_penalty"] = self.repetition_penalty or alias
        given["penalty_window"] = given.pop("repeat_last_n")
        return {name: value for name, value in given.items() if value is not None}
