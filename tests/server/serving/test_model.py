"""What the front reads of a model."""

import pytest
import torch

from tests.support.checkpoints import END, byte_tokenizer, random_model, save
from tokometer.serving.model import ModelReader
from tokometer.settings import Settings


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
