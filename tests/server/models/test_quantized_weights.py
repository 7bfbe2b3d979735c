"""Single quantised tensors of safetensors checkpoints."""

import pytest
import torch

from tests.support.quantized import METHODS, Int4, Mxfp4, write
from tokometer.errors import StartupError
from tokometer.models.quantized.tensor import CHUNK_WEIGHTS
from tokometer.models.safetensors_weights import SafetensorsWeights
from tokometer_kernels.blocks import Blocks

NAME = "model.layers.0.mlp.up_proj.weight"
SHAPE = (140, 288)  # cuts short the last tile of each side, and the last word of zero points


def random_weight(*shape):
    """Rows and columns differ in size, so a scale in the wrong place shows."""
    torch.manual_seed(0)
    sizes = torch.linspace(1, 4, shape[-2])[:, None] * torch.linspace(3, 1, shape[-1])
    return torch.randn(shape) * sizes / 100


def opened(folder, stored, config, name=NAME):
    return SafetensorsWeights(write(folder, {name + end: tensor for end, tensor in stored.items()}, config))


def block_format(case):
    if case.startswith("int4"):
        return "q4_0" if METHODS[case].symmetric else "q4_1"
    return "mxfp4" if case == "mxfp4" else "q8_0"


def assert_holds(blocks, values):
    """Only Q8_0 rounds the weights, by half a level, and Q4_1 its offset."""
    largest = values.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1)
    allowed = {"q8_0": largest / 253, "q4_1": values.abs().amax(-1, keepdim=True) / 2048}
    assert ((blocks.float() - values).abs() <= allowed.get(blocks.format, 0)).all()


@pytest.mark.parametrize("case", METHODS)
def test_a_matrix_stays_quantised(tmp_path, case):
    stored, values = METHODS[case](random_weight(*SHAPE))
    weights = opened(tmp_path, stored, METHODS[case].config)
    assert (weights.format, weights.recipe) == (block_format(case), case.partition("-")[0])
    assert (list(weights.tensors), weights.parameters) == ([NAME], values.numel())
    blocks = weights.read(NAME, *SHAPE)
    assert (blocks.format, blocks.shape, weights.unread) == (block_format(case), SHAPE, set())
    assert_holds(blocks, values)
    assert_holds(weights.read(NAME, *SHAPE, part=slice(125, 135)), values[125:135])
    assert torch.equal(weights.read(NAME, *SHAPE, part=130), values[130])


@pytest.mark.parametrize("case", METHODS)
def test_a_stack_is_read_an_expert_at_a_time(tmp_path, case):
    stored, values = METHODS[case](random_weight(3, *SHAPE))
    weights = opened(tmp_path, stored, METHODS[case].config)
    for expert in range(3):
        assert_holds(weights.read(NAME, 3, *SHAPE, part=expert), values[expert])
    assert torch.equal(weights.read(NAME, 3, *SHAPE), values)


@pytest.mark.parametrize("case", ["fp8-block", "int4-asymmetric-row", "mxfp4"])
def test_a_matrix_of_several_chunks(tmp_path, case):
    shape = (2 * CHUNK_WEIGHTS // 1440 + 7, 1440)
    stored, values = METHODS[case](random_weight(*shape))
    assert_holds(opened(tmp_path, stored, METHODS[case].config).read(NAME, *shape), values)


@pytest.mark.parametrize("case", ["fp8-block", "int4-row", "int4-asymmetric-64"])
def test_rows_that_are_not_whole_blocks_become_floats(tmp_path, case):
    stored, values = METHODS[case](random_weight(20, 133))
    assert torch.equal(opened(tmp_path, stored, METHODS[case].config).read(NAME, 20, 133), values)


def test_gpt_oss_experts_stay_quantised(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    method = Mxfp4(gpt_oss=True)
    stored, values = method(random_weight(3, 64, 40))
    blocks = opened(tmp_path, stored, method.config, name).read(name, 3, 40, 64, part=2)
    assert isinstance(blocks, Blocks)
    assert torch.equal(blocks.float(), values[2].T)


def test_every_fp8_number_decodes_as_in_pytorch(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    codes = codes[codes.float().isfinite()][None]
    weights = opened(tmp_path, {"": codes, "_scale": torch.ones(1)}, {"quant_method": "fp8"})
    assert torch.equal(weights.read(NAME, *codes.shape), codes.float())


def test_fp8_scales_may_be_exponents(tmp_path):
    codes = random_weight(4, 200).to(torch.float8_e4m3fn)
    scales = torch.tensor([[0.25, 8]]).to(torch.float8_e8m0fnu)
    weights = opened(tmp_path, {"": codes, "_scale_inv": scales}, METHODS["fp8-block"].config)
    assert torch.equal(weights.read(NAME, 4, 200), codes.float() * torch.tensor([0.25] * 128 + [8] * 72))


def test_older_zero_points_are_not_packed(tmp_path):
    stored, values = Int4(32)(random_weight(*SHAPE))
    zeros = torch.zeros(stored["_scale"].shape, dtype=torch.int8)
    assert_holds(
        opened(tmp_path, stored | {"_zero_point": zeros}, Int4(32).config).read(NAME, *SHAPE), values
    )
    weights = opened(tmp_path, stored | {"_zero_point": zeros - 3}, Int4(32, symmetric=False).config)
    assert_holds(weights.read(NAME, *SHAPE), values + 3 * stored["_scale"].float().repeat_interleave(32, 1))


def test_each_matrix_may_be_of_another_group(tmp_path):
    cases = ["int4-32", "int4-128", "int4-asymmetric-64", "fp8-compressed-row", "mxfp4"]
    groups = {}
    tensors = {}
    values = {}
    for case in cases:
        config = METHODS[case].config
        groups[case] = config["config_groups"]["group_0"] | {"format": config["format"]}
        stored, values[case] = METHODS[case](random_weight(*SHAPE))
        tensors |= {f"{case}.weight{ending}": tensor for ending, tensor in stored.items()}
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    weights = SafetensorsWeights(write(tmp_path, tensors, config))
    assert weights.recipe == "fp8+int4+mxfp4"
    for case in cases:
        assert_holds(weights.read(f"{case}.weight", *SHAPE), values[case])


def test_the_scales_of_activations_are_left_out(tmp_path):
    stored, _ = METHODS["fp8-tensor"](random_weight(*SHAPE))
    tensors = {f"a.weight{ending}": tensor for ending, tensor in stored.items()}
    tensors |= {f"a.{name}": torch.ones(1) for name in ("input_scale", "activation_scale", "k_scale")}
    weights = SafetensorsWeights(write(tmp_path, tensors, METHODS["fp8-tensor"].config))
    assert list(weights.tensors) == ["a.weight"]


@pytest.mark.parametrize("case", ["fp8-compressed-row", "int4-32"])
def test_only_a_matrix_that_underflows_whole_gets_a_warning(tmp_path, caplog, case):
    weight = random_weight(*SHAPE)
    weight[0] *= 1e-6  # trained models have dead rows
    opened(tmp_path, METHODS[case](weight)[0], METHODS[case].config).read(NAME, *SHAPE)
    assert not caplog.text
    weights = opened(tmp_path, METHODS[case](weight * 1e-6)[0], METHODS[case].config)
    weights.read(NAME, *SHAPE)
    weights.read(NAME, *SHAPE)
    assert caplog.text.count("too close to zero") == 1


def last_set_to(value):
    def change(tensor):
        is_fp8 = tensor.dtype == torch.float8_e4m3fn
        (tensor.view(torch.uint8) if is_fp8 else tensor).view(-1)[-1] = value
        return tensor

    return change


# The method, the ending of the tensor's name, what becomes of the tensor, and what is then said.
DAMAGE = [
    ("fp8-block", "_scale_inv", lambda _: None, "weight_scale is missing"),
    ("fp8-block", "_scale_inv", torch.t, r"has the shape \(3, 2\), but config.json implies \(2, 3\)"),
    ("fp8-block", "_scale_inv", lambda old: old[:1, :1], "config.json implies"),
    ("fp8-block", "_scale_inv", lambda old: old.int(), "is stored as i32"),
    ("fp8-block", "_scale_inv", last_set_to(torch.nan), "not a number"),
    ("fp8-block", "_scale_inv", last_set_to(torch.inf), "not a number"),
    ("fp8-block", "_scale_inv", last_set_to(1e9), "too large"),
    ("fp8-block", "_scale", lambda _: torch.ones(2, 3), "is no part of a weight"),
    ("fp8-block", "", last_set_to(0xFF), "not a number"),
    ("fp8-block", "", lambda old: old.bfloat16(), "is no part of a weight"),
    ("fp8-block", "", lambda old: old.float().to(torch.float8_e5m2), "is stored as f8_e5m2"),
    ("fp8-block", "", lambda old: old[0], "not the shape of a matrix"),
    ("fp8-compressed-row", "_scale", torch.t, "config.json implies"),
    ("int4-32", "_scale", lambda _: None, "weight_scale is missing"),
    ("int4-32", "_scale", lambda old: old[:, :3], "config.json implies"),
    ("int4-32", "_scale", last_set_to(torch.nan), "not a number"),
    ("int4-32", "_scale", last_set_to(1e6), "too large"),
    ("int4-32", "_shape", lambda _: None, "weight_shape is missing"),
    ("int4-32", "_shape", last_set_to(2**60), "its weight implies"),
    ("int4-32", "_shape", lambda old: old[:1], "does not hold the shape"),
    ("int4-32", "_packed", lambda old: old[:-1], "its weight implies"),
    ("int4-32", "_packed", lambda old: old.view(torch.uint8), "names no such quantisation"),
    ("int4-32", "_zero_point", lambda _: torch.ones(140, 9, dtype=torch.int8), "are symmetric"),
    ("int4-32", "_g_idx", lambda _: torch.randperm(288) // 32, "activation ordering"),
    ("int4-32", "", lambda _: torch.ones(SHAPE), "stored twice"),
    ("int4-asymmetric-64", "_zero_point", lambda _: None, "weight_zero_point is missing"),
    ("int4-asymmetric-64", "_zero_point", torch.t, "its weight implies"),
    ("mxfp4", "_scale", lambda _: None, "weight_scale is missing"),
    ("mxfp4", "_scale", lambda old: old.repeat(1, 2), "does not fit"),
    ("mxfp4", "_scale", lambda old: old.float(), "is stored as f32"),
    ("mxfp4", "_scale", last_set_to(255), "not a number"),
    ("mxfp4", "_global_scale", lambda _: torch.ones(1), "is no part of a weight"),
]


@pytest.mark.parametrize(("case", "ending", "change", "said"), DAMAGE)
def test_damage_gives_one_line_that_names_the_tensor(tmp_path, case, ending, change, said):
    stored, _ = METHODS[case](random_weight(*SHAPE))
    damaged = change(stored.pop(ending, None))
    if damaged is not None:
        stored[ending] = damaged
    with pytest.raises(StartupError, match=rf"\A(?={NAME}).*{said}.*\Z"):
        opened(tmp_path, stored, METHODS[case].config).read(NAME, *SHAPE)


@pytest.mark.parametrize("case", ["fp8-tensor", "int4-32", "mxfp4"])
def test_quantised_tensors_need_their_config(tmp_path, case):
    with pytest.raises(StartupError, match=r"config\.json names no such quantisation"):
        opened(tmp_path, METHODS[case](random_weight(*SHAPE))[0], None)


@pytest.mark.parametrize("name", ["a.weight", "a.qweight"])
def test_integers_are_never_taken_for_weights(tmp_path, name):
    with pytest.raises(StartupError, match=f"{name} is stored as i32, which is not read"):
        opened(tmp_path, {"": torch.ones(4, 4, dtype=torch.int32)}, None, name)
