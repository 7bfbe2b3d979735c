"""How many tokens a second the front can stream, behind a stand-in for a GPU's engine.

All but the engine's computing is real. MODEL gives the tokenizer and the template; its weights are not read.
The figures include each request's start and end. A front that falls behind puts several tokens into each
write, and some APIs then merge them into one event, so both ratios are shown.
"""

import json
import os
import selectors
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import httpx
import psutil
from probes import cpu_seconds
from stand_in import CONTEXT, reply

from tokometer.client.local import local_server
from tokometer.client.stream import connect

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Count the words of the dictionary."
MESSAGES = [{"role": "user", "content": PROMPT}]
WARM_UP_TOKENS = 16
READ_BYTES = 1 << 16
SILENT_SECONDS = 30
SITE_CUSTOMIZE = """
import sys
if "tokometer.engine.process" in sys.orig_argv:
    import stand_in
    stand_in.install({step_seconds})
"""


class Api(NamedTuple):
    path: str
    body: Callable[[int], Json]  # that asks for so many tokens
    text: Callable[[Json], str | None]  # that an event adds to the reply


APIS = {
    "chat": Api(
        "/v1/chat/completions",
        lambda tokens: {"messages": MESSAGES, "max_tokens": tokens},
        lambda event: event["choices"][0]["delta"].get("content"),
    ),
    "completions": Api(
        "/v1/completions",
        lambda tokens: {"prompt": PROMPT, "max_tokens": tokens},
        lambda event: event["choices"][0]["text"],
    ),
    "anthropic": Api(
        "/v1/messages",
        lambda tokens: {"messages": MESSAGES, "max_tokens": tokens},
        lambda event: event.get("delta", {}).get("text"),
    ),
    "responses": Api(
        "/v1/responses",
        lambda tokens: {"input": PROMPT, "max_output_tokens": tokens},
        lambda event: event.get("delta"),
    ),
    "ollama": Api(
        "/api/chat",
        lambda tokens: {"messages": MESSAGES, "options": {"num_predict": tokens}},
        lambda event: event["message"]["content"],
    ),
}


@contextmanager
def stand_in_server(model: str, streams: int, step_seconds: float) -> Iterator[tuple[str, int]]:
    """`tokometer serve`, whose engine process finds the stand-in as Python starts."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(SITE_CUSTOMIZE.format(step_seconds=step_seconds))
        paths = [folder, str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with local_server(model, {"max_batch": streams, "max_queue": streams}) as server:
            yield server


def request_bytes(url: httpx.URL, api: Api, tokens: int) -> bytes:
    body = json.dumps(api.body(tokens) | {"stream": True})
    head = [
        f"POST {api.path} HTTP/1.1",
        f"Host: {url.host}:{url.port}",
        "Content-Type: application/json",
        f"Content-Length: {len(body)}",
        "Connection: close",
    ]
    return "\r\n".join([*head, "", body]).encode()


def receive_all(url: httpx.URL, request: bytes, streams: int) -> list[bytearray]:
    """The raw responses. They are parsed later, so that the client takes little from the front's cores."""
    responses = [bytearray() for _ in range(streams)]
    with ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for response in responses:
            client = sockets.enter_context(socket.create_connection((url.host, url.port)))
            client.sendall(request)
            selector.register(client, selectors.EVENT_READ, (client, response))
        while selector.get_map():
            ready = selector.select(SILENT_SECONDS)
            check(bool(ready), "the server fell silent")
            for key, _ in ready:
                client, response = key.data
                if data := client.recv(READ_BYTES):
                    response += data
                else:
                    selector.unregister(client)
    return responses


def http_chunks(response: bytearray) -> list[bytearray]:
    """Each is one write of the front's."""
    check(response.startswith(b"HTTP/1.1 200"), f"a request was refused: {response.decode()}")
    chunks = []
    start = response.index(b"\r\n\r\n") + len(b"\r\n\r\n")
    while True:
        size_ends = response.index(b"\r\n", start)
        size = int(response[start:size_ends], 16)
        if not size:
            return chunks
        start = size_ends + len(b"\r\n")
        chunks.append(response[start : start + size])
        start += size + len(b"\r\n")


def events_in(chunks: list[bytearray]) -> list[Json]:
    lines = (line.removeprefix(b"data: ") for line in b"".join(chunks).splitlines())
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def check(condition: bool, complaint: str) -> None:
    if not condition:
        raise click.ClickException(complaint)


def counters(http: httpx.Client) -> tuple[int, int, int]:
    requests = http.get("/v1/stats").json()["requests"]
    return requests["completed"], requests["completion_tokens_total"], requests["decode_tokens_total"]


def measure(http: httpx.Client, front: psutil.Process, api: Api, streams: int, tokens: int) -> list[str]:
    """A row's figures, once every reply and the ledger have been checked."""
    expected = http.post("/detokenize", json={"tokens": list(reply(tokens))}).json()["content"]
    before = counters(http)
    cpu_before = cpu_seconds(front)
    started = time.perf_counter()
    responses = receive_all(http.base_url, request_bytes(http.base_url, api, tokens), streams)
    seconds = time.perf_counter() - started
    cpu = cpu_seconds(front) - cpu_before

    writes = 0
    text_events = 0
    for response in responses:
        chunks = http_chunks(response)
        events = events_in(chunks)
        texts = [text for event in events if (text := api.text(event))]
        check("".join(texts).strip() == expected.strip(), f"a reply of {api.path} has the wrong text")
        check(events[-1]["timings"]["predicted_n"] == tokens, f"a reply of {api.path} has the wrong count")
        writes += len(chunks)
        text_events += len(texts)
    total = streams * tokens
    booked = [after - earlier for after, earlier in zip(counters(http), before, strict=True)]
    check(booked == [streams, total, total - streams], f"the ledger disagrees with the client: {booked}")
    return [
        f"{total / seconds:,.0f}",
        f"{1e6 * cpu / total:.0f}",
        f"{total / text_events:.2f}",
        f"{total / writes:.2f}",
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", default=MODEL)
@click.option("--api", "names", type=click.Choice(list(APIS)), multiple=True, default=list(APIS))
@click.option("--streams", type=click.IntRange(min=1), default=64)
@click.option("--tokens", type=click.IntRange(1, CONTEXT // 2), default=1000, help="In each reply.")
@click.option("--step-ms", type=click.FloatRange(min=0), default=5.0, help="0 runs the engine flat out.")
def main(model: str, names: tuple[str, ...], streams: int, tokens: int, step_ms: float) -> None:
    with stand_in_server(model, streams, step_ms / 1000) as (url, pid), connect(url, None) as http:
        front = psutil.Process(pid)
        if step_ms:
            click.echo(f"The engine offers {1000 * streams / step_ms:,.0f} tokens a second.\n")
        click.echo("| API | tokens a second | front's CPU, µs a token | tokens an event | tokens a write |")
        click.echo("| --- | --- | --- | --- | --- |")
        for name in names:
            measure(http, front, APIS[name], streams, WARM_UP_TOKENS)
            click.echo(f"| {name} | {' | '.join(measure(http, front, APIS[name], streams, tokens))} |")


if __name__ == "__main__":
    main()
