"""What the front reads of a model."""

import asyncio

import pytest
import torch

from tests.support.checkpoints import END, byte_tokenizer, random_model, save
from tokometer.generation import Generation
from tokometer.serving.model import ModelReader
from tokometer.settings import EngineSettings, Settings


@pytest.mark.parametrize("padding", [-1, 0, 70])
def test_a_grammar_fits_a_model_with_more_or_fewer_tokens_than_its_tokenizer(tmp_path, padding):
    tokenizer = byte_tokenizer()
    size = len(tokenizer) + padding
    model = ModelReader(Settings()).read("model", save(random_model(vocab_size=size), tmp_path))
    state = model.engine_config.grammars.start("start: /[ab]/")
    for allowed in (tokenizer.encode("ab"), [END]):
        logits = torch.zeros(size)
        state.mask(logits)
        assert logits.isfinite().nonzero().flatten().tolist() == allowed
        state.advance(allowed[0])


def test_the_fingerprint_follows_the_weight_format(tiny_folder):
    def fingerprint(quantize):
        settings = Settings(engine=EngineSettings(quantize=quantize))
        preparer = ModelReader(settings).read("model", tiny_folder).preparer
        return asyncio.run(
            preparer.run(0, lambda thread: preparer.prepare(thread, Generation(["a"]), 9))
        ).fingerprint

    assert fingerprint("int8") == fingerprint("int8") != fingerprint("int4")
