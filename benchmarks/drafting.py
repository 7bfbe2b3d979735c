"""What --draft gains: two servers of one model, with and without it, answer the same chats in turn."""

import inspect
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import click
import httpx
from probes import metric

from tokometer.client.local import local_server
from tokometer.client.stream import connect

QUESTIONS = (
    "Explain how vaccines work.",
    "Give me some tips for a job interview.",
    "What is the difference between a virus and a bacterium?",
    "Write a short email to my landlord about a broken heater.",
    "How do I make a simple tomato sauce?",
    "Why is the sky blue?",
    "Plan a weekend in Rome for me.",
    "Write a story about a lighthouse keeper.",
    "What were the main causes of the First World War?",
    "How does compound interest work?",
    "Should I learn Python or JavaScript first, and why?",
    "I sleep badly. What can I do about it?",
    "Describe how a bill becomes a law in the United States.",
    "What should I think about before I get a dog?",
    "Tell me about the planet Jupiter.",
    "How can I get better at public speaking?",
)
DOCUMENTED = (statistics.variance, statistics.quantiles, statistics.linear_regression, statistics.stdev)
SHORT_ANSWERS = tuple(
    f"{inspect.getsource(each)}\nIn one sentence, what does this do?" for each in DOCUMENTED
)
COUNTERS = ("engine_decode_seconds", "engine_draft_seconds", "drafted_tokens", "accepted_tokens")
KV_TOKENS = 4096  # so that both servers fit in memory


class Case(NamedTuple):
    prompts: tuple[str, ...]
    streams: int = 1
    temperature: float = 0.0


CASES = {
    "chat": Case(QUESTIONS),
    "sampled": Case(QUESTIONS[:8], temperature=0.7),
    "hot": Case(QUESTIONS[:12], temperature=2.0),
    "short": Case(SHORT_ANSWERS),
    "streams2": Case(QUESTIONS[:8], streams=2),
    "streams4": Case(QUESTIONS * 2, streams=4),
    "streams8": Case(QUESTIONS * 3, streams=8),
}


@dataclass
class Run:
    texts: list[str]
    seconds: float  # to the end of the last answer, prefill included
    counters: dict[str, float]


@contextmanager
def serving(model: str, **options: Any) -> Iterator[httpx.Client]:
    with (
        local_server(model, options | {"kv_cache_tokens": KV_TOKENS}) as (url, _),
        connect(url, None) as http,
    ):
        yield http


def run(http: httpx.Client, prompts: tuple[str, ...], temperature: float, max_tokens: int) -> Run:
    def answer(prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": temperature, "seed": 1}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status()
        return str(reply.json()["choices"][0]["message"]["content"])

    before = {name: metric(http, name) for name in COUNTERS}
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(answer, prompts))
    seconds = time.perf_counter() - started
    return Run(texts, seconds, {name: metric(http, name) - before[name] for name in COUNTERS})


def compare(plain: httpx.Client, drafting: httpx.Client, case: Case, max_tokens: int) -> str:
    runs: dict[httpx.Client, list[Run]] = {plain: [], drafting: []}
    for number, first in enumerate(range(0, len(case.prompts), case.streams)):
        for http in (drafting, plain) if number % 2 else (plain, drafting):
            runs[http].append(
                run(http, case.prompts[first : first + case.streams], case.temperature, max_tokens)
            )
    pairs = list(zip(runs[plain], runs[drafting], strict=True))
    if any(without.texts != drafted.texts for without, drafted in pairs):
        raise click.ClickException("the draft model changed an answer")

    def total(http: httpx.Client, counter: str) -> float:
        return sum(each.counters[counter] for each in runs[http])

    decode = "engine_decode_seconds"
    ratios = [without.counters[decode] / drafted.counters[decode] for without, drafted in pairs]
    whole = sum(each.seconds for each in runs[plain]) / sum(each.seconds for each in runs[drafting])
    return (
        f"decode x{total(plain, decode) / total(drafting, decode):.3f} "
        f"({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} pairs), with prefill x{whole:.3f}; "
        f"accepted {total(drafting, 'accepted_tokens'):.0f} of {total(drafting, 'drafted_tokens'):.0f}, "
        f"the drafter took {total(drafting, 'engine_draft_seconds') / total(drafting, decode):.1%} of decode"
    )


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--quantize", type=click.Choice(["int8", "int4", "none"]), default="int8")
@click.option("--max-tokens", type=click.IntRange(min=2), default=128)
def main(cases: tuple[str, ...], model: str, draft: str, quantize: str, max_tokens: int) -> None:
    with (
        serving(model, quantize=quantize) as plain,
        serving(model, quantize=quantize, draft=draft) as drafting,
    ):
        for name in cases or CASES:
            click.echo(f"{name}: {compare(plain, drafting, CASES[name], max_tokens)}")


if __name__ == "__main__":
    main()
