"""Models that run on transformers' forward pass, behind our scheduler."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import random_model, save
from tests.support.devices import ON_CPU
from tests.support.engines import Bench, load, order
from tests.support.quantized import Mxfp4, quantize
from tests.support.server import serving
from tests.survey.overrides import CASES as SURVEY_CASES
from tests.survey.sizes import WIDTH
from tests.survey.tiny import tiny_model
from tests.survey.trial import TOLERANCE, Outcome, SlowBench, largest_error, trial
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.fallback import Continuation
from tokometer.models.fallback_config import fallback_config
from tokometer.models.hub import locate

GPT2 = "openai-community/gpt2"
CASES = {
    "gpt2": ("gpt2", {}, "no forward pass of its own for gpt2"),
    "sliding": ("gemma2", {"sliding_window": 19, "head_dim": 12}, "gemma2"),
    "stateful": ("mamba", {}, "mamba"),
    "cacheless": ("openai-gpt", {}, "openai-gpt"),
    "activation": ("llama", {"hidden_act": "relu"}, "its activation is relu"),
}


@pytest.mark.parametrize("case", CASES)
def test_chunks_batches_and_preemption(tmp_path, case):
    model_type, overrides, reason = CASES[case]
    reference = random_model(model_type, **overrides)
    checkpoint, model = load(save(reference, tmp_path))
    assert reason in checkpoint.config.reason
    bench = Bench(model, pages=5, prefill_chunk=13, speculate=True)
    assert bench.divergence(reference, [list(range(30)), list(range(31))], 6) < 1e-5
    assert (bench.preemptions > 0, bench.cached_tokens) == (True, 0)


@pytest.mark.parametrize(
    ("case", "continuation"),
    [
        ("llama", Continuation.CHUNKS),
        ("gemma4_text+experts", Continuation.CHUNKS),  # its head sizes differ by layer
        ("bamba", Continuation.CHUNKS),  # it must be told its positions
        ("roberta", Continuation.CHUNKS),  # it must not be, and has fewer than its config says
        ("phi3+longrope", Continuation.CHUNKS),
        ("llama+stray-window", Continuation.CHUNKS),
        ("mistral3+whole", Continuation.CHUNKS),  # it has no class for text alone
        ("emu3", Continuation.CHUNKS),  # that class does not fit its files
        ("minimax_m3_vl_text", Continuation.CHUNKS),  # it caches an index too
        ("mamba", Continuation.TOKENS),
        ("recurrent_gemma", Continuation.RECOMPUTE),  # its state is in the module, which sequences share
        ("zamba2", Continuation.RECOMPUTE),
    ],
)
def test_each_kind_of_model_runs_rightly_in_its_fastest_way(tmp_path, case, continuation):
    model_type, overrides = SURVEY_CASES[case]
    assert trial(tiny_model(model_type, **overrides), tmp_path) == Outcome("right", continuation.value)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("xlnet", "xlnet is not a causal language model: later tokens change an earlier one's logits"),
        ("gemma4_assistant", "transformers cannot run gemma4_assistant on text alone: "),
    ],
)
def test_what_cannot_run_rightly_is_refused_at_the_start(tmp_path, model_type, cause):
    outcome = trial(tiny_model(model_type), tmp_path)
    assert outcome.kind == "refused"
    assert outcome.detail.startswith(cause)


def test_weights_that_are_not_numbers_are_refused_at_the_start(tmp_path):
    model = random_model("gpt2")
    model.transformer.ln_f.bias[0] = torch.nan
    with pytest.raises(StartupError, match="logits of this gpt2 model are not numbers"):
        load(save(model, tmp_path))


def test_tokens_that_the_head_leaves_out_are_never_sampled(tmp_path):
    reference = tiny_model("inkling2_loop_text")
    logits, _ = load(save(reference, tmp_path))[1].forward([20, 21], 0, None, 1)
    scored = reference.config.unpadded_vocab_size
    assert logits[0].isfinite().tolist() == [token < scored for token in range(reference.config.vocab_size)]


def test_latent_attention_is_budgeted_for_its_latents():
    config = fallback_config(AutoConfig.for_model("deepseek_v3"), "")
    assert config.kv_bytes_per_token == 61 * (512 + 64) * 4


def test_gpt_oss_in_mxfp4(tmp_path):
    square = {"intermediate_size": WIDTH}  # as published, so no shape shows a mistake
    path = save(tiny_model("gpt_oss", **square), tmp_path / "quantized")
    quantize(path, tmp_path / "twin", Mxfp4(gpt_oss=True), r"experts\.\w+_proj$")
    twin = AutoModelForCausalLM.from_pretrained(tmp_path / "twin", dtype=torch.float32)
    assert largest_error(SlowBench(path), twin) < TOLERANCE


def test_an_exception_in_the_model_ends_one_sequence(tmp_path):
    _, model = load(save(random_model("gpt2", max_position_embeddings=20), tmp_path))
    results = Bench(model).run(order(0, range(18), 9), order(1, range(5), 9))
    assert [steps[-1].finish for steps in results] == ["failed", "length"]


def test_a_missing_tensor_is_not_made_up(tmp_path):
    path = save(random_model("gpt2"), tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if "ln_f.weight" not in name}, path)
    with pytest.raises(StartupError, match=r"no tensor transformer\.ln_f\.weight"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["bert", "t5", "vit", "musicgen"])
def test_other_kinds_of_model_are_refused(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"{model_type} is not a causal language model"):
        read_checkpoint(tmp_path)


def test_gpt2_is_served_and_booked_with_a_warning():
    with serving(GPT2, env=ON_CPU) as server:
        assert "WARNING" in server.line("slow path")
        tokens = server.post("/tokenize", prompt="The capital of France is").json()["tokens"]
        reply = server.complete(tokens, max_tokens=8).json()
        assert (server.done(reply["id"])["generated"], server.requests("decode_tokens_total")) == (8, 7)
    reference = AutoModelForCausalLM.from_pretrained(locate(GPT2))
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=8, do_sample=False)[0, len(tokens) :]
    assert reply["choices"][0]["text"] == read_checkpoint(locate(GPT2)).tokenizer.decode(expected)
