"""Embedders and images on the CUDA back end, against transformers."""

import pytest
import torch

from tests.support.embedders import (
    ServedPooler,
    final_states,
    framing_tokenizer,
    random_network,
    save_embedder,
)
from tests.support.multimodal import Gemma, Qwen, ServedVision, assert_matches, picture
from tokometer_kernels.cuda.backend import CudaKernels


@pytest.mark.parametrize(
    ("model_type", "shape"), [("bert", {}), ("qwen3", {"num_key_value_heads": 1, "head_dim": 16})]
)
def test_an_embedder_warms_up_and_matches_transformers(kernels, tmp_path, model_type, shape):
    model = random_network(
        model_type, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=16, **shape
    )
    folder = save_embedder(model, tmp_path, {"pooling_mode": "lasttoken"})
    served = ServedPooler(folder, kernels=kernels, pages=4, max_batch=2, prefill_chunk=16)
    served.engine.warm_up()
    texts = ["one text", "two"]
    theirs = torch.stack([states[-1] for states in final_states(model, framing_tokenizer(), texts)])
    assert torch.cosine_similarity(served.vectors(texts), theirs).min() > 0.999


@pytest.mark.parametrize("family", [Qwen, Gemma])
def test_an_image_matches_transformers(kernels, tmp_path, family):
    reference = family(tmp_path)
    served = ServedVision(tmp_path, kernels=CudaKernels(kernels.gpu, torch.float16))
    bench = served.bench(pages=8, max_batch=1, state_slots=4 * (family is Qwen), graphs=False)
    assert_matches(reference, served, bench, [picture(24, 16), "?"], tolerance=0.1, reply_tokens=2)
