"""Ollama. It has no counters, so it is watched through its log or the proxy."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..figures import Figures
from .engine import Engine, Observation, Status
from .llama_cpp_log import PREFIX, LlamaCppLog
from .timings import with_times
from .values import count_at, objects_at, text_at, value_at

OWN_LINE = re.compile(PREFIX + r"(?:\bsource=\w+\.go:\d+ msg=|\[GIN\] \d)")
MESSAGE = PREFIX + r'\bsource=\w+\.go:\d+ msg="'
VERSION = re.compile(MESSAGE + r"Listening on \S+ \(version ([\w.+-]+)\)")
LOADING = re.compile(MESSAGE + r'template selection" model=(?:registry\.ollama\.ai/(?:library/)?)?(\S+)')
LOADED = re.compile(MESSAGE + r'loaded runners" count=(\d+)')
OWN_RUNNER = re.compile(MESSAGE + "llama runner started in")


class Ollama(Engine):
    name = "ollama"
    timed_by = "engine"

    async def recognise(self) -> bool:
        return (await self.client.get("/")).text == "Ollama is running"

    async def status(self) -> Status:
        running = objects_at(await self.client.json("/api/ps"), "models")
        return Status(
            text_at(await self.client.optional("/api/version"), "version"),
            await self.listed_models() or [],
            {name: count_at(each, "context_length") for each in running if (name := text_at(each, "name"))},
        )

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        if value_at(body, "timings"):  # its prompt_n includes the cached tokens, unlike llama.cpp's
            cached = count_at(body, "timings", "cache_n")
            usual = usual if cached is None else replace(usual, cached_prompt_tokens=cached)
            return with_times(usual, body)
        if value_at(body, "usage", "input_tokens_details", "cached_tokens") == 0:
            return replace(usual, cached_prompt_tokens=None)  # older releases write 0, whatever was cached
        return usual


class OllamaLog(LlamaCppLog):
    """Its llama-server children name no model, so a request has one only while a single model is loaded."""

    engine = "ollama"

    def __init__(self) -> None:
        super().__init__()
        self._loading: str | None = None

    @staticmethod
    def claims(line: str) -> bool:
        return bool(OWN_LINE.match(line))

    def read(self, line: str) -> Iterator[Observation]:
        if match := VERSION.match(line):
            self.version = match[1]
            self.advice = None
        elif match := LOADING.match(line):
            self._loading = match[1]
        elif match := LOADED.match(line):
            yield from self.settle()
            self.model = self._loading if match[1] == "1" else None
        elif OWN_RUNNER.match(line):
            self.advice = "This release of Ollama logs no timings for its model; upgrade it, or use --proxy"
        else:
            yield from super().read(line)

    def _note_file(self, name: str) -> None:
        """Its files are named by their digests."""
