"""Gives the values of an XML call, which are all text, the types that the tool's schema declares."""

from typing import Any

from ..json_text import PYTHON_WORDS, read_json, type_of, unique_keys
from .parameters import Admitted, Parameters

NO_VALUE = ("", "null", "None")


def typed_arguments(texts: list[tuple[str, str]], parameters: Parameters, exact: bool) -> dict[str, Any]:
    """Raises a ValueError if a value cannot have its declared type, or a key has two values.

    `exact` says that a grammar has held each text to its schema as it stands, quotes included.
    """
    arguments = []
    for key, text in texts:
        admitted = parameters.admitted(key)
        if "string" in admitted.types:
            arguments.append((key, string_or_other(text, admitted, exact)))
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


def string_or_other(text: str, admitted: Admitted, exact: bool) -> Any:
    """The text as it stands, unless it is the JSON of another admitted type.

    Strings are written without quotes, so quotes are part of the value: it may be a line of code, or a
    phrase to search for. They are dropped where the schema lists its strings and so shows otherwise, and
    from a string that may be null, which models write as JSON.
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
        is_optional = admitted.types == {"string", "null"}
        return value if value in listed or (is_optional and not (repaired or exact)) else text
    is_json = not repaired or text.strip() in PYTHON_WORDS  # Jinja writes those into the history
    kind = "number" if isinstance(value, float) else type_of(value)  # 1.0 may be a version, and 1 is not
    return value if is_json and kind in admitted.types else text
