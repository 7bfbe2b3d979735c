"""vLLM. Each speed is made of series that it books at one moment, a request's end."""

from collections import defaultdict

from prometheus_client.samples import Sample

from ..histogram import SECONDS, Histogram
from .client import Unpollable, samples_of, successful
from .engine import Engine, Poll, Polled, Status
from .values import count_at, known, load_gauges, objects_at, text_at

PREFIX = "vllm:"
FIRST_TOKEN = "time_to_first_token_seconds"
OUTCOMES = {"abort": "aborted", "error": "failed"}  # any other reason is a completion


def first_tokens(samples: list[Sample], seconds: float) -> Histogram:
    """In our buckets. Each of its own counts at its upper bound."""
    at_most: defaultdict[float, float] = defaultdict(float)
    for sample in samples:
        if sample.name == f"{PREFIX}{FIRST_TOKEN}_bucket":
            at_most[float(sample.labels["le"])] += sample.value
    histogram = Histogram(SECONDS)
    for bound in sorted(at_most):
        histogram.observe(bound, times=max(0, round(at_most[bound]) - sum(histogram.counts)))
    histogram.sum = seconds
    return histogram


def poll_of(samples: list[Sample]) -> Poll:
    """Of one model, summed over its data-parallel engines."""
    values = defaultdict(list)
    outcomes: defaultdict[str, float] = defaultdict(float)
    for sample in samples:
        values[sample.name.removeprefix(PREFIX)].append(sample.value)
        if sample.name == f"{PREFIX}request_success_total":
            outcomes[OUTCOMES.get(sample.labels.get("finished_reason", ""), "completed")] += sample.value
    own = {name: sum(each) for name, each in values.items()}
    counters = known(
        prompt_tokens=own.get("prompt_tokens_total"),
        cached_prompt_tokens=own.get("prompt_tokens_cached_total"),
        completion_tokens=own.get("generation_tokens_total"),
        queue_seconds=own.get("request_queue_time_seconds_sum"),
        drafted_tokens=own.get("spec_decode_num_draft_tokens_total"),
        accepted_tokens=own.get("spec_decode_num_accepted_tokens_total"),
        **outcomes,
    )
    if own.keys() >= {"request_prefill_kv_computed_tokens_sum", "request_prefill_time_seconds_sum"}:
        counters["prefill_tokens"] = own["request_prefill_kv_computed_tokens_sum"]
        counters["prefill_seconds"] = own["request_prefill_time_seconds_sum"]
    if own.keys() >= {"request_generation_tokens_sum", "request_decode_time_seconds_sum"}:
        requests = own.get("request_generation_tokens_count", 0)
        counters["decode_tokens"] = own["request_generation_tokens_sum"] - requests
        counters["decode_seconds"] = own["request_decode_time_seconds_sum"]
    gauges = load_gauges(own.get("num_requests_running"), own.get("num_requests_waiting"))
    gauges |= known(kv_usage=max(values.get("kv_cache_usage_perc", ()), default=None))
    waited = own.get(f"{FIRST_TOKEN}_sum")
    started = own.get("generation_tokens_created")
    return Poll(
        None if started is None else str(started),
        counters,
        gauges,
        None if waited is None else first_tokens(samples, waited),
    )


class Vllm(Engine):
    name = "vllm"
    moves_to_usage = ("system_fingerprint",)

    async def recognise(self) -> bool:
        if await self.is_owner("vllm"):
            return True
        version = await self.client.optional("/version")  # this and its metrics need no key
        return bool(text_at(version, "version")) and f"\n{PREFIX}" in (await self.client.get("/metrics")).text

    async def status(self) -> Status:
        successful(await self.client.get("/health"), "/health")
        listing = objects_at(await self.client.optional("/v1/models"), "data")
        models = {name: count_at(each, "max_model_len") for each in listing if (name := text_at(each, "id"))}
        version = text_at(await self.client.optional("/version"), "version")
        return Status(version, list(models) or None, models or None)

    async def poll(self, status: Status) -> Polled:
        response = await self.client.get("/metrics")
        by_model = defaultdict(list)
        for sample in samples_of(response):
            if sample.name.startswith(PREFIX) and "model_name" in sample.labels:
                by_model[sample.labels["model_name"]].append(sample)
        if not by_model:
            raise Unpollable("vLLM has no counters under --disable-log-stats; drop that flag, or add --proxy")
        return Polled({model: poll_of(samples) for model, samples in by_model.items()})
