"""Joins each quantised weight with its companions, the tensors such as scales that are stored beside it."""

import re
from collections.abc import Mapping

import torch

from ...errors import StartupError
from ..quantization import Kind, Layout, Scheme
from ..stored import StoredTensor
from .fp8 import FP8_FORMAT, Fp8Tensor
from .int4 import Int4Tensor
from .mxfp4 import Mxfp4Tensor
from .tensor import QuantizedTensor, damaged

LogicalTensor = StoredTensor | QuantizedTensor

# We keep activations and the KV cache in floats, and so need none of their scales.
ACTIVATION_SCALE = re.compile(
    r"[._](input|output|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)$"
)
# Running without one of these would give wrong weights.
COMPANION = re.compile(r"(\.weight|_proj)_(scales?|scale_inv|scale_2|global_scale|zero_point|codebook)$")
FLOATS = ("f64", "f32", "f16", "bf16")


def logical_tensors(stored: Mapping[str, StoredTensor], scheme: Scheme | None) -> dict[str, LogicalTensor]:
    """The tensors under the names that an unquantised checkpoint would give them. Raises StartupError."""
    return Assembly(stored, scheme or Scheme(())).tensors()


class Assembly:
    """Takes stored tensors into quantised ones, and checks that what is left needs no translation."""

    def __init__(self, stored: Mapping[str, StoredTensor], scheme: Scheme) -> None:
        self._left = dict(stored)
        self._scheme = scheme

    def tensors(self) -> dict[str, LogicalTensor]:
        quantized: dict[str, LogicalTensor] = {}
        for stored in list(self._left.values()):
            if stored.name.endswith(".weight_g_idx"):
                raise StartupError(
                    f"{stored.name} permutes the columns (activation ordering by group), which is not read; "
                    "serve a checkpoint that was quantised without it"
                )
            tensor = self._quantized(stored) if stored.name in self._left else None
            if tensor:
                self._drop_zeros(f"{tensor.name}_zero_point")
                quantized[tensor.name] = tensor
        for stored in self._left.values():
            if stored.name in quantized:
                raise damaged(stored.name, "is stored twice, packed and not")
            self._check_plain(stored)
        return {**self._left, **quantized}

    def _quantized(self, stored: StoredTensor) -> QuantizedTensor | None:
        """The weight that these are the levels of, if they are any."""
        if stored.format == FP8_FORMAT:
            return self._fp8(stored.name)
        if stored.name.endswith(".weight_packed"):
            name = stored.name.removesuffix("_packed")
            if stored.format != "u8":
                return self._int4(name)
            self._layouts("mxfp4", name)
            return Mxfp4Tensor(name, self._take(stored.name), self._take(f"{name}_scale"), by_block=False)
        if stored.name.endswith("_proj_blocks"):
            name = stored.name.removesuffix("_blocks")
            self._layouts("mxfp4", name)
            return Mxfp4Tensor(name, self._take(stored.name), self._take(f"{name}_scales"), by_block=True)
        return None

    def _fp8(self, name: str) -> Fp8Tensor:
        layouts = self._layouts("fp8", name)
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self._left else f"{name}_scale"
        return Fp8Tensor(self._take(name), self._take(scales), layouts)

    def _int4(self, name: str) -> Int4Tensor:
        layouts = self._layouts("int4", name)
        asymmetric = [layout for layout in layouts if layout.zero_points]
        symmetric = [layout for layout in layouts if not layout.zero_points]
        zero_points = None
        if not symmetric or (asymmetric and f"{name}_zero_point" in self._left):
            zero_points = self._take(f"{name}_zero_point")
        return Int4Tensor(
            name,
            packed=self._take(f"{name}_packed"),
            shape=self._take(f"{name}_shape"),
            scales=self._take(f"{name}_scale"),
            zero_points=zero_points,
            layouts=asymmetric if zero_points else symmetric,
        )

    def _layouts(self, kind: Kind, name: str) -> list[Layout]:
        """Raises StartupError if the config has none of this kind."""
        layouts = [layout for layout in self._scheme.layouts if layout.kind == kind]
        if not layouts:
            raise damaged(name, f"is stored like {kind}, but config.json names no such quantisation")
        return layouts

    def _take(self, name: str) -> StoredTensor:
        if name not in self._left:
            raise damaged(name, "is missing")
        return self._left.pop(name)

    def _drop_zeros(self, name: str) -> None:
        """Older checkpoints store zero points for symmetric weights too."""
        if name in self._left and self._take(name).read().flatten().view(torch.uint8).any():
            raise damaged(name, "is not zero, but config.json says that the weights are symmetric")

    def _check_plain(self, stored: StoredTensor) -> None:
        if self._scheme.layouts and COMPANION.search(stored.name):
            raise damaged(stored.name, "is no part of a weight that is quantised as config.json says")
        # Integers under other names are buffers, such as masks.
        is_weight = stored.name.endswith((".weight", ".qweight", "_proj")) or stored.format.startswith("f")
        if is_weight and stored.format not in FLOATS and not ACTIVATION_SCALE.search(stored.name):
            raise StartupError(
                f"{stored.name} is stored as {stored.format}, which is not read; "
                "serve the model's 16-bit files"
            )
