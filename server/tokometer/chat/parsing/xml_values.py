"""Gives the values of an XML call, which are all text, the types that the tool's schema declares."""

from typing import Any

from ..json_text import PYTHON_WORDS, read_json, unique_keys
from .parameters import Admitted, Parameters, type_of

NO_VALUE = ("", "null", "None")


def typed_arguments(texts: list[tuple[str, str]], parameters: Parameters) -> dict[str, Any]:
    """Raises a ValueError if a value cannot have its declared type, or a key has two values."""
    arguments = []
    for key, text in texts:
        admitted = parameters.admitted(key)
        if "string" in admitted.types:
            arguments.append((key, string_or_other(text, admitted)))
            continue
        try:
            arguments.append((key, non_string(text, admitted)))
        except ValueError:
            left_out = text.strip() in NO_VALUE and key not in parameters.required
            if not left_out:
                raise
    return unique_keys(arguments)


def non_string(text: str, admitted: Admitted) -> Any:
    value, _ = read_json(text)
    if isinstance(value, str):  # no string is admitted, so the quotes cannot be part of the value
        value, _ = read_json(value)
    if type_of(value) not in admitted.types:
        raise ValueError("the value is not of its declared type")
    return value


def string_or_other(text: str, admitted: Admitted) -> Any:
    """The text as it stands, unless it is the JSON of another admitted type.

    Strings are written without quotes, so quotes are part of the value: it may be a line of code, or a
    phrase to search for. They are dropped only where the schema lists its strings, and so shows otherwise.
    """
    listed = admitted.strings or frozenset()
    if text in listed:
        return text
    if text.strip() in listed:
        return text.strip()
    if admitted.types == {"string"} and not listed:
        return text
    try:
        value, repaired = read_json(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return value if value in listed else text
    is_json = not repaired or text.strip() in PYTHON_WORDS  # Jinja writes those into the history
    return value if is_json and type_of(value) in admitted.types else text
