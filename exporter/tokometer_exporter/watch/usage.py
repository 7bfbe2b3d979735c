"""Asks for a stream's usage where the client did not, and takes it out of the reply again."""

import json
import re
from typing import Any

from ..engines.values import count_at, objects_at, parsed, text_at, value_at

ASK = b'"stream_options":{"include_usage":true},'
# Within a string every quote is escaped, so this can match only a field.
EMPTY_USAGE = re.compile(rb',\s*"usage":\s*(?:null|\{[^{}]*\})|"usage":\s*(?:null|\{[^{}]*\}),\s*')
NOTABLE = re.compile(rb'"(?:usage":\s*\{|finish_reason":\s*")')


def data_of(event: bytes) -> bytes:
    """Of a server-sent event."""
    return b"\n".join(line.removeprefix(b"data:") for line in event.splitlines() if line.startswith(b"data:"))


class Order:
    """The few fields of a request that the proxy reads. A body that is not JSON is the engine's to refuse."""

    def __init__(self, body: bytes) -> None:
        fields = parsed(body)
        self.model = text_at(fields, "model")
        self.own_id = text_at(fields, "request_id")
        self.hides_reasoning = value_at(fields, "include_reasoning") is False
        self._streams = value_at(fields, "stream") is True
        self._has_options = self._streams and "stream_options" in fields
        self._options = value_at(fields, "stream_options")

    def asking_for_usage(self, body: bytes) -> bytes | None:
        """The body that asks, or None if there is no need."""
        if not self._streams:
            return None
        if not self._has_options:
            return body.replace(b"{", b"{" + ASK, 1)  # every other byte stays
        options = {} if self._options is None else self._options
        if not isinstance(options, dict) or options.get("include_usage"):
            return None
        # Without include_usage, vLLM ignores the other option.
        options = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
        return json.dumps(json.loads(body) | {"stream_options": options | {"include_usage": True}}).encode()


class UsageRemover:
    """Gives back each event of a stream as it would have been if nobody had asked for the usage.

    `moved` are the fields that the engine then takes from the last chunk to the usage's. If there are any,
    a chunk that ends a choice waits for the event after it.
    """

    def __init__(self, moved: tuple[str, ...]) -> None:
        self._moved = moved
        self._held = b""

    def without_usage(self, raw: bytes) -> bytes:
        """`raw` is a whole event."""
        held = self.rest()
        if not NOTABLE.search(raw):  # as for nearly every token
            return held + EMPTY_USAGE.sub(b"", raw, 1) if b'"usage"' in raw else held + raw
        event = parsed(data_of(raw))
        if not isinstance(event, dict):
            return held + raw
        if event.get("usage") and not event.get("choices") and "error" not in event:
            return with_fields(held, {name: event[name] for name in self._moved if name in event})
        # Real counts beside a choice come from an engine that sends them unasked.
        if "usage" in event and not count_at(event, "usage", "prompt_tokens"):
            raw = EMPTY_USAGE.sub(b"", raw, 1)
        if self._moved and any(choice.get("finish_reason") for choice in objects_at(event, "choices")):
            self._held = raw
            return held
        return held + raw

    def rest(self) -> bytes:
        held = self._held
        self._held = b""
        return held


def with_fields(raw: bytes, fields: dict[str, Any]) -> bytes:
    if not (raw and fields):
        return raw
    start, _, ending = raw.rpartition(b"}")
    return start + b"," + json.dumps(fields, separators=(",", ":")).encode()[1:] + ending
