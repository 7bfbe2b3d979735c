"""Mixed and heavy clients, hang-ups, engine kills, few descriptors and a log reader that stalls.

All on loopback. Then it checks that the books add up.
"""

import asyncio
import itertools
import json
import random
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Executor
from functools import partial
from typing import IO, Any, Literal

import click
import httpx
import psutil
from heavy import HEAVY, encode, run_heavy, send_bare, sending_process
from probes import engines, own_bytes

WORDS = ("river", "stone", "light", "north", "glass", "winter", "market", "signal", "garden", "engine")
COUNTERS = ("prompt_tokens", "cached_prompt_tokens", "completion_tokens", "decode_tokens")
SECONDS = ("queue_seconds", "prefill_seconds", "decode_seconds")
OUTCOMES = ("completed", "aborted", "failed", "refused")
PATIENCE = 300  # a request that takes longer has hung
BURST = 1000
DESCRIPTORS = 256  # the server's limit
IDLE_CONNECTIONS = 400
HEAVY_SECONDS = 10  # until the heavy clients leave
HEAVY_PAUSE_SECONDS = 5
MEMORY_READINGS = 10  # a second apart
LOG_STALL_SECONDS = 60  # and then it is read for as long
FLOOD = 30_000  # refusals, whose lines are more than the log's buffer holds


def random_request(draw: random.Random) -> tuple[str, dict[str, Any]]:
    # A few openings, so that some prefixes are shared.
    text = draw.choice(WORDS) * 30 + " ".join(draw.choices(WORDS, k=draw.randrange(200))) + ". Tell a story."
    messages, limit = [{"role": "user", "content": text}], draw.randrange(1, 120)
    requests: list[tuple[str, dict[str, Any]]] = [
        (
            "/v1/chat/completions",
            {"messages": messages, "max_tokens": limit, "n": draw.choice([1, 1, 2])},
        ),
        (
            "/v1/chat/completions",
            {"messages": messages, "max_tokens": limit, "response_format": {"type": "json_object"}},
        ),
        ("/v1/completions", {"prompt": text, "max_tokens": limit, "stop": ["story"], "logprobs": 2}),
        ("/v1/completions", {"prompt": text * draw.choice([1, 1, 1, 200]), "max_tokens": limit}),
        ("/v1/messages", {"messages": messages, "max_tokens": limit}),
        ("/v1/responses", {"input": messages, "max_output_tokens": limit}),
        ("/api/chat", {"messages": messages, "options": {"num_predict": limit}}),
    ]
    path, body = draw.choice(requests)
    return path, body | {"stream": draw.random() < 0.5}


class LogReader:
    """Reads the server's log on a thread, but only while `reading` is set."""

    def __init__(self, pipe: IO[str]) -> None:
        self.lines: list[dict[str, Any]] = []
        self.reading = threading.Event()
        self.reading.set()
        self._thread = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._thread.start()

    def read_to_end(self) -> None:
        self.reading.set()
        self._thread.join()

    def said(self, start: str) -> list[str]:
        return [line["message"] for line in list(self.lines) if line["message"].startswith(start)]

    def _read(self, pipe: IO[str]) -> None:
        for line in pipe:
            self.lines.append(json.loads(line) if line.startswith("{") else {"message": line})
            self.reading.wait()


class Soak:
    def __init__(self, http: httpx.AsyncClient, front: psutil.Process, log: LogReader) -> None:
        self.http = http
        self.front = front
        self.log = log
        self.port = http.base_url.port or 0
        self.heavy_statuses: Counter[int | str] = Counter()
        self.sent = 0
        self.ids: list[str] = []
        self.statuses: Counter[int | str] = Counter()
        self.memory: list[tuple[int, int]] = []
        self.slowest_scrape = {"kept": 0.0, "new": 0.0}

    async def send(self, path: str, body: dict[str, Any], patience: float = PATIENCE) -> int | str:
        async def count(event: str, _: object) -> None:
            self.sent += event == "http11.send_request_body.complete"

        status: int | str = "hung" if patience == PATIENCE else "left"
        try:
            async with (
                asyncio.timeout(patience),
                self.http.stream("POST", path, json=body, extensions={"trace": count}) as response,
            ):
                self.ids.append(response.headers["x-request-id"])
                await response.aread()
                status = response.status_code
        except TimeoutError:
            pass
        except httpx.TransportError as error:
            print(f"{path} was cut off: {error!r}")
            status = "cut off"
        self.statuses[status] += 1
        return status

    async def client(self, seed: int, deadline: float) -> None:
        draw = random.Random(seed)
        while time.monotonic() < deadline:
            patience = draw.uniform(0.5, 15) if draw.random() < 0.2 else PATIENCE
            if await self.send(*random_request(draw), patience) in (429, 503):
                await asyncio.sleep(1)

    async def scrape(self, deadline: float, connection: Literal["kept", "new"]) -> None:
        headers = {"Connection": "keep-alive" if connection == "kept" else "close"}
        async with httpx.AsyncClient(base_url=self.http.base_url, timeout=None, trust_env=False) as http:
            while (now := time.monotonic()) < deadline:
                (await http.get("/metrics", headers=headers)).raise_for_status()
                self.slowest_scrape[connection] = max(self.slowest_scrape[connection], time.monotonic() - now)
                await asyncio.sleep(1)

    async def stall_log(self, deadline: float) -> None:
        while time.monotonic() + 2 * LOG_STALL_SECONDS < deadline:
            self.log.reading.clear()
            await asyncio.sleep(LOG_STALL_SECONDS)
            self.log.reading.set()
            await asyncio.sleep(LOG_STALL_SECONDS)

    async def make_trouble(self, sender: Executor, deadline: float, kill_every: float) -> None:
        """One heavy input after another. Between two of them, the engine may be killed.

        What the allocator holds depends on the last input, so memory is always read after the same one.
        """
        next_kill = time.monotonic() + kill_every
        for heavy in itertools.cycle(HEAVY):
            statuses = await asyncio.wrap_future(sender.submit(run_heavy, self.port, heavy, HEAVY_SECONDS))
            self.heavy_statuses += statuses
            if heavy.generates:
                self.sent += statuses.total()
            await self.hold_idle_connections()
            [engine] = engines(self.front)
            if heavy is HEAVY[-1]:
                await self.read_memory(engine)
            if time.monotonic() > deadline:
                return
            if time.monotonic() > next_kill:
                next_kill += kill_every
                engine.kill()

    async def read_memory(self, engine: psutil.Process) -> None:
        """The least of several readings, since the last input's bodies may still be draining."""
        front_bytes, engine_bytes = [], []
        for _ in range(MEMORY_READINGS):
            front_bytes.append(own_bytes(self.front))
            engine_bytes.append(own_bytes(engine))
            await asyncio.sleep(1)
        self.memory.append((min(front_bytes), min(engine_bytes)))

    async def hold_idle_connections(self) -> None:
        opened = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(IDLE_CONNECTIONS)]
        await asyncio.sleep(HEAVY_PAUSE_SECONDS)
        for _, writer in opened:
            writer.close()

    async def burst(self) -> Counter[int | str]:
        """Bare sockets, since a client's connection pool would be the bottleneck."""
        request = memoryview(encode("/v1/completions", {"prompt": "Hello", "max_tokens": 4}))
        self.sent += BURST
        return Counter(await asyncio.gather(*(send_bare(self.port, request, PATIENCE) for _ in range(BURST))))

    async def overflow_log(self) -> Counter[int | str]:
        self.log.reading.clear()
        request = memoryview(encode("/v1/completions", {}))
        self.sent += FLOOD
        statuses = Counter([await send_bare(self.port, request, PATIENCE) for _ in range(FLOOD)])
        self.log.reading.set()
        return statuses

    async def settle(self) -> dict[str, Any]:
        for _ in range(PATIENCE):
            await asyncio.sleep(1)
            stats: dict[str, Any] = (await self.http.get("/v1/stats")).json()
            if not stats["requests"]["active"] and (await self.http.get("/health")).is_success:
                break
        return stats


def metric(page: str, name: str) -> int:
    return round(
        sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(f"tokometer_{name}"))
    )


def verdicts(
    soak: Soak, stats: dict[str, Any], dropped: int, burst: Counter[int | str], flood: Counter[int | str]
) -> dict[str, bool]:
    log = soak.log.lines
    lines, totals = [line for line in log if "outcome" in line], stats["requests"]
    logged, outcomes = Counter(line["id"] for line in lines), Counter(line["outcome"] for line in lines)
    outcomes["refused"] += dropped  # only the flood's lines may be dropped
    sums = {
        name: sum(line.get(name, 0) for line in lines) - totals[f"{name}_total"]
        for name in COUNTERS + SECONDS
    }
    return {
        "one line for each request, or it is counted as dropped": len(lines)
        == len(logged)
        == soak.sent - dropped
        and all(logged[id] == 1 for id in soak.ids),
        "one outcome for each line": all(outcomes[outcome] == totals[outcome] for outcome in OUTCOMES),
        "the lines sum to the counters": all(
            abs(difference) < len(lines) * 1e-6 for difference in sums.values()
        ),
        "no page leaks": stats["kv"]["used_pages"] == totals["active"] == 0,
        "no request hangs": not soak.statuses["hung"],
        "the burst is served or refused": set(burst) <= {200, 429},
        "no request is cut off": not (soak.statuses + soak.heavy_statuses)["cut off"],
        "an unread log drops lines, and blocks nothing": dropped > 0 and set(flood) == {400},
        "the descriptor limit was reached": bool(soak.log.said("Out of file descriptors")),
        "no traceback": not any("Traceback" in line["message"] for line in log),
        "memory is flat after warm-up": len(soak.memory) > 1
        and all(max(series) < 1.05 * series[0] for series in zip(*soak.memory, strict=True)),
    }


async def run(
    server: subprocess.Popen[str], log: LogReader, minutes: float, clients: int, kill_every: float
) -> bool:
    while not log.said("Ready"):
        if server.poll() is not None:
            raise click.ClickException("".join(log.said("")))
        await asyncio.sleep(0.5)
    url = log.said("Listening on ")[0].removeprefix("Listening on ")
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        soak = Soak(http, psutil.Process(server.pid), log)
        deadline = time.monotonic() + minutes * 60
        with sending_process() as sender:
            await asyncio.gather(
                soak.scrape(deadline, "kept"),
                soak.scrape(deadline, "new"),
                soak.stall_log(deadline),
                soak.make_trouble(sender, deadline, kill_every),
                *(soak.client(seed, deadline) for seed in range(clients)),
            )
        await soak.settle()
        burst = await soak.burst()
        await soak.settle()
        flood = await soak.overflow_log()
        stats, metrics = await soak.settle(), (await http.get("/metrics")).text
    dropped = metric(metrics, "log_lines_dropped_total")
    print(
        "requests:",
        {name: stats["requests"][name] for name in OUTCOMES},
        "as clients saw them:",
        dict(soak.statuses),
    )
    print("heavy clients:", dict(soak.heavy_statuses))
    print({name: metric(metrics, f"{name}_total") for name in ("preemptions", "engine_restarts")})
    print(
        f"{dropped} lines dropped; warnings:",
        Counter(line["message"] for line in log.lines if line.get("level") == "WARNING"),
    )
    print(
        "front and engine MiB after each round of heavy inputs:", [(a >> 20, b >> 20) for a, b in soak.memory]
    )
    for connection, seconds in soak.slowest_scrape.items():
        print(f"slowest scrape on a {connection} connection: {seconds:.2f} s")
    print(f"burst of {BURST}: {dict(burst)}")
    results = verdicts(soak, stats, dropped, burst, flood)
    print(*(f"{'ok' if good else 'FAILED':6} {name}" for name, good in results.items()), sep="\n")
    return all(results.values())


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--minutes", default=20.0)
@click.option("--clients", default=64)
@click.option("--kill-every", default=300.0, help="Seconds between engine kills.")
def main(model: str, minutes: float, clients: int, kill_every: float) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * BURST, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    command = [
        sys.executable,
        "-m",
        "tokometer",
        "serve",
        model,
        "--port=0",
        "--log-format=json",
        "--kv-cache-tokens=3072",
        "--max-queue=128",  # or the descriptors would run out first
    ]
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=limit) as server:
        assert server.stderr
        log = LogReader(server.stderr)
        try:
            sys.exit(not asyncio.run(run(server, log, minutes, clients, kill_every)))
        finally:
            server.terminate()
            log.read_to_end()


if __name__ == "__main__":
    main()
