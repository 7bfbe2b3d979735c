"""Reads a request's JSON, whatever its content type says and however its file was saved.

No other thread runs during a call into C, so each such call here is given a bounded amount of work.
"""

import codecs
import json
import json.scanner
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import RequestError
from ..json_size import JsonCounter, JsonSize

MAX_DEPTH = 64
MAX_MEMBERS = 1 << 16  # of one object
MAX_DIGITS = sys.float_info.max_10_exp + 1  # reading and writing an integer take quadratic time
MANY_KEYS = 1 << 15
SLICE_LENGTH = 64 << 10
SURROGATE = re.compile("[\ud800-\udfff]")
# The first bytes of a pictograph, of a symbol or joiner, or of a variation selector.
CUT_EMOJI = re.compile(rb"(?:\xf0\x9f[\x80-\xbf]?|\xe2[\x80-\xbf]|\xef\xb8)(?![\x80-\xbf])")
REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{0,3}")
NOT_FINITE = "it holds NaN, Infinity or a number that is too large"


def invalid(reason: str) -> RequestError:
    return RequestError(f"The body is not valid JSON: {reason}", None, "invalid_json")


def too_deep() -> RequestError:
    return RequestError(f"The JSON is nested more than {MAX_DEPTH} levels deep", None, "limit_exceeded")


def text_slices(body: bytes) -> Iterator[str]:
    encoding = json.detect_encoding(body)
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    start = 0
    while start < len(body):
        rest = REST_OF_CHARACTER.match(body, start + SLICE_LENGTH)
        assert rest
        piece = body[start : rest.end()]
        if encoding.startswith("utf-8") and not piece.isascii():
            piece = CUT_EMOJI.sub("\ufffd".encode(), piece)
        try:
            yield decoder.decode(piece, final=rest.end() == len(body))
        except UnicodeDecodeError as error:
            raise invalid(
                f"byte {start + error.start} is not {encoding}; save the request as UTF-8"
            ) from None
        start = rest.end()


def measure_json(body: bytes) -> JsonSize:
    """Raises a RequestError if the body is no text, or holds too many values."""
    counter = JsonCounter()
    for text in text_slices(body):
        counter.feed(text)
    return counter.size


def read_integer(text: str) -> int:
    if len(text.removeprefix("-")) > MAX_DIGITS:
        raise invalid(NOT_FINITE)
    return int(text)


def read_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise invalid(NOT_FINITE)
    return number


def read_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members) > MAX_MEMBERS:
        raise RequestError(
            f"The JSON holds an object of more than {MAX_MEMBERS} keys", None, "limit_exceeded"
        )
    return dict(members)


def create_decoder(size: JsonSize) -> json.JSONDecoder:
    """Other threads can run at each hook. Keys have none, so a body with many gets the scanner in Python."""
    decoder = json.JSONDecoder(
        strict=False,
        parse_int=read_integer,
        parse_float=read_float,
        parse_constant=read_float,
        object_pairs_hook=read_object,
    )
    if size.keys > MANY_KEYS:
        decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder


def without_surrogates(text: str) -> str:
    if text.isascii():
        return text
    starts = range(0, len(text), SLICE_LENGTH)
    return "".join(SURROGATE.sub("\ufffd", text[start : start + SLICE_LENGTH]) for start in starts)


def check_and_replace_surrogates(value: Any, depth: int = 1) -> Any:
    """Replace halves of surrogate pairs, which a cut string leaves and no tokenizer takes.

    The same walk refuses nesting that is too deep.
    """
    if isinstance(value, str):
        return without_surrogates(value)
    if not isinstance(value, list | dict):
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, list):
        return [check_and_replace_surrogates(item, depth + 1) for item in value]
    return {
        without_surrogates(key): check_and_replace_surrogates(item, depth + 1) for key, item in value.items()
    }


def parse_json(body: bytes, size: JsonSize | None = None) -> dict[str, Any]:
    """Give `size` if the body has been measured already."""
    decoder = create_decoder(size or measure_json(body))
    try:
        value = decoder.decode("".join(text_slices(body)))
    except ValueError as error:
        raise invalid(str(error)) from None
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, dict):
        raise invalid("it must be an object")
    result: dict[str, Any] = check_and_replace_surrogates(value)
    return result
