"""Reads a request's JSON, whatever its content type says and however its file was saved."""

import asyncio
import json
import math
import re
from typing import Any

from starlette.requests import ClientDisconnect, Request

from ..errors import CLIENT_LEFT, RequestError
from ..settings import Settings

MAX_DEPTH = 64
MAX_VALUES = 1 << 19
SURROGATE = re.compile("[\ud800-\udfff]")
# The first bytes of a pictograph, of a symbol or joiner, or of a variation selector.
CUT_EMOJI = re.compile(rb"(?:\xf0\x9f[\x80-\xbf]?|\xe2[\x80-\xbf]|\xef\xb8)(?![\x80-\xbf])")
JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


class BodyError(RequestError):
    """The body was not read to its end: it is too large, it stopped arriving, or the client left."""


def invalid(reason: str) -> RequestError:
    return RequestError(f"The body is not valid JSON: {reason}", None, "invalid_json")


def too_deep() -> RequestError:
    return RequestError(f"The JSON is nested more than {MAX_DEPTH} levels deep", None, "limit_exceeded")


async def read_body(request: Request, settings: Settings) -> bytes:
    limit = settings.max_body_bytes
    too_large = BodyError(f"The body is over {limit} bytes (--max-body-bytes)", None, "body_too_large", 413)
    body = bytearray()
    chunks = request.stream()
    try:
        while (chunk := await asyncio.wait_for(anext(chunks, None), settings.client_timeout)) is not None:
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise BodyError("The client left while sending", None, "client_closed", CLIENT_LEFT) from None
    except TimeoutError:
        raise BodyError(
            "The body stopped arriving (--client-timeout)", None, "request_timeout", 408
        ) from None
    finally:
        await chunks.aclose()
    return bytes(body)


def check_and_replace_surrogates(value: Any, depth: int = 1) -> Any:
    """Replace halves of surrogate pairs, which a cut string leaves and no tokenizer takes.

    The same walk refuses numbers that are not finite, and nesting that is too deep.
    """
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        raise invalid("it holds NaN, Infinity or a number that is too large")
    if not isinstance(value, list | dict):
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, list):
        return [check_and_replace_surrogates(item, depth + 1) for item in value]
    return {
        check_and_replace_surrogates(key): check_and_replace_surrogates(item, depth + 1)
        for key, item in value.items()
    }


def has_too_many_values(text: str) -> bool:
    """Counts the commas outside strings. The first count is quick, and settles nearly every body."""
    return text.count(",") > MAX_VALUES and JSON_STRING.sub("", text).count(",") > MAX_VALUES


def parse_json(body: bytes) -> dict[str, Any]:
    encoding = json.detect_encoding(body)
    if encoding.startswith("utf-8"):
        body = CUT_EMOJI.sub("\ufffd".encode(), body)
    try:
        text = body.decode(encoding, "surrogatepass")
        # Python parses without letting other threads run, so the work is bounded first.
        if has_too_many_values(text):
            raise RequestError(f"The JSON holds more than {MAX_VALUES} values", None, "limit_exceeded")
        value = json.loads(text, strict=False)
    except UnicodeDecodeError as error:
        raise invalid(f"byte {error.start} is not {encoding}; save the request as UTF-8") from None
    except ValueError as error:
        raise invalid(str(error)) from None
    except RecursionError:
        raise too_deep() from None
    if not isinstance(value, dict):
        raise invalid("it must be an object")
    result: dict[str, Any] = check_and_replace_surrogates(value)
    return result
