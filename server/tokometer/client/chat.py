"""A small chat in the terminal."""

import re
import sys
from contextlib import closing, suppress
from typing import Any

import click
import httpx

from .stream import chunks

with suppress(ImportError):
    import readline  # noqa: F401 (importing it gives input() a history and editing keys)

# A model could otherwise drive the terminal with escape sequences.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def describe(timings: dict[str, Any]) -> str:
    return (
        "[prompt {prompt_n} tokens at {prompt_per_second:.1f} tok/s, {cache_n} cached; "
        "reply {predicted_n} tokens at {predicted_per_second:.1f} tok/s; queue {queue_ms:.0f} ms]"
    ).format_map(timings)


def show_reply(http: httpx.Client, body: dict[str, Any]) -> str:
    """Print a reply as it comes, and return its text. Ctrl-C stops it."""
    text = ""
    has_reasoned = False
    timings = None
    with suppress(KeyboardInterrupt), closing(chunks(http, "/v1/chat/completions", body)) as stream:
        for chunk in stream:
            timings = chunk.get("timings")
            for delta in (choice["delta"] for choice in chunk["choices"]):
                if thought := delta.get("reasoning_content"):
                    has_reasoned = True
                    click.secho(CONTROL.sub("", thought), dim=True, nl=False)
                if piece := delta.get("content"):
                    if has_reasoned and not text:
                        click.echo("\n")  # a blank line between the reasoning and the answer
                    click.echo(CONTROL.sub("", piece), nl=False)
                    text += piece
    click.secho(f"\n{describe(timings)}\n" if timings else "\n", dim=True)
    return text


def converse(http: httpx.Client, model: str, system: str | None) -> None:
    start = [{"role": "system", "content": system}] if system else []
    messages = start
    click.secho(f"{model}. /clear starts again, Ctrl-C stops a reply, Ctrl-D leaves.", dim=True)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            line = line.encode(errors="replace").decode()  # erasing "é" in some terminals leaves half of it
            if line == "/clear":
                messages = start
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    reply = show_reply(http, {"model": model, "messages": asked})
                    messages = [*asked, {"role": "assistant", "content": reply}]
                except click.ClickException as error:
                    error.show()
