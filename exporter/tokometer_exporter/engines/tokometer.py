"""Tokometer itself, whose figures need no conversion."""

from dataclasses import fields, replace
from typing import Any, get_args

from ..clients import PROGRAMS, UNKNOWN, Client
from ..figures import Figures
from ..page import GREETING
from ..records import Finish, Outcome
from .client import EngineClient, successful
from .engine import CACHED, USAGE, Engine, Observation, Poll, Polled, Status
from .stats_routes import Ring, kv_gauges
from .timings import with_timings
from .values import MILLISECONDS, amount_at, count_at, known, seconds_at, text_at, value_at


def amounts_of(body: Any, suffix: str = "") -> dict[str, Any]:
    """The fields of Figures that `body` has."""
    amounts = known(**{each.name: amount_at(body, each.name + suffix) for each in fields(Figures)})
    if "prefill_tokens" not in amounts and amounts.keys() >= {"prompt_tokens", "cached_prompt_tokens"}:
        late = amount_at(body, f"late_prompt_tokens{suffix}") or 0  # an older release
        amounts["prefill_tokens"] = amounts["prompt_tokens"] - amounts["cached_prompt_tokens"] - late
    return amounts


def poll_of(instance: str | None, stats: Any) -> Poll:
    own = value_at(stats, "requests")
    counters = amounts_of(own, "_total") | known(
        engine_prefill_seconds=amount_at(stats, "engine", "prefill_seconds_total"),
        engine_decode_seconds=amount_at(stats, "engine", "decode_seconds_total"),
        **{outcome: count_at(own, outcome) for outcome in get_args(Outcome)},
    )
    gauges = known(**{name: count_at(own, name) for name in ("active", "running", "waiting")})
    return Poll(instance, counters, gauges | kv_gauges(stats))


def observation_of(entry: dict[str, Any]) -> Observation:
    return Observation(
        Figures(**amounts_of(entry)),
        text_at(entry, "model"),
        finish=entry["finish"],
        id=text_at(entry, "id"),
        seconds=amount_at(entry, "seconds"),
        time_to_first_token=amount_at(entry, "time_to_first_token_seconds"),
        ctx=count_at(entry, "ctx"),
        client=Client(entry["client"] if entry.get("client") in PROGRAMS else UNKNOWN),
        expects_output=entry.get("expects_output") is not False,
    )


class Tokometer(Engine):
    name = "tokometer"
    lists_requests = True
    tells = (*USAGE, *CACHED, "queue_seconds")
    timed_by = "engine"
    needs_usage = False  # every stream ends with `timings`

    def __init__(self, client: EngineClient) -> None:
        super().__init__(client)
        self._ring = Ring(client)

    async def recognise(self) -> bool:
        return (await self.client.get("/")).text == GREETING

    async def status(self) -> Status:
        successful(await self.client.get("/health"), "/health")
        models = value_at(await self.client.optional("/v1/stats"), "models")
        if not isinstance(models, dict):  # the key that we have may be for the API alone
            return Status(models=await self.listed_models())
        loaded = {name: own for name, own in models.items() if value_at(own, "loaded")}
        contexts = {name: count_at(own, "model", "ctx") for name, own in loaded.items()}
        return Status(None, list(models), contexts)

    async def poll(self, status: Status) -> Polled:
        stats = await self.client.json("/v1/stats")
        instance = text_at(stats, "instance_id")
        entries = await self._ring.read(instance)
        return Polled(
            {name: poll_of(instance, value_at(stats, "models", name)) for name in status.models or ()},
            [observation_of(entry) for entry in entries if entry.get("finish") in get_args(Finish)],
        )

    def figures(self, usual: Figures, body: Any, choices: int) -> Figures:
        """Its rates leave out late prompt tokens and the first outputs, which may have several tokens."""
        told = with_timings(usual, body)
        prefill_speed = amount_at(body, "timings", "prompt_per_second")
        decode_speed = amount_at(body, "timings", "predicted_per_second")
        if (
            not (prefill_speed and told.prefill_seconds)
            or decode_speed is None
            or told.decode_seconds is None
        ):
            return told
        return replace(
            told,
            prefill_tokens=round(prefill_speed * told.prefill_seconds),
            decode_tokens=round(decode_speed * told.decode_seconds),
            queue_seconds=seconds_at(body, "timings", "queue_ms", unit=MILLISECONDS),
        )
