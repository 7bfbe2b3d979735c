"""What config.json says of a checkpoint's quantisation."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import random_model, save
from tests.support.quantized import METHODS, compressed, compressed_fp8, write
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.quantization import read_scheme

PATH = Path("config.json")
INT4 = METHODS["int4-32"].config
REFUSED = {
    "awq": {"quant_method": "awq", "bits": 4, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "desc_act": False},
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "with bitsandbytes": {"load_in_8bit": True},
    "modelopt nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "auto-round": {"quant_method": "auto-round"},
    "exl3": {"quant_method": "exl3"},
    "quark": {"quant_method": "quark"},
    "torchao": {"quant_method": "torchao"},
    "does not name": {"bits": 4},
    "malformed quantization_config": "awq",
    "fp8 whose fmt is e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "fp8 whose expert_dtype is fp4": {"quant_method": "fp8", "expert_dtype": "fp4"},
    "fp8 in blocks of [128, 0]": {"quant_method": "fp8", "weight_block_size": [128, 0]},
    "mxfp4 in a llama model": {"quant_method": "mxfp4"},
    "nvfp4": compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
    "mxfp8": compressed("mxfp8-quantized", type="float", num_bits=8, group_size=32),
    "int8 (int-quantized)": compressed("int-quantized", num_bits=8, strategy="channel"),
    "int8 (pack-quantized)": compressed("pack-quantized", num_bits=8, group_size=128),
    "int4 (marlin-24)": compressed("marlin-24", num_bits=4, group_size=128),
    "int4 in groups of 16": compressed("pack-quantized", num_bits=4, group_size=16),
    "activation ordering": compressed("pack-quantized", num_bits=4, group_size=128, actorder="group"),
    "actorder": compressed("pack-quantized", num_bits=4, group_size=128, actorder=True),
    "fp8 with zero points": compressed_fp8("channel", symmetric=False),
    "sparse-24-bitmask": INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "online transforms": INT4
    | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}},
}


def refusal(values):
    with pytest.raises(StartupError) as raised:
        read_scheme(values, PATH)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("name", REFUSED)
def test_other_kinds_are_refused_by_name(name):
    assert name in refusal({"model_type": "llama", "quantization_config": REFUSED[name]})


def test_mlx_is_refused_by_name():
    settings = {"group_size": 64, "bits": 4}
    assert "with MLX are not read" in refusal({"quantization": settings, "quantization_config": settings})


def test_the_config_is_found_wherever_checkpoints_put_it():
    assert "awq" in refusal({"text_config": {"quantization_config": REFUSED["awq"]}})
    assert read_scheme({"compression_config": INT4}, PATH).recipe == "int4"
    assert read_scheme({"quantization_config": None}, PATH) is None


def test_a_checkpoint_is_refused_without_its_weights(tmp_path):
    write(save(random_model(), tmp_path), {}, REFUSED["gptq"])
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="quantised with gptq are not read"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        compressed("pack-quantized", num_bits=4, group_size=128, actorder="weight"),
        compressed("pack-quantized", num_bits=4, group_size=128, actorder="static"),
        INT4 | {"sparsity_config": {"format": "dense"}},
        INT4 | {"transform_config": {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}},
    ],
)
def test_what_leaves_the_layout_as_it_is_is_accepted(config):
    assert read_scheme({"quantization_config": config}, PATH).recipe == "int4"


def changed(value, random, replacement):
    """A copy with one value, at any depth, replaced."""
    if not isinstance(value, dict) or not value or random.random() < 0.2:
        return replacement
    key = random.choice(sorted(value))
    return value | {key: changed(value[key], random, replacement)}


@given(
    st.sampled_from([*(method.config for method in METHODS.values()), *REFUSED.values()]),
    st.randoms(),
    st.sampled_from([None, True, -1, 0, 4.0, 1e400, "", "a\nb", [], [[]], [1], {}, {"a": []}]),
)
def test_a_malformed_config_gives_one_line_or_a_scheme(config, random, replacement):
    try:
        read_scheme({"quantization_config": changed(config, random, replacement)}, PATH)
    except StartupError as error:
        assert "\n" not in str(error)  # noqa: PT017 (it need not raise)


def test_the_config_is_read_without_torch():
    code = "import sys, tokometer.models.quantization; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
