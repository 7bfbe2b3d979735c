"""Builds the blocks that treat each token alone: an MLP, experts, or both."""

from dataclasses import replace

import torch
from torch import Tensor

from tokometer_kernels.blocks import BLOCK_FORMATS
from tokometer_kernels.interface import Experts, Matrix, Norm

from ..errors import StartupError
from .blocks import ExpertsBlock, MlpBlock
from .config import ExpertsConfig
from .gemma_blocks import MlpAndExpertsBlock
from .packer import Piece
from .parts import Parts, pieces_of
from .tensor_names import Place


def mlp_block(parts: Parts, place: Place, inner: int) -> MlpBlock:
    config = parts.config
    gate_up, down = parts.mlp(place["mlp"], inner)
    return MlpBlock(
        norm=parts.norm(place["mlp_pre_norm" if config.post_norms else "mlp_norm"]),
        projection=gate_up,
        output=down,
        post_norm=parts.norm(place["mlp_post_norm"]) if config.post_norms else None,
        scale=config.residual_scale,
    )


class ExpertsLoader:
    """Reads a mixture of experts, whether they are stored one by one or stacked."""

    def __init__(self, parts: Parts, shape: ExpertsConfig, read_count: Tensor) -> None:
        self._parts = parts
        self._shape = shape
        self._read_count = read_count

    def block(self, place: Place) -> ExpertsBlock:
        parts = self._parts
        return ExpertsBlock(
            norm=parts.norm(place["mlp_norm"]),
            router=self._router(place["mixture"]),
            experts=self._experts(place["mixture"]),
            scale=parts.config.residual_scale,
        )

    def beside_mlp(self, place: Place, inner: int) -> MlpAndExpertsBlock:
        parts = self._parts
        config = parts.config
        gate_up, down = parts.mlp(place["mlp"], inner)
        router_weight = parts.floats(place["router_norm"].name, config.width) * config.width**-0.5
        scales = parts.floats(place["expert_scales"].name, self._shape.count)
        return MlpAndExpertsBlock(
            mlp_norm=parts.norm(place["mlp_pre_norm"]),
            gate_up=gate_up,
            down=down,
            mlp_post_norm=parts.norm(place["dense_post_norm"]),
            router_norm=Norm(router_weight, config.norm_eps),
            router=self._router(place),
            experts_norm=parts.norm(place["experts_pre_norm"]),
            experts=replace(self._experts(place), scales=scales),
            experts_post_norm=parts.norm(place["experts_post_norm"]),
            post_norm=parts.norm(place["mlp_post_norm"]),
        )

    def _router(self, mixture: Place) -> Matrix:
        outputs = {"router": self._shape.count}
        if self._shape.shared_width:
            outputs["shared_expert_gate"] = 1
        return self._parts.pack(pieces_of(mixture, outputs, self._parts.config.width))

    def _experts(self, mixture: Place) -> Experts:
        shape = self._shape
        pairs = [self._expert(mixture, index) for index in range(shape.count)]
        if shape.shared_width:
            pairs.append(self._parts.mlp(mixture["shared_expert"], shape.shared_width))
        gate_ups, downs = zip(*pairs, strict=True)
        return Experts(
            gate_ups=gate_ups,
            downs=downs,
            active=shape.active,
            renormalise=shape.renormalise,
            shared=shape.shared_width > 0,
            read_count=self._read_count,
            clamp=shape.clamp,
        )

    def _expert(self, mixture: Place, index: int) -> tuple[Matrix, Matrix]:
        """Its gate and up projections as one, and its down projection."""
        parts = self._parts
        inner = self._shape.width
        width = parts.config.width
        if not mixture["stacked_gate_up"].exists:
            return parts.mlp(mixture["experts"].child(index), inner)
        gate_up = self._stacked(mixture["stacked_gate_up"].name, index, 2 * inner, width)
        down = self._stacked(mixture["stacked_down"].name, index, width, inner)
        if self._shape.interleaved:
            gate_up = replace(gate_up, rows=torch.arange(2 * inner).view(inner, 2).T.flatten())
        return parts.pack([gate_up], parts.config.gate), parts.pack([down])

    def _stacked(self, name: str, index: int, outputs: int, inputs: int) -> Piece:
        count = self._shape.count
        stored = self._parts.weights.tensors.get(name)
        # gpt-oss's floats have their inputs first, and its MXFP4 not. The shape cannot tell: some are square.
        if not (self._shape.interleaved and stored) or stored.format == "mxfp4":
            return Piece(name, (count, outputs, inputs), index)
        if stored.format in BLOCK_FORMATS:
            raise StartupError(
                f"{name} is quantised, but not as MXFP4; serve the model's MXFP4 or 16-bit files"
            )
        return Piece(name, (count, inputs, outputs), index, transposed=True)
