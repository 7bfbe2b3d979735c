"""Reads the header of a Harmony message. Models garble some, so it is searched and not parsed."""

import re
from dataclasses import dataclass

from ..harmony import (
    CHANNEL,
    CHANNELS,
    CONSTRAIN,
    END,
    JSON,
    MESSAGE,
    NAMESPACE,
    OTHER_ROLES,
    RECIPIENT,
    ROLE,
    START,
)
from ..shape import ReplyShape
from .stream import SPACE, Reading, TextStream

MAX_HEADER_CHARACTERS = 256  # beside the name of a tool
SURE_STARTS = (START, CHANNEL, MESSAGE, RECIPIENT + NAMESPACE)
LIKELY_STARTS = (ROLE, *OTHER_ROLES, *CHANNELS, RECIPIENT, NAMESPACE, CONSTRAIN)  # if MESSAGE follows
HEADER_WORDS = (ROLE, *CHANNELS, RECIPIENT, JSON, START, CHANNEL, CONSTRAIN, MESSAGE)
NAME = r"[^\s<{]*"
ANY_CHANNEL = "|".join(CHANNELS)
AUTHOR = re.compile(r"\s*([\w.-]+)(?![\w.=-])")
RECIPIENTS = re.compile(rf"(?:{RECIPIENT}|(?={re.escape(NAMESPACE)}))({NAME})")
TAGGED_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*({ANY_CHANNEL})")
BARE_CHANNEL = re.compile(ANY_CHANNEL)
# Of a header that lacks its last tag, as much as cannot be the message's text.
FIELDS = re.compile(
    rf"""(?:\s*(?:{ROLE}|{ANY_CHANNEL})\b)?
    (?:\s*(?:
        {re.escape(CHANNEL)}\s*(?:(?:{ANY_CHANNEL})\??)?
        | {re.escape(CONSTRAIN)}\s*(?i:{JSON})?
        | {RECIPIENT}{NAME}(?:[\w ]*\Z)?
    ))*\s*""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Header:
    channel: str = ""
    recipient: str | None = None  # a message that has one is a call
    complete: bool = False  # it ended with its tag
    foreign: bool = False  # its author is a user, a tool or the like


def header_of(text: str, complete: bool) -> Header:
    """`text` is what follows any START."""
    recipients = RECIPIENTS.findall(text)
    author = found[1] if (found := AUTHOR.match(text)) else ROLE
    is_tool = author.startswith(NAMESPACE) or (ROLE in recipients and author not in (ROLE, *CHANNELS))
    rest = RECIPIENTS.sub(" ", text)
    channels = TAGGED_CHANNEL.findall(rest) or BARE_CHANNEL.findall(rest) or [""]
    recipient = next((name for name in recipients if name != ROLE), None)
    return Header(channels[-1], recipient, complete, foreign=is_tool or author in OTHER_ROLES)


class HeaderReader:
    """Looks a bounded way ahead for the tag that ends a header. What it takes stays in the stream."""

    def __init__(self, stream: TextStream, shape: ReplyShape) -> None:
        self._stream = stream
        self._reach = MAX_HEADER_CHARACTERS + max((len(tool.name) for tool in shape.tools), default=0)

    def is_next(self) -> Reading[bool]:
        """It takes only white space."""
        stream = self._stream
        yield from stream.take_while(SPACE)
        if (yield from stream.peek(*SURE_STARTS)):
            return True
        if not (yield from stream.peek(*LIKELY_STARTS)):
            return False
        _, tag = yield from self._look_ahead()
        return tag == MESSAGE

    def read(self) -> Reading[Header]:
        stream = self._stream
        yield from stream.accept(START)
        text, tag = yield from self._look_ahead()
        if tag == MESSAGE:
            stream.take(len(text + tag))
            return header_of(text, complete=True)
        if header_of(text, complete=False).foreign:
            return Header(foreign=True)
        fields = found[0] if (found := FIELDS.match(text)) else ""
        rest = text.removeprefix(fields)
        was_cut = tag is None and len(text) < self._reach and stream.ending != "model"
        is_half_a_word = was_cut and any(word.startswith(rest) for word in HEADER_WORDS)
        return header_of(stream.take(len(text if is_half_a_word else fields)), complete=False)

    def _look_ahead(self) -> Reading[tuple[str, str | None]]:
        return self._stream.look_ahead(self._reach, MESSAGE, END, START, "{")
