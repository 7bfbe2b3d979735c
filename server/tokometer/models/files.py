"""Reads a checkpoint's JSON files, and checks their values against rules."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from ..errors import BadValue, StartupError

Values = dict[str, Any]
Rules = Mapping[str, Any]  # for each key a type that pydantic knows, or the Rules of the object under it


def whole_as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, Field(strict=True), BeforeValidator(whole_as_int)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
TokenIds = list[Integer] | Integer | None


def unusable(path: Path, cause: object) -> StartupError:
    return StartupError(f"{path}: {str(cause).rstrip('.')}. Correct the file, or download it again")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise unusable(path, f"it is not UTF-8 text, from byte {error.start} on") from error


def checked(values: Values, rules: Rules, prefix: str = "") -> Values:
    """The values, with each that has a rule in its plain spelling. Raises BadValue."""
    plain = dict(values)
    for key, value in values.items():
        rule = rules.get(key)
        if isinstance(rule, Mapping):
            if isinstance(value, dict):
                plain[key] = checked(value, rule, f"{prefix}{key}.")
            elif value:
                raise BadValue(prefix + key, value, "should be an object")
        elif rule:
            try:
                plain[key] = TypeAdapter(rule).validate_python(value)
            except ValidationError as error:
                complaint = error.errors()[-1]["msg"]  # of a union, that of its last member
                raise BadValue(prefix + key, value, complaint.removeprefix("Input ")) from error
    return plain


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise unusable(path, f"it is not valid JSON: {error}") from error


def read_values(path: Path, rules: Rules) -> Values:
    """The checked values of a JSON file, or none if there is no such file. Raises StartupError."""
    if not path.exists():
        return {}
    values = read_json(path)
    if not isinstance(values, dict):
        raise unusable(path, "it holds no JSON object")
    try:
        return checked(values, rules)
    except BadValue as error:
        raise unusable(path, error) from error
