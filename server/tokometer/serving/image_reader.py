"""Checks a chat's images, and finds what each becomes in one model's prompt."""

import base64
import hashlib
import re
import string
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..chat.length import too_long
from ..errors import RequestError
from ..generation import Chat, Image, ImageLayout, ImageSource
from ..heap import trim_heap
from ..images import MAX_PIXELS, BadImage, TooManyPixels, decode_image, open_image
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


@contextmanager
def naming(number: int, field: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        code = "limit_exceeded" if isinstance(error, TooManyBytes | TooManyPixels) else "invalid_value"
        raise RequestError(f"{field}: image {number} {error}", field, code) from None


class ImageReader:
    """Reads the images of one model's requests, on threads of its own.

    It holds them to every limit from their headers, before it decodes any. Then it decodes each once, so
    that a damaged file is refused and never reaches the engine. A later turn finds the image remembered.
    """

    def __init__(self, vision: Vision) -> None:
        self._vision = vision
        self._workers = Workers("images")
        # By cache scope and digest, oldest first. Only the event loop uses it.
        self._layouts: OrderedDict[tuple[str, bytes], ImageLayout] = OrderedDict()

    async def read(self, chat: Chat, field: str, ctx: int, scope: str) -> Chat:
        """The chat with an Image in the place of each ImageSource. Raises a RequestError."""
        sources = [part for each in chat.messages for part in each.parts if isinstance(part, ImageSource)]
        if not sources:
            return chat
        if len(sources) > MAX_IMAGES:
            message = f"{field}: there are {len(sources)} images, and the limit is {MAX_IMAGES}"
            raise RequestError(message, field, "limit_exceeded")
        cost = sum(len(source.text) for source in sources) // PIXELS_PER_COST
        opened = await self._workers.run(cost, lambda: self._open_all(sources, field, ctx))
        images = []
        for number, (file, digest, pixels) in enumerate(opened, start=1):
            with naming(number, field):
                images.append(Image(file, digest, await self._checked_layout(file, (scope, digest), pixels)))
        in_order = iter(images)
        messages = [
            replace(
                each, parts=tuple(next(in_order) if isinstance(p, ImageSource) else p for p in each.parts)
            )
            for each in chat.messages
        ]
        return replace(chat, messages=messages)

    def _open_all(self, sources: list[ImageSource], field: str, ctx: int) -> list[tuple[bytes, bytes, int]]:
        """Each one's file, digest and pixels."""
        opened = []
        tokens = 0
        for number, source in enumerate(sources, start=1):
            stop_if_abandoned()
            with naming(number, field):
                file = file_of(source)
                width, height = open_image(file).size
                tokens += self._layout(width, height).tokens
            opened.append((file, hashlib.sha256(file).digest(), width * height))
        if sum(pixels for _, _, pixels in opened) > MAX_REQUEST_PIXELS:
            message = f"{field}: together the images have more than {MAX_REQUEST_PIXELS // 10**6} megapixels"
            raise RequestError(f"{message}; scale them down", field, "limit_exceeded")
        if tokens >= ctx:
            raise too_long(ctx, f"over {tokens}", field, f" Its {len(sources)} images alone take that many.")
        return opened

    async def _checked_layout(self, file: bytes, key: tuple[str, bytes], pixels: int) -> ImageLayout:
        layout = self._layouts.pop(key, None)
        if not layout:
            layout = await self._workers.run(pixels // PIXELS_PER_COST, lambda: self._decoded_layout(file))
        self._layouts[key] = layout
        if len(self._layouts) > REMEMBERED_IMAGES:
            self._layouts.popitem(last=False)
        return layout

    def _decoded_layout(self, file: bytes) -> ImageLayout:
        try:
            return self._layout(*decode_image(file).size)  # which a rotation may have changed
        finally:
            trim_heap()

    def _layout(self, width: int, height: int) -> ImageLayout:
        try:
            return self._vision.layout(width, height)
        except ValueError as error:
            raise BadImage(f"is {width} by {height} pixels, which the model cannot read: {error}") from None
