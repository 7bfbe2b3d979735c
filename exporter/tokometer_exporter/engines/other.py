"""Any other server with one of the APIs, such as LM Studio."""

from dataclasses import replace
from typing import Any

from ..figures import Figures
from .client import Unpollable
from .engine import Engine, Polled, Status
from .timings import with_times, with_timings
from .values import count_at


class Other(Engine):
    name = "other"

    async def recognise(self) -> bool:
        return True

    async def poll(self, status: Status) -> Polled:
        raise Unpollable(
            "it is none of llama.cpp, vLLM, FreeToken and Tokometer, or it needs an --engine-key; "
            "--proxy works with any OpenAI, Anthropic or Ollama API"
        )

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        """Its `timings` may be llama.cpp's, or Ollama's, whose prompt_n includes the cached tokens."""
        prompt_n = count_at(body, "timings", "prompt_n")
        cached = count_at(body, "timings", "cache_n")
        if prompt_n is not None:  # as from llama.cpp behind a front of another name
            self.moves_to_usage = ("timings",)
        if prompt_n is None or choices > 1:
            return usual
        if cached and prompt_n == usual.prompt_tokens:
            return replace(with_times(usual, body), cached_prompt_tokens=cached)
        return with_timings(usual, body)
