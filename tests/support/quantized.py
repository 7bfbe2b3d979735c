"""Writes quantised safetensors checkpoints. It shares no code with their reader.

Each method takes a float weight. It gives the tensors that stand for it, by the endings of their names, and
the values that they decode to.
"""

import json
import re
import shutil
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

E4M3_LARGEST = 448
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
PROJECTIONS = r"(_proj\w*|\.w[123]|_linear)\.weight$|experts\.\w+_proj$"


def compressed(format, **weights):
    """A config of compressed-tensors with one group."""
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def by_tile(weight, reduce, rows, columns):
    """One value for each tile, where None is the whole side."""
    bands = weight.split(rows or weight.shape[-2], dim=-2)
    tiles = [band.split(columns or weight.shape[-1], dim=-1) for band in bands]
    return torch.stack([torch.stack([reduce(tile, (-2, -1)) for tile in band], -1) for band in tiles], -2)


def by_weight(grid, weight, rows, columns):
    """The value of each weight's tile."""
    height, width = weight.shape[-2:]
    row_tiles = torch.arange(height) // (rows or height)
    column_tiles = torch.arange(width) // (columns or width)
    return grid[..., row_tiles, :][..., column_tiles].float()


def words(levels):
    """Eight levels from -8 to 7 in each int32, with the first in the lowest bits."""
    nibbles = pad(levels.long() + 8, (0, -levels.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (nibbles * 16 ** torch.arange(8)).sum(-1).int()


@dataclass(frozen=True)
class Fp8:
    config: dict
    rows: int | None
    columns: int | None
    scale_name: str = "_scale"
    scale_dtype: torch.dtype = torch.float32

    def __call__(self, weight):
        tile = (self.rows, self.columns)
        scales = (by_tile(weight.abs(), torch.amax, *tile) / E4M3_LARGEST).to(self.scale_dtype)
        each = by_weight(scales, weight, *tile)
        codes = (weight / each).clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn)
        if tile == (None, None):
            scales = scales[..., 0, 0]
        return {"": codes, self.scale_name: scales}, codes.float() * each


@dataclass(frozen=True)
class Int4:
    group: int | None
    symmetric: bool = True
    scale_dtype: torch.dtype = torch.bfloat16

    @property
    def config(self):
        strategy = "group" if self.group else "channel"
        weights = {"strategy": strategy, "group_size": self.group, "symmetric": self.symmetric}
        return compressed("pack-quantized", type="int", num_bits=4, **weights)

    def __call__(self, weight):
        tile = (1, self.group)
        low = by_tile(weight, torch.amin, *tile).clamp(max=0)
        high = by_tile(weight, torch.amax, *tile).clamp(min=0)
        span = 2 * torch.maximum(high, -low) if self.symmetric else high - low
        scales = (span / 15).to(self.scale_dtype)
        zeros = torch.zeros_like(low) if self.symmetric else (-8 - low / scales).round().clamp(-8, 7)
        scale, zero = (by_weight(grid, weight, *tile) for grid in (scales, zeros))
        levels = (weight / scale + zero).round().clamp(-8, 7)
        stored = {"_packed": words(levels), "_scale": scales, "_shape": torch.tensor(weight.shape)}
        if not self.symmetric:
            stored["_zero_point"] = words(zeros.mT).mT
        return stored, (levels - zero) * scale


@dataclass(frozen=True)
class Mxfp4:
    gpt_oss: bool = False  # its weights are [experts, inputs, outputs], and are stored the other way round

    @property
    def config(self):
        if self.gpt_oss:
            return {"quant_method": "mxfp4"}
        return compressed("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group", group_size=32)

    def __call__(self, weight):
        blocks = (weight.mT if self.gpt_oss else weight).unflatten(-1, (-1, 32))
        exponents = (blocks.abs().amax(-1, keepdim=True) / E2M1[-1]).log2().ceil()
        nearest = ((blocks.abs() / 2**exponents)[..., None] - E2M1).abs().argmin(-1)
        values = (E2M1[nearest] * blocks.sign() * 2**exponents).flatten(-2)
        codes = nearest + 8 * (blocks < 0)
        packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        scales = (exponents[..., 0] + 127).to(torch.uint8)
        if self.gpt_oss:
            return {"_blocks": packed, "_scales": scales}, values.mT
        return {"_packed": packed.flatten(-2), "_scale": scales}, values


def compressed_fp8(strategy, **weights):
    return compressed("float-quantized", type="float", num_bits=8, strategy=strategy, **weights)


METHODS = {
    "fp8-block": Fp8({"quant_method": "fp8", "weight_block_size": [128, 128]}, 128, 128, "_scale_inv"),
    "fp8-tensor": Fp8({"quant_method": "fp8", "activation_scheme": "static"}, None, None),
    "fp8-fbgemm-row": Fp8({"quant_method": "fbgemm_fp8"}, 1, None),
    "fp8-compressed-block": Fp8(compressed_fp8("block", block_structure=[64, 32]), 64, 32),
    "fp8-compressed-row": Fp8(compressed_fp8("channel"), 1, None, scale_dtype=torch.bfloat16),
    "fp8-compressed-tensor": Fp8(compressed_fp8("tensor"), None, None, scale_dtype=torch.float16),
    "int4-32": Int4(32),
    "int4-128": Int4(128, scale_dtype=torch.float16),
    "int4-row": Int4(None),
    "int4-asymmetric-64": Int4(64, symmetric=False),
    "int4-asymmetric-row": Int4(None, symmetric=False),
    "mxfp4": Mxfp4(),
}


def write(folder, tensors, quantization):
    """Replaces the folder's weights, and what its config says of their quantisation."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(config | ({"quantization_config": quantization} if quantization else {})))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def quantize(folder, twin, method, targets=PROJECTIONS):
    """Quantises the checkpoint in place. `twin` becomes one of the floats that it then stands for."""
    shutil.copytree(folder, twin)
    floats = load_file(folder / "model.safetensors")
    stored = {}
    for name, weight in floats.items():
        if re.search(targets, name):
            tensors, floats[name] = method(weight)
            stored |= {name + ending: tensor for ending, tensor in tensors.items()}
        else:
            stored[name] = weight
    assert len(stored) > len(floats), "no tensor is a target"
    write(twin, floats, None)
    return write(folder, stored, method.config)
