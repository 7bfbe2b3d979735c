"""Measures what `watch --proxy` costs: python benchmarks/proxy.py

The engine is a stand-in that answers at once and then at a fixed pace, so that its own noise hides nothing.
Its streams have no usage unless asked, which is the proxy's most expensive case.
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import psutil
from probes import cpu_seconds, repeating, spread

from tokometer.client.local import await_url

CHAT = "/v1/chat/completions"
PAIRS = 200
PAUSE_SECONDS = 0.02  # between requests, so that the booking of one is not timed as part of the next
TOKEN_SECONDS = 0.02
STREAM_TOKENS = 1000
STREAMS = (1, 16)
ROUNDS = 5
IDLE_SECONDS = 20
MODELS = {"data": [{"id": "stand-in"}]}


def event(**fields: object) -> bytes:
    names = {
        "id": "chatcmpl-0123456789abcdef01234567",
        "object": "chat.completion.chunk",
        "model": "stand-in",
    }
    data = f"data: {json.dumps(names | fields)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not head.startswith(b"post"):
                body = json.dumps(MODELS).encode()
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
                continue
            length = int(head.partition(b"content-length:")[2].split()[0])
            request = json.loads(await reader.readexactly(length))
            await stream(writer, request)
    writer.close()


async def stream(writer: asyncio.StreamWriter, request: dict[str, int]) -> None:
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    asked = {"usage": None} if "stream_options" in request else {}
    for _ in range(request["max_tokens"]):
        writer.write(
            event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}], **asked)
        )
        await asyncio.sleep(TOKEN_SECONDS)
    writer.write(event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}], **asked))
    if asked:
        writer.write(
            event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": request["max_tokens"]})
        )
    writer.write(b"0\r\n\r\n")


def run_engine(listener: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    asyncio.run(serve())


@contextmanager
def stand_in() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        engine = multiprocessing.Process(target=run_engine, args=[listener], daemon=True)
        engine.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            engine.terminate()


@contextmanager
def proxy_of(engine: str) -> Iterator[tuple[str, psutil.Process]]:
    """With its history and its log, as a user runs it."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--proxy", "--port=0", "--log-format=json", f"--history={folder}/history.db"]
        command = [sys.executable, "-m", "tokometer_exporter", "watch", engine, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as watcher:
            assert watcher.stderr
            try:
                url = await_url(watcher.stderr)
                threading.Thread(target=watcher.stderr.readlines, daemon=True).start()
                yield url, psutil.Process(watcher.pid)
            finally:
                watcher.terminate()
                watcher.wait()


def first_token_ms(http: httpx.Client, url: str, tokens: int, prompt_bytes: int) -> float:
    """Reads the whole stream."""
    messages = [{"role": "user", "content": "word " * 200}] * max(1, prompt_bytes // 1000)
    body = json.dumps({"messages": messages, "max_tokens": tokens, "stream": True})
    start = time.perf_counter()
    with http.stream("POST", url + CHAT, content=body) as response:
        arrivals = [time.perf_counter() for line in response.iter_lines() if " word" in line]
    assert len(arrivals) == tokens
    return 1000 * (arrivals[0] - start)


def added_ms(http: httpx.Client, engine: str, proxy: str, prompt_bytes: int) -> list[float]:
    """In pairs. A client of the engine itself keeps its connection."""
    differences = []
    for _ in range(PAIRS):
        time.sleep(PAUSE_SECONDS)
        direct = first_token_ms(http, engine, 1, prompt_bytes)
        time.sleep(PAUSE_SECONDS)
        differences.append(first_token_ms(http, proxy, 1, prompt_bytes) - direct)
    return differences


def cpu_ms_a_token(http: httpx.Client, proxy: str, process: psutil.Process, streams: int) -> float:
    """All of the process's CPU time, over the tokens that passed meanwhile."""
    before = cpu_seconds(process)
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda _: first_token_ms(http, proxy, STREAM_TOKENS, 1000), range(streams)))
    return 1000 * (cpu_seconds(process) - before) / (streams * STREAM_TOKENS)


def idle_share(process: psutil.Process) -> float:
    before = cpu_seconds(process)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(process) - before) / IDLE_SECONDS


def main() -> None:
    with (
        stand_in() as engine,
        proxy_of(engine) as (proxy, process),
        httpx.Client(trust_env=False, timeout=60) as http,
        repeating(lambda: process.memory_info().rss, pause=0.5) as sizes,
    ):
        for prompt_bytes in (1000, 200_000):
            added = added_ms(http, engine, proxy, prompt_bytes)
            p95 = statistics.quantiles(added, n=20)[-1]
            print(f"first token, {prompt_bytes // 1000} KB of prompt: +{spread(added)} ms, p95 {p95:.2f}")
        print(f"CPU while idle: {idle_share(process):.2%} of a core")
        for streams in STREAMS:
            costs = sorted(cpu_ms_a_token(http, proxy, process, streams) for _ in range(ROUNDS))
            median = statistics.median(costs)
            print(f"CPU a token, {streams} at once: {median:.2f} ms ({costs[0]:.2f}-{costs[-1]:.2f})")
        counted = http.get(f"{proxy}/v1/stats").json()["requests"]["completion_tokens_total"]
        assert counted == 2 * PAIRS + ROUNDS * sum(STREAMS) * STREAM_TOKENS
    print(f"most resident memory: {max(sizes) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
