"""Builds the blocks that mix tokens: attention, and the gated delta rule."""

from dataclasses import replace

import torch
from torch import Tensor

from tokometer_kernels.interface import Attention, DeltaRule, Norm

from .blocks import AttentionBlock, DeltaBlock
from .config import DeltaConfig, LayerConfig, QueryScaling, Rope
from .packer import Piece
from .parts import Parts, pieces_of
from .tensor_names import Place


def rope_table(rope: Rope, positions: int) -> Tensor:
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies_for(positions)))
    return torch.cat((angles.cos(), angles.sin()), dim=1) * rope.scale


def query_scales(scaling: QueryScaling, positions: int) -> Tensor:
    return 1 + scaling.beta * (torch.arange(positions) // scaling.span).float().log1p()


class AttentionLoader:
    """Makes the tables by position once, for all the layers that share them."""

    def __init__(self, parts: Parts) -> None:
        config = parts.config
        self._parts = parts
        self._config = config
        self._ropes: dict[Rope, Tensor] = {}
        self._query_scales = None
        if config.query_scaling:
            self._query_scales = query_scales(config.query_scaling, config.positions).to(parts.device)
        axes = config.vision.rope_axes if config.vision else ()
        self._rope_axes = torch.tensor(axes, dtype=torch.int32, device=parts.device) if axes else None

    def block(self, place: Place, layer: LayerConfig, source: AttentionBlock | None) -> AttentionBlock:
        """`place` is the layer's, and `source` the block of its `kv_source`."""
        config = self._config
        parts = self._parts
        module = place["attention"]
        if source:
            self._ignore_keys_and_values(module)
        mixer = self._mixer(module, layer)
        return AttentionBlock(
            norm=parts.norm(place["mixer_norm"]),
            projection=parts.pack(self._projection(module, mixer)),
            mixer=mixer,
            output=parts.matrix(module["attention_output"], config.width, mixer.heads * mixer.head_dim),
            post_norm=parts.norm(place["attention_post_norm"]) if config.post_norms else None,
            scale=config.residual_scale,
            kv_bytes=config.kv_bytes_of(layer),
            kv_source=source,
        )

    def _mixer(self, module: Place, layer: LayerConfig) -> Attention:
        config = self._config
        parts = self._parts
        head_dim, kv_heads, _ = config.shape_of(layer)
        query_norm = key_norm = value_norm = None
        if config.qk_norm:
            query_norm = parts.norm(module["query_norm"], head_dim)
        if config.qk_norm and layer.owns_kv:
            key_norm = parts.norm(module["key_norm"], head_dim)
        if config.value_norm and layer.owns_kv:
            value_norm = Norm(torch.ones(head_dim, device=parts.device), config.norm_eps)
        return Attention(
            heads=config.heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=self._rope_table(layer.rope),
            rope_spread=layer.rope.spread,
            rope_axes=self._rope_axes,
            scale=config.attention_scale,
            query_scales=self._query_scales,
            window=layer.window,
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            sinks=parts.floats(module["sinks"].name, config.heads) if config.sinks else None,
            gated=config.gated_attention,
            keys_as_values=layer.keys_as_values and layer.owns_kv,
            queries_only=not layer.owns_kv,
            cache_format=config.cache_format,
        )

    def _projection(self, module: Place, mixer: Attention) -> list[Piece]:
        width = self._config.width
        queries, keys, values, gates = (heads * mixer.head_dim for heads in mixer.qkv_heads)
        if module["qkv"].exists and not gates:
            return pieces_of(module, {"qkv": queries + keys + values}, width)
        outputs = {"query": queries + gates, "key": keys, "value": values}
        pieces = pieces_of(module, {part: size for part, size in outputs.items() if size}, width)
        if not gates:
            return pieces
        # Each query head is stored with its gate, and the kernels want those last.
        query_rows, gate_rows = torch.arange(queries + gates).view(mixer.heads, 2, -1).unbind(1)
        both, *others = pieces
        return [replace(both, rows=query_rows.flatten()), *others, replace(both, rows=gate_rows.flatten())]

    def _rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._ropes:
            self._ropes[rope] = rope_table(rope, self._config.positions).to(self._parts.device)
        return self._ropes[rope]

    def _ignore_keys_and_values(self, module: Place) -> None:
        """Gemma 4's checkpoints store these for the layers that use another's, too."""
        weights = self._parts.weights
        unused = tuple(f"{module[part].name}." for part in ("key", "value", "key_norm"))
        for name in [name for name in weights.unread if name.startswith(unused)]:
            weights.ignore(name)


def delta_block(parts: Parts, place: Place, delta: DeltaConfig) -> DeltaBlock:
    config = parts.config
    module = place["delta_rule"]
    heads = delta.value_heads
    values = heads * delta.value_dim
    outputs = {"delta_qkv": delta.channels, "delta_gate": values, "delta_beta": heads, "delta_step": heads}
    conv = parts.floats(module["delta_conv"].weight, delta.channels, 1, delta.taps)
    mixer = DeltaRule(
        key_heads=delta.key_heads,
        value_heads=heads,
        key_dim=delta.key_dim,
        value_dim=delta.value_dim,
        conv=conv[:, 0].T.contiguous(),
        decay=-parts.floats(module["delta_log_decay"].name, heads).exp(),
        step_bias=parts.floats(module["delta_step_bias"].name, heads),
        norm=Norm(parts.floats(module["delta_norm"].weight, delta.value_dim), config.norm_eps),  # no offset
        tiled=delta.tiled,
    )
    return DeltaBlock(
        norm=parts.norm(place["mixer_norm"]),
        projection=parts.pack(pieces_of(module, outputs, config.width)),
        mixer=mixer,
        output=parts.matrix(module["delta_output"], config.width, values),
        scale=config.residual_scale,
        state_bytes=delta.state_bytes,
    )
