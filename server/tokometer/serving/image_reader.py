"""Checks a chat's images, and finds what each becomes in one model's prompt."""

import base64
import hashlib
import re
import string
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..chat.length import too_long
from ..errors import RequestError, drop_traceback
from ..generation import Chat, Image, ImageLayout, ImageSource, Message, Part
from ..heap import trim_heap
from ..images import MAX_PIXELS, BadImage, TooManyPixels, open_image, upright_size
from ..models.vision.family import Vision
from ..workers import Workers, stop_if_abandoned

MAX_IMAGES = 100  # in one request, over all its turns
MAX_IMAGE_BYTES = 32 << 20
MAX_REQUEST_PIXELS = 8 * MAX_PIXELS
PIXELS_PER_COST = 32  # decoding so many takes about as long as tokenising a byte
REMEMBERED_IMAGES = 4096
BASE64_RATIO = 4 / 3
WHITE_SPACE = string.whitespace.encode()
DATA_URL_HEADER = re.compile(r"\s*data:[^,]{0,256},", re.IGNORECASE)
URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,32}:", re.IGNORECASE)
HOW_TO_SEND = "send the file itself, in base64 or as a data URL"


class TooManyBytes(BadImage):
    def __init__(self) -> None:
        super().__init__(f"is over {MAX_IMAGE_BYTES >> 20} MiB; scale it down")


class NotSent(BadImage):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}; {HOW_TO_SEND}")


def file_of(source: ImageSource) -> bytes:
    """The declared type is no guide, and is ignored. Raises BadImage."""
    text = source.text
    if header := DATA_URL_HEADER.match(text):
        text = text[header.end() :]
    elif URL.match(text):
        raise NotSent("is a URL, and this server fetches no URL")
    if not text:
        raise NotSent("holds no data, and this server keeps no files")
    if len(text) > MAX_IMAGE_BYTES * BASE64_RATIO:
        raise TooManyBytes
    try:
        digits = text.encode("ascii").translate(None, WHITE_SPACE).rstrip(b"=")
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise NotSent("is not valid base64") from None


class Opened(NamedTuple):
    """A file whose header is in order."""

    file: bytes
    digest: bytes
    pixels: int
    tokens: int


def new_turn_start(messages: list[Message]) -> int:
    """The index after the assistant's last message, leaving aside one that is to be continued."""
    replies = (index for index, message in enumerate(messages[:-1]) if message.role == "assistant")
    return max(replies, default=-1) + 1


def sources_in(message: Message) -> list[ImageSource]:
    """No model was trained on images in its own replies, so those keep their notes."""
    parts = () if message.role == "assistant" else message.parts
    return [part for part in parts if isinstance(part, ImageSource)]


def with_images(message: Message, read: Iterator[Image | BadImage]) -> Message:
    if not sources_in(message):
        return message
    parts: list[Part] = []
    for part in message.parts:
        given = next(read) if isinstance(part, ImageSource) else part
        parts.append(
            f"[An image was left out here, because it {given}.]" if isinstance(given, BadImage) else given
        )
    return replace(message, parts=tuple(parts))


class ImageReader:
    """Reads the images of one model's requests, on threads of its own.

    It holds them to every limit from their headers, before it decodes any. Then it decodes each once, so
    that a damaged file never reaches the engine. A later turn finds the image remembered.

    An image that cannot be read is refused if the user has just sent it. In an earlier turn or a tool's
    result it becomes a note, since an agent cannot change those and would be stuck for good.
    """

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._workers = Workers("images")
        # By cache scope and digest, oldest first. Only the event loop uses it.
        self._layouts: OrderedDict[tuple[str, bytes], ImageLayout] = OrderedDict()

    async def read(self, chat: Chat, field: str, ctx: int, scope: str) -> Chat:
        """The chat with an Image or a note in the place of each ImageSource. Raises a RequestError."""
        new_turn = new_turn_start(chat.messages)
        sources = []
        are_needed = []
        for index, message in enumerate(chat.messages):
            for source in sources_in(message):
                sources.append(source)
                are_needed.append(index >= new_turn and message.role == "user")
        if not sources:
            return chat
        if len(sources) > MAX_IMAGES:
            said = f"{field}: there are {len(sources)} images, and the limit is {MAX_IMAGES}"
            raise RequestError(said, field, "limit_exceeded")

        cost = sum(len(source.text) for source in sources) // PIXELS_PER_COST
        opened = await self._workers.run(cost, lambda: [*map(self._open, sources)])
        refuse_if_needed(opened, are_needed, field)
        check_totals([each for each in opened if isinstance(each, Opened)], field, ctx)
        images = [await self._decode(each, scope) if isinstance(each, Opened) else each for each in opened]
        refuse_if_needed(images, are_needed, field)
        in_order = iter(images)
        return replace(chat, messages=[with_images(message, in_order) for message in chat.messages])

    def _open(self, source: ImageSource) -> Opened | BadImage:
        stop_if_abandoned()
        try:
            file = file_of(source)
            width, height = open_image(file).size
            return Opened(
                file, hashlib.sha256(file).digest(), width * height, self._layout(width, height).tokens
            )
        except BadImage as error:
            drop_traceback(error)
            return error

    async def _decode(self, opened: Opened, scope: str) -> Image | BadImage:
        key = scope, opened.digest
        try:
            layout = self._layouts.pop(key, None) or await self._workers.run(
                opened.pixels // PIXELS_PER_COST, lambda: self._decoded_layout(opened.file)
            )
        except BadImage as error:
            drop_traceback(error)
            return error
        self._layouts[key] = layout
        if len(self._layouts) > REMEMBERED_IMAGES:
            self._layouts.popitem(last=False)
        return Image(opened.file, opened.digest, layout)

    def _decoded_layout(self, file: bytes) -> ImageLayout:
        try:
            return self._layout(*upright_size(file))
        finally:
            trim_heap()

    def _layout(self, width: int, height: int) -> ImageLayout:
        try:
            return self._vision.layout(width, height)
        except ValueError as error:
            raise BadImage(f"is {width} by {height} pixels, which the model cannot read: {error}") from None


def refuse_if_needed(results: Sequence[object], are_needed: list[bool], field: str) -> None:
    for number, (result, is_needed) in enumerate(zip(results, are_needed, strict=True), start=1):
        if is_needed and isinstance(result, BadImage):
            code = "limit_exceeded" if isinstance(result, TooManyBytes | TooManyPixels) else "invalid_value"
            raise RequestError(f"{field}: image {number} {result}", field, code)


def check_totals(opened: list[Opened], field: str, ctx: int) -> None:
    if sum(each.pixels for each in opened) > MAX_REQUEST_PIXELS:
        message = f"{field}: together the images have more than {MAX_REQUEST_PIXELS // 10**6} megapixels"
        raise RequestError(f"{message}; scale them down", field, "limit_exceeded")
    if (tokens := sum(each.tokens for each in opened)) >= ctx:
        advice = " Images alone take that many; send fewer, or serve with a lower --max-image-tokens."
        raise too_long(ctx, f"over {tokens}", field, advice)
