"""Mean KL divergence from transformers in fp32, over 512 tokens of four topics of Python's own help."""

from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import click
import torch
from transformers import AutoModelForCausalLM

from tokometer.engine.hardware import usable_cores
from tokometer.engine.runner import Runner
from tokometer.engine.sequence import Chunk, Sequence, pages_for
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.config import CacheSizes, DecoderConfig
from tokometer.models.formats import open_weights
from tokometer.models.hub import locate
from tokometer.models.loader import Loader
from tokometer.settings import DEFAULT_MODEL
from tokometer_kernels.interface import CacheFormat, Quantization
from tokometer_kernels.select import select_kernels

TOPICS = ("execmodel", "objects", "naming", "import")
TOKENS = 512
FORMATS: dict[str, Quantization | None] = {"16-bit": None, "int8": "int8", "int4": "int4"}


def logprobs(runner: Runner, tokens: list[int]) -> torch.Tensor:
    sequence = Sequence(0, tokens, pages=list(range(pages_for(len(tokens)))), saves={len(tokens): 0})
    return runner.run([Chunk(sequence, 0, tokens, [], decoding=False)], [len(tokens)]).log_softmax(-1)


def report(
    name: str,
    path: Path,
    quantize: Quantization | None,
    texts: list[list[int]],
    expected: torch.Tensor,
    kv_cache: CacheFormat = "16-bit",
) -> None:
    config = read_checkpoint(path).config
    if not isinstance(config, DecoderConfig):
        raise click.ClickException("this model runs on transformers' own forward pass")
    config = replace(config, cache_format=kv_cache)
    decoder = Loader(config, open_weights(path, config), select_kernels(usable_cores()), quantize).decoder()
    runner = Runner(decoder, CacheSizes(pages_for(TOKENS), state_slots=1), max_rows=TOKENS, max_sequences=1)
    ours = torch.cat([logprobs(runner, text) for text in texts])
    divergence = (expected.exp() * (expected - ours)).sum(-1).mean()
    same = (expected.argmax(-1) == ours.argmax(-1)).float().mean()
    megabytes = decoder.weight_bytes / 1e6
    print(f"{name:7} {megabytes:6.0f} MB  KL {divergence:.6f}  same top token {same:.1%}")


@click.command(help=__doc__)
@click.argument("model", default=DEFAULT_MODEL)
@click.option(
    "--format",
    "formats",
    type=click.Choice(FORMATS),
    multiple=True,
    help="Default: all, or none with --file.",
)
@click.option("--file", "files", multiple=True, help="A quantised copy of MODEL, such as a GGUF file.")
@click.option("--kv-cache", type=click.Choice(["16-bit", "int8"]), default="16-bit")
def main(model: str, formats: tuple[str, ...], files: tuple[str, ...], kv_cache: CacheFormat) -> None:
    checkpoint = read_checkpoint(locate(model))
    texts = [checkpoint.tokenizer.encode(topics[topic], verbose=False)[:TOKENS] for topic in TOPICS]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32)
        expected = torch.cat([reference(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts])
    del reference
    for name in formats if formats or files else FORMATS:
        report(name, checkpoint.path, FORMATS[name], texts, expected, kv_cache)
    for name in files:
        report(name, locate(name), None, texts, expected, kv_cache)


if __name__ == "__main__":
    main()
