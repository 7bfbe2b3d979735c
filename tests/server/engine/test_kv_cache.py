"""--kv-cache, from the option to the memory that it saves."""

import pytest

from tests.support.checkpoints import random_model, save
from tests.support.devices import ON_CPU
from tests.support.server import serving, starting

TOKENS = 4096
HEAD_DIM = 64
HEADS_A_TOKEN = 2 * 2 * 2  # a key and a value, for two KV heads in two layers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model(head_dim=HEAD_DIM), tmp_path_factory.mktemp("model"))


def served(folder, *options):
    """The memory that is set aside, the bytes that a short request reads, and its first token's score."""
    with serving(folder, "--kv-cache-tokens", TOKENS, "--speculate", "off", *options, env=ON_CPU) as server:
        reply = server.post(
            "/v1/completions", prompt=list(range(40)), max_tokens=1, temperature=0, logprobs=1
        )
        [score] = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        metrics = server.metrics()
        return (
            metrics["tokometer_model_reserved_bytes",],
            metrics["tokometer_engine_read_bytes_total",],
            score,
        )


def test_int8_saves_a_byte_of_each_number_and_hardly_changes_the_result(folder):
    wide_reserved, wide_read, wide_score = served(folder)
    reserved, read, score = served(folder, "--kv-cache", "int8")
    assert wide_reserved - reserved == TOKENS * HEADS_A_TOKEN * HEAD_DIM
    assert 0 < wide_read - read < wide_read / 2
    assert score != wide_score
    assert score == pytest.approx(wide_score, abs=0.05)


def test_a_model_may_have_its_own_format_and_biased_keys_are_a_warning(tmp_path):
    save(random_model(attention_bias=True), tmp_path / "biased")
    (tmp_path / "config.toml").write_text('[[models]]\nname = "./biased"\nkv-cache = "int8"\n')
    with serving("--config", tmp_path / "config.toml", env=ON_CPU) as server:
        assert server.lines("This model's keys have a bias")


def test_the_slow_path_refuses_it(tmp_path):
    with starting(save(random_model("gpt_neox"), tmp_path), "--kv-cache", "int8", env=ON_CPU) as server:
        assert server.wait() == 1
        assert server.lines("this model cannot be served with --kv-cache int8")


def test_kernels_that_cannot_keep_int8_refuse_it(folder):
    with starting(folder, "--kv-cache", "int8", "--instruction-set", "reference", env=ON_CPU) as server:
        assert server.wait() == 1
        assert server.lines("--kv-cache int8 needs the CPU's compiled kernels")
