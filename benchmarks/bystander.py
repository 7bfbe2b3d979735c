"""What each heavy input costs a bystander, a scraper and the memory: as it is, larger, and from a crowd."""

import random
import resource
import time
from functools import partial

import click
import httpx
import psutil
from heavy import HEAVY, run_heavy, sending_process
from probes import family_bytes, repeating

from tokometer.client.local import local_server
from tokometer.client.stream import connect

FACTOR = 10
VARIANTS = {"as it is": (1, 1), f"{FACTOR} times as large": (FACTOR, 1), f"{FACTOR} at once": (1, FACTOR)}
AFTERMATH_SECONDS = 2  # work that the server failed to drop would show here
CLIENT_DESCRIPTORS = 4096
MIB = 1 << 20


def first_token_seconds(http: httpx.Client) -> float:
    body = {"prompt": random.choices(range(1000, 30000), k=19), "max_tokens": 1}
    started = time.perf_counter()
    http.post("/v1/completions", json=body).raise_for_status()
    return time.perf_counter() - started


def scrape_seconds(http: httpx.Client) -> float:
    started = time.perf_counter()
    http.get("/metrics").raise_for_status()
    return time.perf_counter() - started


def cap_memory(front: psutil.Process, headroom: int) -> None:
    """An allocation that would take the front or the engine this far past its present size fails."""
    for process in (front, *front.children()):
        cap = process.memory_info().data + headroom
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--seconds", default=12.0, help="After this long, the heavy clients leave.")
@click.option("--headroom", default=1024, help="The cap on each process's growth, in MiB.")
def main(names: tuple[str, ...], model: str, seconds: float, headroom: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (CLIENT_DESCRIPTORS, most))
    chosen = [heavy for heavy in HEAVY if not names or any(name in heavy.name for name in names)]
    with (
        local_server(model, {"kv_cache_tokens": 16384}) as (url, pid),
        connect(url, None) as http,
        sending_process() as sender,
    ):
        front = psutil.Process(pid)
        cap_memory(front, headroom * MIB)
        alone = min(first_token_seconds(http) for _ in range(5))
        print(f"alone: first token {alone:.2f} s, {sum(family_bytes(front)) // MIB} MiB")
        print("| beside | sent | answers | slowest first token | slowest scrape | front MiB | all MiB |")
        for heavy in chosen:
            for variant, (size, crowd) in VARIANTS.items():
                with (
                    repeating(partial(first_token_seconds, http), 0.3) as first_tokens,
                    repeating(partial(scrape_seconds, http), 0.1) as scrapes,
                    repeating(partial(family_bytes, front), 0.25) as memory,
                ):
                    answers = sender.submit(
                        run_heavy, http.base_url.port, heavy, seconds, size, crowd
                    ).result()
                    time.sleep(AFTERMATH_SECONDS)
                print(
                    f"| {heavy.name} | {variant} | {dict(answers)} "
                    f"| {max(first_tokens):.2f} s | {max(scrapes):.3f} s "
                    f"| {max(each.front for each in memory) // MIB} | {max(map(sum, memory)) // MIB} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
