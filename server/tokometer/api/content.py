"""Reads a message's content as text and images, whichever API's parts it comes in."""

import base64
import re
import string
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any
from urllib.parse import unquote_to_bytes

from pydantic import PlainValidator

from ..generation import ImageSource, Message, Part, Role
from .fields import SHOWN_TYPE_LENGTH
from .json_pieces import json_text

TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
IMAGE_PARTS = ("image", "image_url", "input_image", "image_file", "image_embeds", "computer_screenshot")
IMAGE_KEYS = ("image_url", "source", "image", "url", "data", "base64")  # the APIs' and clients' places for it
MEDIA = {
    "a sound": ("audio", "audio_url", "input_audio", "audio_embeds"),
    "a video": ("video", "video_url", "input_video"),
    "a file": ("container_upload", "document_url"),
}
PDF_START = b"%PDF-"  # a PDF may happen to be valid UTF-8, and is still no text
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP", re.DOTALL)
WHITE_SPACE = string.whitespace.encode()
URL_SLICE = re.compile(r".{1,65536}[^%]{0,2}", re.DOTALL)  # ends inside no escape
INNER_KEYS = ("content", "resource")
OPAQUE_KEYS = ("type", "id", "tool_use_id", "cache_control", "encrypted_content", "encrypted_index")


@dataclass(frozen=True, slots=True)
class Parts:
    """Content as one text, with a note in the place of each part that is no text."""

    text: str = ""
    left_out: str | None = None  # the first such part that is no image, such as "a sound"
    in_order: tuple[Part, ...] = ()  # its texts and images, if it has an image

    def message(self, role: Role, **fields: Any) -> Message:
        return Message(role, self.text, left_out=self.left_out, parts=self.in_order, **fields)


def note(what: str) -> str:
    return f"[{what[0].upper()}{what[1:]} was left out here, because you cannot read it.]"


def leave_out(what: str) -> Parts:
    return Parts(note(what), what)


def image(source: str) -> Parts:
    return Parts(note("an image"), in_order=(ImageSource(source),))


def join_parts(parts: list[Parts], separator: str = "\n") -> Parts:
    """The separator goes between texts. A model's template sets its images off."""
    left_out = next((part.left_out for part in parts if part.left_out), None)
    in_order: list[Part] = []
    if any(part.in_order for part in parts):
        pieces = [piece for part in parts for piece in part.in_order or (part.text,)]
        for are_texts, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            neighbours = list(run)
            in_order += [separator.join(map(str, neighbours))] if are_texts else neighbours
    return Parts(separator.join(part.text for part in parts), left_out, tuple(in_order))


def image_source(part: dict[str, Any]) -> str:
    """Empty for a part that only refers to a stored file."""
    for given in filter(None, map(part.get, IMAGE_KEYS)):
        if isinstance(given, str):
            return given
        if isinstance(given, dict):
            return image_source(given)
    return ""


def titled(body: Parts, *titles: Any) -> Parts:
    return join_parts([*(Parts(title) for title in titles if title and isinstance(title, str)), body])


def file_text(data: bytes) -> Parts:
    """Its declared type is no guide: browsers take TypeScript for video."""
    if data.startswith(PDF_START) or b"\0" in data:
        return leave_out("a file that is not text")
    try:
        return Parts(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return leave_out("a file that is not UTF-8 text")


def base64_text(data: str) -> Parts:
    try:
        file = base64.b64decode(data.encode("ascii").translate(None, WHITE_SPACE), validate=True)
    except ValueError:
        return leave_out("a file that is not valid base64")
    return image(data) if IMAGE_START.match(file) else file_text(file)


def url_text(data: str) -> Parts:
    """A slice at a time, since `unquote_to_bytes` makes several objects for each escape."""
    return file_text(b"".join(unquote_to_bytes(piece[0]) for piece in URL_SLICE.finditer(data)))


def read_file(file: dict[str, Any]) -> Parts:
    """OpenAI's: `file_data` is a data URL or bare base64. A URL is never fetched."""
    data = file.get("file_data")
    if not isinstance(data, str):
        body = leave_out("a link to a file")
    elif data.startswith("data:"):
        header, _, payload = data.partition(",")
        body = base64_text(payload) if header.endswith(";base64") else url_text(payload)
    else:
        body = base64_text(data)
    return titled(body, file.get("filename"))


def read_document(document: dict[str, Any]) -> Parts:
    """Anthropic's."""
    match document.get("source"):
        case {"type": "text", "data": str(text)}:
            body = Parts(text)
        case {"type": "content", "content": content}:
            body = read_parts(content)
        case {
            "type": "base64",
            "data": str(data),
        }:
            body = base64_text(data)
        case _:
            body = leave_out("a link to a file")
    return titled(body, document.get("title"), document.get("context"))


def read_other(kind: str, part: dict[str, Any]) -> Parts:
    """Providers keep adding kinds of part, such as the results of their own tools.

    One with a text is that text. Any other is shown as its fields, followed by the parts within it.
    """
    if isinstance(part.get("text"), str):
        return Parts(part["text"])
    if isinstance(data := part.get("blob", part.get("data")), str):  # base64
        if str(part.get("mimeType")).startswith("image/"):  # one of MCP's resources
            return image(data)
        return leave_out(f"a part of type {kind[:SHOWN_TYPE_LENGTH]!r}")
    fields = {key: value for key, value in part.items() if key not in (*OPAQUE_KEYS, *INNER_KEYS)}
    parts = [Parts(json_text(fields))] if fields else []
    for inner in filter(None, map(part.get, INNER_KEYS)):
        parts.append(read_part({"type": kind} | inner) if isinstance(inner, dict) else read_parts(inner))
    return join_parts(parts)


def read_part(part: Any) -> Parts:
    if isinstance(part, str):
        return Parts(part)
    if not isinstance(part, dict):
        raise ValueError("a part must be text or an object")
    kind = part.get("type") or "text"
    if not isinstance(kind, str):
        raise ValueError("a part's type must be a string")
    if kind in IMAGE_PARTS:
        return image(image_source(part))
    for what, kinds in MEDIA.items():
        if kind in kinds:
            return leave_out(what)
    if kind in TEXT_PARTS:
        text = part.get("text", part.get("refusal"))
        if not isinstance(text, str):
            raise ValueError("a text part needs a string as its text")
        return Parts(text)
    match part:
        case {"type": "file", "file": dict(file)}:
            return read_file(file)
        case {"type": "input_file" | "file"}:
            return read_file(part)
        case {"type": "document"}:
            return read_document(part)
        case {"type": "search_result", "content": content}:
            return titled(read_parts(content), part.get("title"), part.get("source"))
        case {"type": "tool_reference", "tool_name": str(name)}:
            return Parts(f"The tool {name} is available.")
    return read_other(kind, part)


def read_parts(content: Any) -> Parts:
    if isinstance(content, Parts):
        return content
    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of parts")
    return join_parts([read_part(part) for part in content]) if isinstance(content, list) else Parts(content)


Content = Annotated[Parts, PlainValidator(read_parts)]
