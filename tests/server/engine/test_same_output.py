"""On the compiled CPU kernels, a request's scores are the same, bit for bit, however it is computed."""

import random

import pytest

from tests.support.checkpoints import GPT_OSS, HYBRID_EXPERTS, random_model, save
from tests.support.engines import Bench, order
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.loader import Loader
from tokometer_kernels.select import select_kernels

PROMPT_TOKENS = 1100  # several of attention's blocks of keys, which threads may share out
CASES = {
    "dense": ("llama", {"intermediate_size": 600}, None),  # more inputs than one slice of a product
    "hybrid": ("qwen3_5_moe_text", HYBRID_EXPERTS, "int4"),
    "windows": ("gpt_oss", GPT_OSS | {"sliding_window": 300}, "int8"),
}


def load_for_threads(folder, quantize, threads):
    config = read_checkpoint(folder).config
    return Loader(config, open_weights(folder, config), select_kernels(threads), quantize).decoder()


def last_scores(bench, *orders):
    return [score for step in bench.run(*orders)[-1] for score in step.scores]


@pytest.mark.parametrize(("model_type", "shape", "quantize"), CASES.values(), ids=CASES)
def test_a_long_context_gives_the_same_scores_however_it_is_computed(model_type, shape, quantize, tmp_path):
    folder = save(random_model(model_type, max_position_embeddings=2048, **shape), tmp_path)
    model = load_for_threads(folder, quantize, threads=1)
    prompt = random.Random(0).choices([3, 4], k=PROMPT_TOKENS)
    guessable = {3: 50.0, 4: 50.0}  # so that there are drafts
    request = order(0, prompt, 20, temperature=0.7, seed=1, logprobs=5, logit_bias=guessable)
    others = [order(number, range(30 * number), 30) for number in (1, 2, 3)]

    alone = Bench(model)
    expected = last_scores(alone, request)
    assert len(expected) == 20

    assert last_scores(alone, request) == expected
    assert alone.cached_tokens > 0

    assert last_scores(Bench(model, prefill_chunk=77), *others, request) == expected
    assert last_scores(Bench(load_for_threads(folder, quantize, threads=16)), request) == expected

    drafting = Bench(model, speculate=True)
    assert last_scores(drafting, request) == expected
    assert any(report.step.drafted_tokens for report in drafting.reports if report.step)
