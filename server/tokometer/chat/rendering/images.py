"""Takes a chat's images through its template, and finds them again in the prompt."""

import re
from dataclasses import replace

from ...generation import Image, ImageSource, Message, Part
from .control import new_mark
from .renderer import TemplateFailure


def has_images(message: Message) -> bool:
    """Whether its parts have been read, and so stand in for its content. One may have become a note."""
    return bool(message.parts) and not any(isinstance(part, ImageSource) for part in message.parts)


class ImageMarks:
    """The images of one chat. Each is a mark in its message's text while the messages are recast and joined.

    Call `marked` on each message, `placed` on the recast ones, and `expanded` on the template's text.
    `shown` then has the images in the prompt's order.
    """

    def __init__(self) -> None:
        self.shown: list[Image] = []
        self._images: list[Image] = []
        self._mark = new_mark()

    def marked(self, message: Message) -> Message:
        if not has_images(message):
            return message
        texts = []
        for part in message.parts:
            if isinstance(part, Image):
                texts.append(f"{self._mark}{len(self._images)};")
                self._images.append(part)
            else:
                texts.append(str(part))
        return replace(message, content="".join(texts), parts=())

    def placed(self, messages: list[Message], as_parts: bool) -> list[Message]:
        """A user's images become parts if the template takes those, and any others their placeholders."""
        self.shown = []
        if not self._images:
            return messages
        return [self._placed(message, as_parts and message.role == "user") for message in messages]

    def expanded(self, text: str) -> str:
        if not self.shown:
            return text
        first, *after = text.split(self.shown[0].layout.marker)
        if len(after) != len(self.shown):
            raise TemplateFailure(f"it shows {len(after)} images, and the chat has {len(self.shown)}")
        return first + "".join(
            image.layout.text + rest for image, rest in zip(self.shown, after, strict=True)
        )

    def _placed(self, message: Message, as_parts: bool) -> Message:
        first, *rest = re.split(rf"{self._mark}(\d+);", message.content)
        if not rest:
            return message
        parts: list[Part] = [first]
        content = first
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            image = self._images[int(number)]
            self.shown.append(image)
            parts += image, text
            content += image.layout.placeholder + text
        return replace(message, content=content, parts=tuple(filter(None, parts)) if as_parts else ())
