"""SmolVLM's answers to pictures against transformers' own, and what encoding costs a stream beside it."""

import base64
import threading
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import httpx
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.image_utils import load_image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tokometer.client.local import local_server
from tokometer.client.stream import chunks
from tokometer.models.hub import locate

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this picture."}
REPLY_TOKENS = 40
TILE_TOKENS = 64


class Reference:
    def __init__(self) -> None:
        folder = locate(MODEL)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        tiles = Idefics3ImageProcessorPil.from_pretrained(folder)
        self._processor = Idefics3Processor(tiles, self._tokenizer, image_seq_len=TILE_TOKENS)
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def answer(self, picture: Path) -> str:
        chat = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = self._processor(text=[text], images=[[load_image(str(picture))]], return_tensors="pt")
        tokens = self._model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
        return self._tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def ask(http: httpx.Client, picture: Path, *later: dict[str, str]) -> dict[str, Any]:
    image = {"type": "image_url", "image_url": {"url": base64.b64encode(picture.read_bytes()).decode()}}
    body = {"messages": [{"role": "user", "content": [image, QUESTION]}, *later], "temperature": 0}
    return (
        http.post("/v1/chat/completions", json=body | {"max_tokens": REPLY_TOKENS}).raise_for_status().json()
    )


def longest_gap_beside(http: httpx.Client, picture: Path) -> float:
    asking = threading.Thread(target=ask, args=(http, picture))
    times = []
    for _ in chunks(http, "/v1/completions", {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}):
        times.append(time.perf_counter())
        if len(times) == 1:
            asking.start()
        elif not asking.is_alive():
            break
    return max(later - earlier for earlier, later in pairwise(times))


@click.command()
@click.argument("pictures", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--max-image-tokens", type=int, help="With it, transformers is not asked.")
def main(pictures: tuple[Path, ...], max_image_tokens: int | None) -> None:
    reference = None if max_image_tokens else Reference()
    options = {"max_image_tokens": max_image_tokens}
    with local_server(MODEL, options) as (url, _), httpx.Client(base_url=url, timeout=None) as http:
        for picture in pictures:
            started = time.perf_counter()
            first = ask(http, picture)
            seconds = time.perf_counter() - started
            reply = first["choices"][0]["message"]
            second = ask(http, picture, reply, {"role": "user", "content": "And its colours?"})
            click.echo(f"{picture.name}: {first['usage']['prompt_tokens']} tokens, {reply['content']!r}")
            prefills = [turn["timings"]["prompt_ms"] / 1000 for turn in (first, second)]
            click.echo(
                f"  {seconds:.1f} s; prefill {prefills[0]:.1f} s, and {prefills[1]:.2f} s in the next turn"
            )
            if reference:
                started = time.perf_counter()
                theirs = reference.answer(picture).strip()
                verdict = "the same answer" if theirs == reply["content"].strip() else repr(theirs)
                click.echo(f"  transformers: {time.perf_counter() - started:.1f} s, {verdict}")
    with local_server(MODEL, options) as (url, _), httpx.Client(base_url=url, timeout=None) as http:
        click.echo(
            f"A stream's longest gap beside {pictures[0].name}: {longest_gap_beside(http, pictures[0]):.2f} s"
        )


if __name__ == "__main__":
    main()
