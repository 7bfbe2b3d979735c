"""Makes docs/metrics.md: `python -m tokometer_exporter.metrics_doc > docs/metrics.md`."""

from collections.abc import Iterable, Sequence

from .histogram import SECONDS, SEQUENCES, TOKENS
from .metrics import METRICS, SECTIONS

INTRODUCTION = """\
# Metrics

<!-- Generated: python -m tokometer_exporter.metrics_doc > docs/metrics.md -->

`GET /metrics` serves these in Prometheus's text format, or in OpenMetrics if the scraper asks for it.
In OpenMetrics, each bucket of a request histogram carries an exemplar: the `request_id` of the last request
that fell into it, and the `trace_id` of its `traceparent` header. A [watcher](watching.md) serves those
that its engine tells.

A speed is tokens over the seconds that they took. Request seconds give what one user sees; `engine_` seconds,
which count a shared step once, give the machine's speed. The `> 0` makes idle time a gap.

```promql
# decode
sum(rate(tokometer_decode_tokens_total[1m])) / (sum(rate(tokometer_decode_seconds_total[1m])) > 0)

# prefill
sum(rate(tokometer_prefill_tokens_total[1m])) / (sum(rate(tokometer_prefill_seconds_total[1m])) > 0)
```"""

# Their name, ours, and how the two differ.
Equivalents = Sequence[tuple[str, str, str]]

VLLM: Equivalents = (
    ("prompt_tokens_total", "prompt_tokens_total", ""),
    ("prompt_tokens_cached_total", "cached_prompt_tokens_total", ""),
    ("generation_tokens_total", "completion_tokens_total", ""),
    ("request_success_total", "requests_total", "By outcome, not finish reason; failures and refusals too."),
    ("num_requests_running", "requests_running", ""),
    ("num_requests_waiting", "requests_waiting", ""),
    ("kv_cache_usage_perc", "kv_cache_usage_ratio", "Both run from 0 to 1."),
    ("prefix_cache_hits_total", "cached_prompt_tokens_total", "Counted once for each request."),
    ("prefix_cache_queries_total", "prompt_tokens_total", "Counted once for each request."),
    ("num_preemptions_total", "preemptions_total", ""),
    ("time_to_first_token_seconds", "time_to_first_token_seconds", ""),
    ("inter_token_latency_seconds", "token_gap_seconds", "One observation for each token, not each output."),
    ("e2e_request_latency_seconds", "request_duration_seconds", ""),
    ("request_queue_time_seconds", "request_queue_seconds", "Includes templating and tokenising."),
    ("request_prefill_time_seconds", "request_prefill_seconds", ""),
    ("request_decode_time_seconds", "request_decode_seconds", ""),
    ("request_prompt_tokens", "request_prompt_tokens", ""),
    ("request_generation_tokens", "request_output_tokens", ""),
    ("spec_decode_num_draft_tokens_total", "drafted_tokens_total", ""),
    ("spec_decode_num_accepted_tokens_total", "accepted_tokens_total", ""),
)

LLAMA_CPP: Equivalents = (
    ("prompt_tokens_total", "prefill_tokens_total", ""),
    ("prompt_seconds_total", "prefill_seconds_total", ""),
    ("tokens_predicted_total", "completion_tokens_total", ""),
    ("tokens_predicted_seconds_total", "decode_seconds_total", ""),
    ("prompt_tokens_seconds", "prefill_seconds_total", "No gauge: use the prefill query above."),
    ("predicted_tokens_seconds", "decode_seconds_total", "No gauge: use the decode query above."),
    ("requests_processing", "requests_running", ""),
    ("requests_deferred", "requests_waiting", ""),
    ("n_decode_total", "batch_sequences", "Its `_count`."),
    ("n_busy_slots_per_decode", "batch_sequences", "Its `_sum` over its `_count`."),
    ("spec_decode_num_draft_tokens_total", "drafted_tokens_total", ""),
    ("spec_decode_num_accepted_tokens_total", "accepted_tokens_total", ""),
)

FREETOKEN: Equivalents = (
    ("requests.prompt_tokens_total", "prompt_tokens_total", ""),
    ("requests.completion_tokens_total", "completion_tokens_total", ""),
    ("requests.completed", "requests_total", 'With `outcome="completed"`.'),
    ("requests.active", "requests_active", ""),
    ("requests.ttft_mean_ms", "time_to_first_token_seconds", "Its `_sum` over its `_count`."),
    ("requests.p95_ms", "request_duration_seconds", "Its 0.95 quantile."),
    ("throughput.decode_tps", "decode_tokens_total", "Its rate, which is over wall time."),
    ("throughput.prefill_tps", "prompt_tokens_total", "Its rate, less that of the cached tokens."),
    ("kv.used_pages", "kv_cache_usage_ratio", "As a share of `kv.total_pages`."),
    ("kv.total_pages", "kv_cache_capacity_tokens", "Times `kv.page_size`."),
    ("model.ctx", "model_context_tokens", ""),
)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def equivalents(server: str, prefix: str, names: Equivalents) -> str:
    declared = {metric.name: metric.full_name for metric in METRICS}
    rows = ((f"`{prefix}{theirs}`", f"`{declared[ours]}`", note) for theirs, ours, note in names)
    return table((server, "Tokometer", "note on ours"), rows)


def render() -> str:
    parts = [INTRODUCTION]
    for title, metrics in SECTIONS:
        rows = ((f"`{m.full_name}`", m.kind, ", ".join(m.labels), m.help) for m in metrics)
        parts += [f"## {title}", table(("name", "type", "labels", "meaning"), rows)]
    buckets = {"seconds": SECONDS, "tokens": TOKENS, "sequences": SEQUENCES}
    parts += [
        "## Buckets",
        table(("unit", "upper bounds"), ((unit, ", ".join(map(str, b))) for unit, b in buckets.items())),
        "## Coming from vLLM",
        "vLLM's `model_name` label is `model` here.",
        equivalents("vLLM", "vllm:", VLLM),
        "## Coming from llama.cpp",
        equivalents("llama.cpp", "llamacpp:", LLAMA_CPP),
        "## Coming from FreeToken",
        "These are keys of FreeToken's `/v1/stats`. Tokometer's `/v1/stats` has them under the same names.",
        equivalents("FreeToken", "", FREETOKEN),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(render(), end="")
