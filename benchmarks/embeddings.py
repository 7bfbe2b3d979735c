"""Embeddings over HTTP, against sentence-transformers in this process. It needs that package."""

import base64
import random
import re
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import httpx
import numpy as np
from sentence_transformers import SentenceTransformer

from tokometer.client.local import local_server
from tokometer.models.hub import locate

DOCS = Path(__file__).parents[1] / "docs"
TEXTS = 256
WORDS = (4, 8, 16, 32, 64, 128)  # each text has one of these lengths
CALL_SIZES = (TEXTS, 32, 1)  # texts in one call
PEER_BATCHES = (4, 8, 16, 32)  # it sorts a call's texts by length, so smaller batches have less padding
REST_SECONDS = 0.3  # the threads of the one before stop spinning

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts() -> list[str]:
    """Runs of words from this project's docs."""
    words = re.findall(r"[A-Za-z']+[,.]?", " ".join(page.read_text() for page in sorted(DOCS.glob("*.md"))))
    draw = random.Random(0)
    starts = draw.choices(range(len(words) - max(WORDS)), k=TEXTS)
    return [" ".join(words[start : start + draw.choice(WORDS)]) for start in starts]


def over_http(http: httpx.Client, texts: list[str]) -> np.ndarray:
    """In base64, as OpenAI's SDK asks for them."""
    body = {"input": texts, "encoding_format": "base64", "truncate": True}
    entries = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in entries])


def seconds_for(embed: Embed, texts: list[str], call_size: int) -> float:
    time.sleep(REST_SECONDS)
    started = time.perf_counter()
    for start in range(0, len(texts), call_size):
        embed(texts[start : start + call_size])
    return time.perf_counter() - started


def least_cosine(ours: np.ndarray, theirs: np.ndarray) -> float:
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(1) / lengths).min())


@click.command()
@click.argument("model", default="sentence-transformers/all-MiniLM-L6-v2")
@click.option("--rounds", default=5, show_default=True)
@click.option("--quantize", multiple=True, default=["int8"], show_default=True)
def main(model: str, rounds: int, quantize: tuple[str, ...]) -> None:
    """The contenders take turns. A ratio is the median over the rounds, each against its fastest peer."""
    texts = mixed_texts()
    peer = SentenceTransformer(str(locate(model)), device="cpu")
    theirs = peer.encode(texts)
    lengths = [len(tokens) for tokens in peer.tokenizer(texts)["input_ids"]]
    click.echo(f"{TEXTS} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")

    with ExitStack() as stack:
        servers: dict[str, Embed] = {}
        for format in (None, *quantize):
            url, _ = stack.enter_context(local_server(model, {"quantize": format}))
            http = stack.enter_context(httpx.Client(base_url=url, timeout=None, trust_env=False))
            servers[format or "as stored"] = partial(over_http, http)
        for name, embed in servers.items():
            click.echo(f"{name}: least cosine {least_cosine(embed(texts), theirs):.6f}")

        for call_size in CALL_SIZES:
            batches = {min(size, call_size) for size in PEER_BATCHES}
            peers = [partial(peer.encode, batch_size=size) for size in batches]
            peer_seconds = []
            ratios: dict[str, list[float]] = {name: [] for name in servers}
            for _ in range(rounds):
                peer_seconds.append(min(seconds_for(embed, texts, call_size) for embed in peers))
                for name, embed in servers.items():
                    ratios[name].append(peer_seconds[-1] / seconds_for(embed, texts, call_size))
            peer_speed = TEXTS / statistics.median(peer_seconds)
            click.echo(f"{call_size} texts a call: the peer does {peer_speed:.0f} a second")
            for name, own in ratios.items():
                click.echo(f"  {name}: {statistics.median(own):.2f} times ({min(own):.2f} to {max(own):.2f})")


if __name__ == "__main__":
    main()
