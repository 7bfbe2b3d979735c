"""FreeToken. Its `throughput` is not used: it books a whole prompt, cached part included, at one instant."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..figures import Figures
from ..records import Finish
from .client import EngineClient, EngineFault
from .engine import Engine, Observation, Poll, Polled, Status
from .stats_routes import Ring, kv_gauges
from .values import MILLISECONDS, amount_at, count_at, known, seconds_at, text_at, value_at

LEAST_TOKEN_SECONDS = 0.0005  # a faster reply was held back until its end, as for a tool call


def observations_of(entries: list[dict[str, Any]]) -> Iterator[Observation]:
    for entry in entries:
        generated = count_at(entry, "completion_tokens")
        if generated is None:  # on its other routes a row is written as the reply begins, with no figures
            continue
        seconds = seconds_at(entry, "duration_ms", unit=MILLISECONDS)
        first_token = seconds_at(entry, "ttft_ms", unit=MILLISECONDS)  # null unless it was streamed
        prompt = count_at(entry, "prompt_tokens")
        figures = Figures(prompt_tokens=prompt, completion_tokens=generated) if prompt else Figures()
        decoding = seconds - first_token if seconds and first_token is not None else 0
        if 0 < generated * LEAST_TOKEN_SECONDS < decoding and not entry.get("error"):
            figures = replace(figures, decode_seconds=decoding)
        cut_short: Finish | None = None if prompt else "aborted"  # its row then has zeros
        yield Observation(
            figures.derived(),
            text_at(entry, "model"),
            finish="failed" if entry.get("error") else cut_short,
            seconds=seconds,
            time_to_first_token=first_token,
        )


class FreeToken(Engine):
    name = "freetoken"
    lists_requests = True

    def __init__(self, client: EngineClient) -> None:
        super().__init__(client)
        self._ring = Ring(client)
        self._instance: str | None = None
        self._listed = {"decode_tokens": 0.0, "decode_seconds": 0.0}  # summed over this instance's rows
        self._reports_cache = False

    async def recognise(self) -> bool:
        stats = await self.client.optional("/v1/stats")
        return value_at(stats, "requests", "completion_tokens_total") is not None and "watch" not in stats

    async def status(self) -> Status:
        health = await self.client.optional("/health")
        if text_at(health, "status") in ("loading", "error"):
            raise EngineFault("it is loading, or has failed")
        stats = await self.client.json("/v1/stats")
        model = text_at(stats, "model", "id") or self.name
        return Status(text_at(health, "version"), [model], {model: count_at(stats, "model", "ctx")})

    async def poll(self, status: Status) -> Polled:
        stats = await self.client.json("/v1/stats")
        instance = text_at(stats, "instance_id")
        ended = list(observations_of(await self._ring.read(instance)))
        if instance != self._instance:
            self._listed = dict.fromkeys(self._listed, 0.0)
        self._instance = instance
        for each in ended:
            for name in self._listed:
                self._listed[name] += each.figures.countable().get(name, 0)

        own = value_at(stats, "requests")
        counters = known(
            completed=count_at(own, "completed"),
            prompt_tokens=count_at(own, "prompt_tokens_total"),
            cached_prompt_tokens=count_at(own, "cached_prompt_tokens_total"),
            completion_tokens=count_at(own, "completion_tokens_total"),
        )
        # Only newer code has counters of seconds. Without them, its streams' rows give the decode speed.
        decode = known(
            decode_tokens=count_at(own, "decode_tokens_total"),
            decode_seconds=amount_at(own, "decode_seconds_total"),
        )
        counters |= decode if len(decode) == len(self._listed) else self._listed
        prefill_seconds = amount_at(own, "prefill_seconds_total")
        if prefill_seconds is not None and counters.keys() >= {"prompt_tokens", "cached_prompt_tokens"}:
            counters["prefill_tokens"] = counters["prompt_tokens"] - counters["cached_prompt_tokens"]
            counters["prefill_seconds"] = prefill_seconds
        gauges = known(active=count_at(own, "active")) | kv_gauges(stats)
        return Polled({text_at(stats, "model", "id") or self.name: Poll(instance, counters, gauges)}, ended)

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        """It names cached tokens only under --enable-cache-report, and then only if there were any."""
        self._reports_cache |= bool(usual.cached_prompt_tokens)
        told = self._reports_cache and usual.prompt_tokens is not None
        return replace(usual, cached_prompt_tokens=(usual.cached_prompt_tokens or 0) if told else None)
