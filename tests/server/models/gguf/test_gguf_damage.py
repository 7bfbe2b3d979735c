"""A GGUF file that cannot be read rightly gets one line that names the cause."""

import random
import re
import struct
import tracemalloc
from dataclasses import replace

import pytest
import torch

from tests.server.models.gguf.test_gguf_families import tiny
from tests.support.blocks import random_blocks
from tests.support.engines import Bench, order
from tests.support.gguf import as_gguf, quantise
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.models.gguf.header import read_header
from tokometer.models.loader import Loader
from tokometer_kernels.cpu import CpuKernels

FUZZ_ROUNDS = 400
HOSTILE_NUMBERS = [0, 1, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**64 - 1]


def load(path):
    """As a server does, which cuts the context to what its memory holds."""
    config = replace(read_checkpoint(path).config, positions=64)
    return Loader(config, open_weights(path, config), CpuKernels(threads=1), None).decoder()


def refusal(path):
    with pytest.raises(StartupError) as raised:
        load(path)
    return check_line(raised.value, path)


def check_line(error, path):
    line = str(error)
    assert line.isprintable()
    assert str(path.parent) in line
    assert len(line) < len(str(path)) + 400
    return line


@pytest.fixture
def file():
    return as_gguf(tiny("llama"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"general.architecture": "deepseek2"}, "its architecture is 'deepseek2'"),
        ({"general.architecture": "line\nbreak"}, r"its architecture is 'line\nbreak'"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, "it is of the type 'mmproj'"),
        ({"general.type": "adapter"}, "it is of the type 'adapter'"),
        ({"llama.pooling_type": 1}, "it is an embedding or reranking model"),
        ({"llama.rope.local.freq_base": 1e4}, "Ollama's own dialect of GGUF (it has rope.local.freq_base)"),
        ({"llama.attention.temperature_scale": 0.1}, "llama.attention.temperature_scale"),
        ({"llama.final_logit_softcapping": 30.0}, "llama.final_logit_softcapping"),
        ({"llama.rope.scaling.type": "longrope"}, "llama.rope.scaling.type"),
        ({"llama.rope.dimension_count": 6}, "llama.rope.dimension_count"),
        ({"llama.attention.head_count_kv": [2, 3]}, "only one value for all layers"),
        ({"llama.attention.head_count_kv": 4}, "should divide the number of heads"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, "layer_norm_rms_epsilon"),
        ({"llama.context_length": None}, "it lacks the key llama.context_length"),
        ({"llama.block_count": "2"}, "llama.block_count"),
        ({"llama.block_count": 1}, "it has the tensor blk.1."),
        ({"llama.block_count": 3}, "model.layers.2."),
        ({"llama.block_count": 2**31}, "llama.block_count"),
        ({"llama.feed_forward_length": 2**20}, "does not fit the file's keys"),
        ({"tokenizer.ggml.model": "t5"}, "its kind of tokenizer, 't5', is not supported"),
        ({"tokenizer.ggml.pre": "chameleon"}, "its pre-tokenizer 'chameleon'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "tokenizer.ggml.normalizer.lowercase"),
        ({"tokenizer.ggml.pre": None}, "it does not say how text is split into words"),
        ({"tokenizer.ggml.merges": ["no such"]}, "names a token that it lacks"),
        ({"tokenizer.ggml.eos_token_id": 300}, "the vocabulary has ids from 0 to 299"),
        ({"tokenizer.ggml.token_type": [1]}, "has 1 values for 300 tokens"),
        ({"tokenizer.chat_template": "{{ .Prompt }}"}, "Give a working one with --chat-template"),
    ],
    ids=str,
)
def test_keys_that_cannot_be_honoured(file, path, keys, said):
    file.keys = {key: value for key, value in (file.keys | keys).items() if value is not None}
    assert said in refusal(file.save(path))


@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        ({"blk.0.attn_sinks.weight": torch.ones(6)}, "blk.0.attn_sinks.weight, for which this llama"),
        ({"blk.0.attn_q_norm.weight": torch.ones(12)}, "blk.0.attn_q_norm.weight, for which this llama"),
        ({"blk.0.attn_norm.bias": torch.ones(72)}, "blk.0.attn_norm.bias, for which this llama"),
        ({"v.blk.0.attn_q.weight": torch.ones(8, 8)}, "Ollama's own dialect"),
        ({"blk.1.ffn_up.weight": None}, "model.layers.1.mlp.up_proj.weight, and it has none"),
        ({"token_embd.weight": None}, "it has no tensor token_embd.weight"),
        ({"token_embd.weight": torch.ones(299, 72)}, "it has 300 tokens, and embeddings for 299"),
        ({"output_norm.weight": torch.zeros(72)}, "as in an unfinished download"),
        ({"output_norm.weight": torch.full((72,), torch.nan)}, "values that are not finite"),
        ({"rope_freqs.weight": torch.zeros(6)}, "should hold 6 positive numbers"),
        ({"blk.0.attn_q.weight": random_blocks("q8_0", 72, 64)}, "has the shape (72, 64)"),
    ],
    ids=lambda value: str(list(value)[:1]),
)
def test_tensors_that_do_not_fit(file, path, tensors, said):
    file.tensors = {name: tensor for name, tensor in (file.tensors | tensors).items() if tensor is not None}
    assert said in refusal(file.save(path))


@pytest.mark.parametrize(
    ("case", "keys", "tensors", "said"),
    [
        ("gemma4", {"tokenizer.ggml.model": "llama"}, {}, "Ollama's own dialect"),
        ("gemma4", {}, {"a.blk.0.ln1.weight": torch.ones(8)}, "Ollama's own dialect"),
        ("ministral3", {"mistral3.rope.scaling_beta": 0.1}, {}, "Ollama's own dialect"),
        ("gemma4", {"gemma4.attention.head_count_kv": [2]}, {}, "an entry for each layer"),
        ("gemma4", {"gemma4.attention.head_count_kv": [4, 6]}, {}, "should divide the number of heads"),
        ("gemma4", {"gemma4.attention.key_length_swa": 1024}, {}, "its heads are 1024 wide"),
        ("gemma4", {"gemma4.rope.dimension_count_swa": 8}, {}, "gemma4.rope.dimension_count_swa"),
        ("gemma4", {"gemma4.attention.shared_kv_layers": 1}, {}, "no earlier layer of its kind"),
        ("gemma4", {}, {"rope_freqs.weight": None}, "it has no tensor rope_freqs.weight"),
        ("gemma4", {}, {"blk.0.attn_v.weight": None}, "model.layers.0.self_attn.v_proj.weight"),
        ("gemma4", {}, {"blk.0.layer_output_scale.weight": None}, "blk.1.layer_output_scale.weight"),
        ("gemma4-moe", {}, {"blk.0.ffn_up_exps.scale": torch.ones(7)}, "blk.0.ffn_up_exps.scale, for which"),
        ("mixtral", {}, {"blk.0.ffn_down_exps.scale": torch.ones(5)}, "blk.0.ffn_down_exps.scale, for which"),
        ("gpt-oss", {}, {"blk.0.ffn_up_exps.bias": torch.ones(100)}, "has the shape (100,)"),
        ("phi-longrope", {}, {"rope_factors_long.weight": None}, "without the tensor rope_factors_long"),
        ("phi-longrope", {}, {"rope_factors_long.weight": torch.ones(6)}, "should hold 4 positive numbers"),
        ("llama", {}, {"rope_factors_long.weight": torch.ones(6)}, "rope_factors_long.weight, for which"),
    ],
    ids=lambda value: str(list(value)) if isinstance(value, dict) else value,
)
def test_what_does_not_fit_a_family(path, case, keys, tensors, said):
    file = as_gguf(tiny(case))
    file.keys |= keys
    file.tensors = {name: tensor for name, tensor in (file.tensors | tensors).items() if tensor is not None}
    assert said in refusal(file.save(path))


def test_ollamas_gpt_oss_is_named_though_its_tensors_are_of_an_unknown_type(file, path):
    file.keys["general.architecture"] = "gptoss"
    data = bytearray(file.save(path).read_bytes())
    name = b"output_norm.weight"
    data[data.index(name) + len(name) + struct.calcsize("<IQ")] = 4  # the type follows the shape
    path.write_bytes(data)
    assert "Ollama's own dialect of GGUF (it has the architecture gptoss)" in refusal(path)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><title>Not found</title>", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "run git lfs pull"),
        (b"GGUF" + struct.pack("<I", 1), "it is GGUF version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
    ],
)
def test_files_of_another_kind(path, content, said):
    path.write_bytes(content)
    assert said in refusal(path)


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 0, 2**60),
        struct.pack("<QQQ", 0, 1, 2**40),
        struct.pack("<QQQsIQ", 0, 1, 1, b"k", 8, 100 << 20),  # a string
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 12, 2**22),  # a list of doubles
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 8, 2**50),  # a list of strings
        struct.pack("<QQQsIQQIQ", 1, 0, 1, b"t", 2, 2**40, 2**40, 0, 0),  # a tensor
    ],
)
def test_sizes_are_checked_before_anything_is_allocated(path, header):
    path.write_bytes(b"GGUF" + struct.pack("<I", 3) + header + bytes(1000))
    tracemalloc.start()
    try:
        assert "is damaged" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_parts_of_a_split_file_must_be_together(file, path):
    first = file.save(path, tensors_in_a_part=11)
    _, second, third = sorted(path.parent.iterdir())
    assert f"give the first, {first.name}" in refusal(second)
    third.write_bytes(second.read_bytes())
    assert "it is not part 3" in refusal(first)
    second.unlink()
    assert f"its part {second.name} is missing" in refusal(first)
    assert "must keep its name" in refusal(first.rename(path))


@pytest.fixture(scope="module", params=["llama", "granitemoe", "qwen3.5"])
def whole(request, tmp_path_factory):
    """A file's bytes, and the length of its header."""
    model = tiny(request.param, hidden_size=96, intermediate_size=32)
    file = as_gguf(model, block_rows=quantise(model, ["q4_0", "q8_0"]))
    path = file.save(tmp_path_factory.mktemp("whole") / "model.gguf")
    return path.read_bytes(), min(tensor.offset for tensor in read_header(path).tensors.values())


def test_every_truncation_is_named(whole, path):
    data, header_bytes = whole
    draw = random.Random(0)
    padding = 32  # at most, after the last tensor
    sizes = [
        *range(1, 60),
        *draw.sample(range(1, header_bytes), 150),
        *draw.sample(range(len(data) - padding), 50),
    ]
    for size in sizes:
        path.write_bytes(data[:size])
        assert "it is truncated" in refusal(path)


def mutated(data, header_bytes, draw):
    """Half of the changes hit what follows a name, where the types, sizes and values are."""
    result = bytearray(data)
    after_names = [match.end() for match in re.finditer(rb"[a-z_0-9]+(\.[a-z_0-9]+)+", data[:header_bytes])]
    place = draw.choice([draw.randrange(header_bytes), draw.choice(after_names) + 4 * draw.randrange(7)])
    match draw.randrange(4):
        case 0:
            result[place] ^= 1 << draw.randrange(8)
        case 1:
            result[place] = draw.randrange(40)
        case 2:
            width = draw.choice([4, 8])
            result[place : place + width] = draw.choice(HOSTILE_NUMBERS).to_bytes(8, "little")[:width]
        case 3:
            result[place : place + draw.randrange(9)] = draw.randbytes(draw.randrange(9))
    return result


def test_a_fuzzed_header_runs_or_gets_a_clear_error(whole, path):
    """A file has no checksum, so some changes, such as to a token's text, make another valid file."""
    draw = random.Random(0)
    refused = 0
    for _ in range(FUZZ_ROUNDS):
        path.write_bytes(mutated(*whole, draw))
        try:
            model = load(path)
        except StartupError as error:
            check_line(error, path)
            refused += 1
        else:
            Bench(model, pages=4).run(order(0, [1], 1))
    assert FUZZ_ROUNDS / 2 < refused < FUZZ_ROUNDS
