"""Inputs that are cheap to send and costly to serve, and a client that sends them. Loopback only."""

import asyncio
import json
import multiprocessing
import random
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

MB = 1_000_000
WRITE_BYTES = 256 << 10
LETTER_A = 81  # in SmolLM2's vocabulary
Json = dict[str, Any]


@dataclass(frozen=True)
class Heavy:
    """`body` takes a factor on the usual size. Its clients wait for the reply, leave, or never finish."""

    name: str
    body: Callable[[int], Json | bytes]
    path: str = "/v1/completions"
    clients: int = 1
    manner: Literal["wait", "leave", "unfinished"] = "wait"

    @property
    def generates(self) -> bool:
        return self.path != "/tokenize"


def completion(**fields: Any) -> Json:
    return {"prompt": "Once upon a time", "max_tokens": 200} | fields


def constrained(schema: Json, n: int) -> Json:
    return completion(n=n, response_format={"type": "json_schema", "schema": schema})


def long_prompt(size: int) -> Json:
    return completion(prompt=random.choices(range(1000, 30000), k=6000 * size), max_tokens=1)


def many_choices(size: int) -> Json:
    return completion(n=128, max_tokens=200 * size, ignore_eos=True)


def slow_pattern(size: int) -> Json:
    return constrained({"type": "string", "pattern": "(?i)" + r"[\s\S]" * 100 * size}, n=128)


def many_properties(size: int) -> Json:
    names = [f"p{number}" for number in range(3500 * size)]
    properties = {name: {"type": "string"} for name in names}
    return constrained({"type": "object", "properties": properties, "required": names}, n=32)


def many_schemas(size: int) -> Json:
    """As strict tools would be, which SmolLM2 does not take."""
    properties = {f"argument_{number}": {"type": "string", "maxLength": 99} for number in range(10)}
    arguments = {"type": "object", "properties": properties, "required": list(properties)}
    calls = [{"type": "object", "properties": {f"tool_{number}": arguments}} for number in range(8 * size)]
    return constrained({"anyOf": calls}, n=1)


def alike_stops(size: int) -> Json:
    stops = ["a" * 1022 + f"{number:02}" for number in range(64)]
    return completion(stop=stops, logit_bias={LETTER_A: 100}, max_tokens=1500 * size, ignore_eos=True)


def many_logprobs(size: int) -> Json:
    messages = [{"role": "user", "content": "Tell a story."}]
    return {"messages": messages, "n": 128, "max_tokens": 200 * size, "top_logprobs": 20, "ignore_eos": True}


def nested_lists(size: int) -> bytes:
    nest = b"[" * 50 + b"]" * 50 + b","
    return b'{"prompt": "Hi", "unknown": [%s0]}' % (nest * (8 * MB * size // len(nest)))


def long_text(size: int) -> Json:
    return {"prompt": "word " * 50_000 * size}


def filler(size: int) -> bytes:
    return b" " * 8 * MB * size


HEAVY = (
    Heavy("a 6,000-token prompt", long_prompt),
    Heavy("128 choices", many_choices),
    Heavy("128 choices under a slow pattern", slow_pattern),
    Heavy("32 choices under 3,500 required properties", many_properties),
    Heavy("over 4 KiB of schemas", many_schemas),
    Heavy("64 long stop strings that begin alike", alike_stops),
    Heavy("128 choices with 20 log-probabilities", many_logprobs, "/v1/chat/completions"),
    Heavy("8 MB of nested lists", nested_lists),
    Heavy("100 abandoned /tokenize calls of 250 KB", long_text, "/tokenize", 100, "leave"),
    Heavy("150 unfinished bodies of 8 MB", filler, clients=150, manner="unfinished"),
)


def encode(path: str, body: Json | bytes) -> bytes:
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(payload)}"
    return f"{head}\r\n\r\n".encode() + payload


async def write_slowly(writer: asyncio.StreamWriter, request: memoryview) -> None:
    """In pieces, so that the transport holds no copy of it."""
    with suppress(ConnectionError):
        for start in range(0, len(request), WRITE_BYTES):
            writer.write(request[start : start + WRITE_BYTES])
            await writer.drain()


async def send_bare(port: int, request: memoryview, seconds: float, leave: bool = False) -> int | str:
    """The status of a whole response, or "left" if there is none in time."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writing = asyncio.create_task(write_slowly(writer, request))
    status: int | str = "left"
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                if leave:
                    await writing
                else:
                    status = await read_response(reader)
    finally:
        writing.cancel()
        writer.close()
    return status


async def read_response(reader: asyncio.StreamReader) -> int | str:
    try:
        status = int((await reader.readuntil(b"\r\n")).split()[1])
        while status == 200 and await reader.read(MB):
            pass
    except (ConnectionError, asyncio.IncompleteReadError):
        return "cut off"
    return status


async def send_heavy(
    port: int, heavy: Heavy, seconds: float, size: int = 1, crowd: int = 1
) -> Counter[int | str]:
    """Send it at `size` times its size, from `crowd` times its clients. They all leave after `seconds`."""
    sends = []
    for _ in range(crowd):
        request = memoryview(encode(heavy.path, heavy.body(size)))
        if heavy.manner == "unfinished":
            request = request[:-1]
        sends += [send_bare(port, request, seconds, heavy.manner == "leave") for _ in range(heavy.clients)]
    return Counter(await asyncio.gather(*sends))


def run_heavy(port: int, heavy: Heavy, seconds: float, size: int = 1, crowd: int = 1) -> Counter[int | str]:
    return asyncio.run(send_heavy(port, heavy, seconds, size, crowd))


def sending_process() -> ProcessPoolExecutor:
    """For `run_heavy`, which would otherwise slow the clients that are being watched."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
