"""FastFlowLM. It has no counters, so it is watched through its log or the proxy."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..figures import Figures
from .engine import PREFILL, Engine, LogReader, Observation, Status, finish_of
from .values import count_at, objects_at, parsed, seconds_at, text_at, value_at

TELLS = ("completion_tokens", "decode_tokens", "decode_seconds", *PREFILL)
REMEMBERED_IDS = 1024
MOST_QUEUED = 1024

# A journal may put a prefix before each line. A request's own text is logged only within quotes.
OWN_LINE = re.compile(r'[^"]*?(?:\[FLM\]  |\]  (?:Incoming Request|NPU Lock)|ChatCompletionChunk: \{)')
MESSAGE = re.compile(r'[^"]*?\[[^]"]{1,12}\]  (.*)')
STREAM = re.compile(r'(?:[^"]*\S )?    "stream": true')  # at the top of a request's body
ECHO = re.compile(r'[^"]*?(ChatCompletionChunk|Usage): (\{.*)')


def figures_of(usage: Any) -> Figures:
    cached = count_at(usage, "prompt_tokens_details", "cached_tokens")
    figures = Figures(
        prompt_tokens=count_at(usage, "prompt_tokens"),
        cached_prompt_tokens=cached,
        completion_tokens=count_at(usage, "completion_tokens"),
        prefill_seconds=seconds_at(usage, "prefill_duration_ttft"),
        decode_seconds=seconds_at(usage, "decoding_duration"),
    )
    if cached is not None:  # only new releases name them
        return figures.derived()
    return from_old_counts(figures, count_at(usage, "active_kv_tokens"))


def from_old_counts(figures: Figures, held: int | None) -> Figures:
    """Old releases count neither the cached tokens nor the first one. `held` is what the KV cache holds."""
    prompt = figures.prompt_tokens
    generated = figures.completion_tokens
    if prompt is None or generated is None:
        return figures
    whole = (held or 0) - generated
    return replace(
        figures,
        prompt_tokens=whole if whole >= prompt else None,
        cached_prompt_tokens=whole - prompt if whole >= prompt else None,
        prefill_tokens=prompt,
        decode_tokens=generated,
    )


class FastFlowLm(Engine):
    name = "fastflowlm"
    tells = TELLS
    timed_by = "engine"
    _version: str | None = None

    async def recognise(self) -> bool:
        return await self.is_owner("FastFlowLM")

    async def status(self) -> Status:
        self._version = text_at(await self.client.optional("/api/version"), "version")
        return Status(self._version, await self.listed_models())

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        usage = value_at(body, "usage")
        if value_at(usage, "decoding_duration") is not None:
            return figures_of(usage)
        usual = replace(usual, queue_seconds=None)  # its total_duration begins after the queue and the load
        is_old = (self._version or "").startswith("0.")
        return from_old_counts(usual, None) if is_old and usual.decode_seconds is not None else usual


class FastFlowLmLog(LogReader):
    """It serves one request at a time, and logs a reply's text and then, for a stream, its last chunk.

    The text may imitate that. So only the last chunk after a reply counts, none after a reply that was not
    streamed, and no id twice.
    """

    engine = FastFlowLm.name
    tells = TELLS

    def __init__(self) -> None:
        super().__init__()
        self._arrival_streams: bool | None = None  # None if its arrival was not seen
        self._queued: deque[bool | None] = deque(maxlen=MOST_QUEUED)
        self._streams: bool | None = None  # the request that is being served
        self._after_reply = False
        self._last: Observation | None = None
        self._ids: deque[str | None] = deque(maxlen=REMEMBERED_IDS)

    @staticmethod
    def claims(line: str) -> bool:
        return bool(OWN_LINE.match(line))

    def read(self, line: str) -> Iterator[Observation]:
        if match := ECHO.match(line):
            yield from self._read_echo(match[1], parsed(match[2]))
        elif match := MESSAGE.match(line):
            yield from self._read_message(match[1])
        elif STREAM.match(line):
            self._arrival_streams = True

    def settle(self) -> Iterator[Observation]:
        last = self._last
        self._last = None
        if last and last.figures.told() and (last.id is None or last.id not in self._ids):
            self._ids.append(last.id)
            yield last

    def _read_message(self, message: str) -> Iterator[Observation]:
        if message.startswith("Incoming Request: POST"):
            self._arrival_streams = False
        elif message.startswith("NPU busy, request queued"):
            self._queued.append(self._arrival_streams)
        elif message.startswith("NPU Locked"):
            self._queued.clear()
            yield from self._begin(self._arrival_streams)
        elif message.startswith("Dequeuing NPU request"):
            yield from self._begin(self._queued.popleft() if self._queued else None)
        elif message.startswith("Start prefill"):
            yield from self._begin(self._streams)
        elif message.startswith("Model RAW Output"):
            self._after_reply = True
            if self._streams is False:
                self.advice = "FastFlowLM logs timings only for streamed chats; --proxy sees the others too"

    def _begin(self, streams: bool | None) -> Iterator[Observation]:
        yield from self.settle()
        self._streams = streams
        self._after_reply = False

    def _read_echo(self, kind: str, body: Any) -> Iterator[Observation]:
        if self._after_reply and self._streams is False:
            return
        if kind == "ChatCompletionChunk":
            if not self._after_reply:
                yield from self.settle()
            finish = next((text_at(each, "finish_reason") for each in objects_at(body, "choices")), None)
            self._last = Observation(
                Figures(), text_at(body, "model"), finish_of(finish), text_at(body, "id")
            )
            body = value_at(body, "usage")
        if value_at(body, "decoding_duration") is not None:  # newer code writes it on a line of its own
            if self._last and self._last.figures.told() and not self._after_reply:
                yield from self.settle()
            ctx = count_at(body, "max_kv_token_capacity")
            self._last = replace(self._last or Observation(Figures()), figures=figures_of(body), ctx=ctx)
