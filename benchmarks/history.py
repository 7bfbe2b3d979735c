"""Whether the history is cheap, quick and right: its cost, a million requests, a slowdown and a load test."""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import httpx
import psutil
from probes import cpu_seconds, spread, timings_of

# Not the start of the path, where transformers would take kernels/ for a package that it knows.
sys.path.append(str(Path(__file__).resolve().parent.parent))

from tests.monitoring.browser import Page, chromium
from tests.support.history import Past
from tokometer.client.local import local_server
from tokometer.client.stream import connect
from tokometer.settings import DEFAULT_MODEL
from tokometer_exporter.clients import Client
from tokometer_exporter.history.recorder import WRITE_SECONDS
from tokometer_exporter.history.retention import DAY

WORDS = range(1000, 30000)  # ordinary tokens
SLO_TTFT = 5.0
FILLED_DAYS = 30
FILLED_SETUPS = 6
TRIALS = 5
UNTIL_DRAWN = """
    const [done] = arguments;
    const check = () => {
        const loading = document.body.innerText.includes("Loading…");
        const waits = loading || document.querySelector("[aria-busy=true]");
        if (waits || !document.querySelector("#depth tbody tr")) requestAnimationFrame(check);
        else done(performance.now());
    };
    check();
"""


class Server:
    def __init__(self, url: str, http: httpx.Client, pid: int) -> None:
        self.url = url
        self.http = http
        self.front = psutil.Process(pid)

    def ask(self, prompt: int, output: int) -> dict[str, float]:
        """Its `timings`. No prompt is cached."""
        body = {"prompt": random.choices(WORDS, k=prompt), "max_tokens": output, "ignore_eos": True}
        return timings_of(self.http, "/v1/completions", body)

    def load(self, users: int, prompt: int, output: int, requests: int) -> list[dict[str, float]]:
        """Each user sends so many, without a pause. Lengths vary by half, so users fall out of step."""

        def around(mean: int) -> int:
            return random.randint(mean // 2, 3 * mean // 2)

        def user(number: int) -> list[dict[str, float]]:
            self.ask(around(prompt), around(output))  # all begin at once, so this one does not count
            counted = [self.ask(around(prompt), around(output)) for _ in range(requests)]
            unfinished.remove(number)
            while unfinished:  # keep up the load on the others
                self.ask(around(prompt), around(output))
            return counted

        unfinished = set(range(users))
        with ThreadPoolExecutor(users) as pool:
            return [timings for counted in pool.map(user, range(users)) for timings in counted]

    def get(self, path: str) -> Any:
        return self.http.get(path).raise_for_status().json()

    def report(self) -> Any:
        time.sleep(2 * WRITE_SECONDS)
        return self.get("/v1/history/report")


@contextmanager
def serving(model: str, history: Path | str, **options: Any) -> Iterator[Server]:
    options = {"history": history, "quantize": "int8", **options}
    with local_server(model, options) as (url, pid), connect(url, None) as http:
        yield Server(url, http, pid)


@click.group(help=__doc__)
@click.pass_context
def main(context: click.Context) -> None:
    random.seed(0)
    context.obj = Path(context.with_resource(tempfile.TemporaryDirectory())) / "history.db"


model_option = click.option("--model", default=DEFAULT_MODEL, show_default=True)


@main.command()
@model_option
@click.option("--pairs", default=60, show_default=True)
@click.pass_obj
def cost(path: Path, model: str, pairs: int) -> None:
    """Decode speed with the history over that without, and the CPU time that the history takes."""
    with serving(model, path, speculate="off") as kept, serving(model, "off", speculate="off") as plain:
        speeds: dict[Server, list[float]] = {kept: [], plain: []}
        for server in speeds:
            server.ask(16, 16)
        before = {server: cpu_seconds(server.front) for server in speeds}
        busy = 0.0
        for pair in range(pairs):
            for server in (kept, plain) if pair % 2 else (plain, kept):
                timings = server.ask(16, 100)
                speeds[server].append(timings["predicted_per_second"])
                busy += (timings["prompt_ms"] + timings["predicted_ms"]) / 1000 / len(speeds)
        cpu = {server: cpu_seconds(server.front) - before[server] for server in speeds}
    ratios = [ours / theirs for ours, theirs in zip(speeds[kept], speeds[plain], strict=True)]
    print(f"decode speed, with over without: {spread(ratios)}")
    print(f"the front's CPU: {cpu[kept] / busy:.2%} of a core with, {cpu[plain] / busy:.2%} without")


def fill(path: Path, model: str, requests: int) -> None:
    """Days of mixed traffic, up to now. Each request is a copy of one of many kinds, under a new id."""
    life = FILLED_DAYS * DAY / FILLED_SETUPS
    first = time.time() - FILLED_DAYS * DAY
    each = requests // FILLED_SETUPS + 1
    for setup in range(FILLED_SETUPS):
        server = Past(path, now=first + setup * life, models=[model], version=f"1.{setup}")
        kinds = [
            server.serve(
                prompt=round(2 ** random.uniform(4, 15)),
                output=random.randint(5, 40),
                streams=random.choice([1, 1, 2, 3, 4, 6, 8, 12, 20]),
                step_seconds=random.uniform(0.02, 0.03),
                model=model,
                finish=random.choices(["stop", "aborted", "failed"], [94, 5, 1])[0],
                client=Client(random.choice(["codex", "curl", "openai-python", "browser"])),
            )[0]
            for _ in range(500)
        ]
        server.backlog.done.clear()
        with closing(server.keeper):
            for number in range(each):
                server.now = first + life * (setup + number / each)
                kind = random.choice(kinds)
                server.ledger.enter(
                    replace(kind, id=f"cmpl-{random.randbytes(12).hex()}", ended_at=server.now)
                )
                if number % 20 == 0:
                    server.serve(model=model)  # moves the counters, for the charts
                    server.sample()
                if number % 5000 == 0:
                    server.save()
            server.save()


def median_seconds(action: Callable[..., object], *arguments: Any, **options: Any) -> float:
    seconds = []
    for _ in range(TRIALS):
        started = time.perf_counter()
        action(*arguments, **options)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


@main.command()
@model_option
@click.option("--requests", default=1_000_000, show_default=True)
@click.option("--file", type=click.Path(path_type=Path), help="Keep the history here, and fill it only once.")
@click.pass_obj
def large(path: Path, model: str, requests: int, file: Path | None) -> None:
    """Reports, listings and the live page, on a large history. It needs chromium and chromedriver."""
    path = file or path
    if not path.exists():
        fill(path, model, requests)
    print(f"the file has {path.stat().st_size / 1e6:,.0f} MB")
    for by in ("day", "setup", "depth", "batch", "client"):
        command = [sys.executable, "-P", "-m", "tokometer", "report", str(path), "--by", by]
        seconds = median_seconds(subprocess.run, command, check=True, capture_output=True)
        print(f"tokometer report --by {by}, start to end: {seconds:.2f} s")
    with ExitStack() as stack:
        server = stack.enter_context(serving(model, path))
        for query in (
            "",
            "?order=slowest",
            "?outcome=refused",
            "/report",
            f"/series?last={FILLED_DAYS * DAY}",
        ):
            seconds = median_seconds(server.get, f"/v1/history{query}")
            print(f"GET /v1/history{query}: {seconds:.3f} s")
        page = stack.enter_context(chromium(stack.enter_context(tempfile.TemporaryDirectory())))
        for name in ("2m", "24h", "30d"):
            seconds = statistics.median(
                page_seconds(page, f"{server.url}/?range={name}") for _ in range(TRIALS)
            )
            print(f"the live page over {name}, until all is drawn: {seconds:.2f} s")


def page_seconds(page: Page, url: str) -> float:
    page.open("about:blank")
    page.open(url)
    milliseconds: float = page.driver.execute_async_script(UNTIL_DRAWN)
    return milliseconds / 1000


@main.command()
@model_option
@click.pass_obj
def slowdown(path: Path, model: str) -> None:
    """Three setups in turn. The second is as fast as the first but gets longer prompts; the third is not."""
    for options, prompts in (
        ({"threads": 2}, [40] * 12 + [700] * 6),
        ({"threads": 2, "max_batch": 31}, [40] * 3 + [700] * 6 + [3000] * 6),
        ({"threads": 1, "max_batch": 31}, [40] * 6 + [700] * 6),
    ):
        with serving(model, path, **options) as server:
            for prompt in random.sample(prompts, len(prompts)):
                server.ask(prompt, 48)
    subprocess.run([sys.executable, "-P", "-m", "tokometer", "report", path, "--by", "setup"], check=True)


@main.command()
@model_option
@click.option("--prompt", default=100, show_default=True)
@click.option("--output", default=60, show_default=True)
@click.option("--slo-token-gap", "gap", default=0.1, show_default=True)
@click.option("--max-batch", default=32, show_default=True)
@click.pass_obj
def users(path: Path, model: str, prompt: int, output: int, gap: float, max_batch: int) -> None:
    """The estimate of users from light traffic, against the most that meet the objectives under load."""
    with serving(model, path, slo_ttft=SLO_TTFT, slo_token_gap=gap, max_batch=max_batch) as server:
        for light in (1, 2):
            server.load(light, prompt, output, requests=4)
        [capacity] = server.report()["capacity"]
        print(f"from 1 and 2 users, the estimate is {capacity['users']}, limited by {capacity['limit']}")

        def meets(count: int) -> bool:
            timings = server.load(count, prompt, output, requests=2)
            first_token = statistics.fmean(each["queue_ms"] + each["prompt_ms"] for each in timings) / 1000
            mean_gap = statistics.fmean(1 / each["predicted_per_second"] for each in timings)
            print(f"{count} users: first token {first_token:.2f} s, gap {mean_gap:.3f} s", flush=True)
            return first_token <= SLO_TTFT and mean_gap <= gap

        fit = 0
        too_many = 2 * capacity["users"] + 2
        while too_many - fit > 1:
            middle = (fit + too_many) // 2
            fit, too_many = (middle, too_many) if meets(middle) else (fit, middle)
        print(
            f"{fit} users meet the objectives; the estimate is now {server.report()['capacity'][0]['users']}"
        )


if __name__ == "__main__":
    main()
