"""Builds a decoder from a checkpoint's tensors."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from tokometer_kernels.interface import (
    Attention,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Quantization,
)

from .blocks import AttentionBlock, Block, DeltaBlock, ExpertsBlock, MlpBlock
from .config import DecoderConfig, DeltaConfig, ExpertsConfig, LayerConfig, Rope
from .decoder import Decoder
from .packer import Packer, Piece, projections
from .quantize_cache import QuantizeCache
from .weights import Weights

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TIE_CHECK_ROWS = 64  # how much of the head is compared with the embedding

# The names under which checkpoints store the same thing.
MLP_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
FUSED_EXPERTS_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
ROUTER_NAMES = tuple(
    (module, f"{module}.{router}.weight")
    for module in ("mlp", "block_sparse_moe")
    for router in ("gate", "router", "router.layer")
)
DOWN_PROJECTION = re.compile(r"model\.layers\.(?P<layer>\d+)\..*\.(down_proj|w2|output_linear)(\.weight)?")
OUTER_LAYERS_SHARE = 0.1  # at each end


def quantization_of(name: str, quantize: Quantization | None, layers: int) -> Quantization | None:
    """What --quantize makes of a matrix of floats, in a model of this many layers."""
    if name.endswith(tuple(router for _, router in ROUTER_NAMES)):
        return None  # a small error here picks other experts
    if quantize and name in (EMBEDDING, HEAD):
        return "int8"  # at four bits, it would cost two thirds as much accuracy as all the layers
    if quantize and (down := DOWN_PROJECTION.fullmatch(name)):
        depth = int(down["layer"]) / layers
        if not OUTER_LAYERS_SHARE <= depth < 1 - OUTER_LAYERS_SHARE:
            return "int8"  # errors at either end of the model cost most
    return quantize


def rope_table(rope: Rope, positions: int) -> Tensor:
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
    return torch.cat((angles.cos(), angles.sin()), dim=1) * rope.scale


class Loader:
    """Knows the names and layouts of tensors in checkpoints, and packs each for the kernels as it is read.

    `decoder` raises StartupError if a tensor is missing, or has another shape than the config implies.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        kernels: Kernels,
        quantize: Quantization | None,
        cache: QuantizeCache | None = None,
    ):
        self._config = config
        self._weights = weights
        self._kernels = kernels
        self._quantize = quantize
        self._packer = Packer(weights, kernels, cache or QuantizeCache())
        self._experts_read = torch.zeros(1, dtype=torch.int32, device=kernels.device)
        self._ropes = {
            rope: rope_table(rope, config.positions).to(kernels.device)
            for rope in {layer.rope for layer in config.layers}
        }
        axes = config.vision.rope_axes if config.vision else ()
        self._rope_axes = torch.tensor(axes, dtype=torch.int32, device=kernels.device) if axes else None

    def decoder(self) -> Decoder:
        config = self._config
        # The largest tensors come first, while there is most room beside them.
        embedding = self._vocabulary_matrix(EMBEDDING)
        head = self._head(embedding)
        blocks: list[Block] = []
        for index, layer in enumerate(config.layers):
            prefix = f"model.layers.{index}"
            if config.delta and layer.recurrent:
                blocks.append(self._delta(prefix, config.delta))
            else:
                blocks.append(self._attention(prefix, layer))
            if config.experts and layer.routed:
                blocks.append(self._experts_block(prefix, config.experts))
            else:
                blocks.append(self._mlp(prefix))
        norm = self._norm("model.norm")
        self._weights.check_all_used()
        return Decoder(
            config=config,
            kernels=self._kernels,
            embedding=embedding,
            blocks=tuple(blocks),
            final_norm=norm,
            head=head,
            experts_read=self._experts_read if config.experts else None,
        )

    def _head(self, embedding: Matrix) -> Matrix | None:
        if not self._config.pooling:
            return embedding if self._head_is_tied() else self._vocabulary_matrix(HEAD)
        if HEAD in self._weights:
            self._weights.ignore(HEAD)
        return None

    def _attention(self, prefix: str, layer: LayerConfig) -> Block:
        config = self._config
        name = f"{prefix}.self_attn"
        queries = config.heads * config.head_dim
        keys = config.kv_heads * config.head_dim
        gates = queries if config.gated_attention else 0
        outputs = {"q_proj": queries + gates, "k_proj": keys, "v_proj": keys}
        pieces = projections(name, outputs, config.width)
        if config.gated_attention:  # each query head is stored with its gate, and the kernels want those last
            query_rows, gate_rows = torch.arange(queries + gates).view(config.heads, 2, -1).unbind(1)
            both, *others = pieces
            pieces = [
                replace(both, rows=query_rows.flatten()),
                *others,
                replace(both, rows=gate_rows.flatten()),
            ]
        attention = Attention(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=self._ropes[layer.rope],
            scale=config.attention_scale,
            window=layer.window,
            query_norm=self._norm(f"{name}.q_norm", config.head_dim) if config.qk_norm else None,
            key_norm=self._norm(f"{name}.k_norm", config.head_dim) if config.qk_norm else None,
            gated=config.gated_attention,
            cache_format=config.cache_format,
            rope_axes=self._rope_axes,
        )
        return AttentionBlock(
            norm=self._norm(f"{prefix}.input_layernorm"),
            projection=self._pack(pieces),
            mixer=attention,
            output=self._matrix(name, {"o_proj": config.width}, queries),
            post_norm=self._norm(f"{prefix}.post_attention_layernorm") if config.post_norms else None,
            scale=config.residual_scale,
            kv_bytes=config.kv_bytes_of(layer),
        )

    def _delta(self, prefix: str, delta: DeltaConfig) -> Block:
        config = self._config
        name = f"{prefix}.linear_attn"
        heads = delta.value_heads
        values = heads * delta.value_dim
        outputs = {"in_proj_qkv": delta.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        mixer = DeltaRule(
            key_heads=delta.key_heads,
            value_heads=heads,
            key_dim=delta.key_dim,
            value_dim=delta.value_dim,
            conv=self._floats(f"{name}.conv1d.weight", delta.channels, 1, delta.taps)[:, 0].T.contiguous(),
            decay=-self._floats(f"{name}.A_log", heads).exp(),
            step_bias=self._floats(f"{name}.dt_bias", heads),
            norm=Norm(self._floats(f"{name}.norm.weight", delta.value_dim), config.norm_eps),  # no offset
            tiled=delta.tiled,
        )
        return DeltaBlock(
            norm=self._norm(f"{prefix}.input_layernorm"),
            projection=self._matrix(name, outputs, config.width),
            mixer=mixer,
            output=self._matrix(name, {"out_proj": config.width}, values),
            scale=config.residual_scale,
            state_bytes=delta.state_bytes,
        )

    def _mlp(self, prefix: str) -> Block:
        config = self._config
        module = "shared_mlp" if f"{prefix}.shared_mlp.input_linear.weight" in self._weights else "mlp"
        gate_up, down = self._mlp_matrices(f"{prefix}.{module}", config.mlp_width)
        if not config.post_norms:
            norm = self._norm(f"{prefix}.post_attention_layernorm")
            return MlpBlock(norm=norm, projection=gate_up, output=down, scale=config.residual_scale)
        before, after = (self._norm(f"{prefix}.{side}_feedforward_layernorm") for side in ("pre", "post"))
        return MlpBlock(norm=before, projection=gate_up, output=down, post_norm=after)

    def _experts_block(self, prefix: str, experts: ExpertsConfig) -> ExpertsBlock:
        width = self._config.width
        module, router_name = next(
            (names for names in ROUTER_NAMES if f"{prefix}.{names[1]}" in self._weights), ROUTER_NAMES[0]
        )
        name = f"{prefix}.{module}"
        router = [Piece(f"{prefix}.{router_name}", (experts.count, width))]
        pairs = [self._expert_matrices(name, experts, index) for index in range(experts.count)]
        if experts.shared_width:
            pairs.append(self._mlp_matrices(f"{name}.shared_expert", experts.shared_width))
            router.append(Piece(f"{name}.shared_expert_gate.weight", (1, width)))
        gate_ups, downs = zip(*pairs, strict=True)
        return ExpertsBlock(
            norm=self._norm(f"{prefix}.post_attention_layernorm"),
            router=self._pack(router),
            experts=Experts(
                gate_ups=gate_ups,
                downs=downs,
                active=experts.active,
                renormalise=experts.renormalise,
                shared=experts.shared_width > 0,
                read_count=self._experts_read,
            ),
            scale=self._config.residual_scale,
        )

    def _expert_matrices(self, name: str, experts: ExpertsConfig, index: int) -> tuple[Matrix, Matrix]:
        """One expert's gate and up projections, and its down projection. They may be stored with the rest."""
        config = self._config
        for gate_up, down in FUSED_EXPERTS_NAMES:
            if f"{name}.{gate_up}" in self._weights:
                first = Piece(f"{name}.{gate_up}", (experts.count, 2 * experts.width, config.width), index)
                second = Piece(f"{name}.{down}", (experts.count, config.width, experts.width), index)
                return self._pack([first], config.gate), self._pack([second])
        return self._mlp_matrices(f"{name}.experts.{index}", experts.width)

    def _mlp_matrices(self, name: str, inner: int) -> tuple[Matrix, Matrix]:
        gate, up, down = next(
            (names for names in MLP_NAMES if f"{name}.{names[0]}.weight" in self._weights), MLP_NAMES[0]
        )
        gate_up = {gate: inner, up: inner}
        if f"{name}.input_linear.weight" in self._weights:  # Granite stores the two as one
            gate_up = {"input_linear": 2 * inner}
            down = "output_linear"
        width = self._config.width
        return self._matrix(name, gate_up, width, self._config.gate), self._matrix(name, {down: width}, inner)

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, gate: Gate | None = None) -> Matrix:
        return self._pack(projections(module, outputs, inputs), gate)

    def _pack(self, pieces: list[Piece], gate: Gate | None = None) -> Matrix:
        quantize = quantization_of(pieces[0].name, self._quantize, len(self._config.layers))
        return self._packer.pack(pieces, gate, quantize)

    def _head_is_tied(self) -> bool:
        """As in transformers, a stored head that differs from the embedding overrules the config."""
        config = self._config
        if not config.tied_embeddings or HEAD not in self._weights:
            return config.tied_embeddings
        head, embedding = (
            self._weights.read(name, config.vocabulary, config.width, part=slice(TIE_CHECK_ROWS))
            for name in (HEAD, EMBEDDING)
        )
        return torch.equal(head.float(), embedding.float())

    def _vocabulary_matrix(self, name: str) -> Matrix:
        return self._pack([Piece(name, (self._config.vocabulary, self._config.width))])

    def _norm(self, name: str, size: int | None = None) -> Norm:
        config = self._config
        return Norm(
            self._floats(f"{name}.weight", size or config.width) + config.norm_offset, config.norm_eps
        )

    def _floats(self, name: str, *shape: int) -> Tensor:
        return self._weights.read(name, *shape).float().to(self._kernels.device)
