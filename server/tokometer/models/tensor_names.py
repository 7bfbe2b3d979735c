"""The names that checkpoints give to the parts of a decoder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from types import MappingProxyType

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
FINAL_NORM = "model.norm"
LAYERS = "model.layers"
# Gemma 4's embeddings for each layer, side by side.
PER_LAYER_EMBEDDING = "model.embed_tokens_per_layer.weight"
PER_LAYER_PROJECTION = "model.per_layer_model_projection.weight"
PER_LAYER_NORM = "model.per_layer_projection_norm"

# For each part, its names within the module that holds it. The first that a checkpoint has is taken.
NAMES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        # In a layer.
        "mixer_norm": ("input_layernorm",),
        "attention": ("self_attn",),
        "delta_rule": ("linear_attn",),
        "mlp_norm": ("post_attention_layernorm",),
        "mlp": ("mlp", "shared_mlp"),
        "mixture": ("mlp", "block_sparse_moe"),
        "scalar": ("layer_scalar",),
        # In a layer that has norms after its blocks too.
        "attention_post_norm": ("post_attention_layernorm",),
        "mlp_pre_norm": ("pre_feedforward_layernorm",),
        "mlp_post_norm": ("post_feedforward_layernorm",),
        # In a layer that has experts beside its MLP. It is their mixture itself.
        "dense_post_norm": ("post_feedforward_layernorm_1",),
        "experts_pre_norm": ("pre_feedforward_layernorm_2",),
        "experts_post_norm": ("post_feedforward_layernorm_2",),
        "router_norm": ("router.scale",),
        "expert_scales": ("router.per_expert_scale",),
        # In a layer that has its own embedding.
        "per_layer_gate": ("per_layer_input_gate",),
        "per_layer_output": ("per_layer_projection",),
        "per_layer_post_norm": ("post_per_layer_input_norm",),
        # In attention.
        "query": ("q_proj",),
        "key": ("k_proj",),
        "value": ("v_proj",),
        "qkv": ("qkv_proj",),  # in place of those three
        "attention_output": ("o_proj",),
        "query_norm": ("q_norm",),
        "key_norm": ("k_norm",),
        "sinks": ("sinks",),
        # In the delta rule.
        "delta_qkv": ("in_proj_qkv",),
        "delta_gate": ("in_proj_z",),
        "delta_beta": ("in_proj_b",),
        "delta_step": ("in_proj_a",),
        "delta_conv": ("conv1d",),
        "delta_log_decay": ("A_log",),
        "delta_step_bias": ("dt_bias",),
        "delta_norm": ("norm",),
        "delta_output": ("out_proj",),
        # In an MLP, or an expert.
        "gate": ("gate_proj", "w1"),
        "up": ("up_proj", "w3"),
        "gate_up": ("gate_up_proj", "input_linear"),  # in place of those two
        "down": ("down_proj", "w2", "output_linear"),
        # In a mixture of experts.
        "router": ("gate", "router.layer", "router.proj", "router"),
        "experts": ("experts",),  # holds one MLP under each number
        # Of all experts together, in place of that.
        "stacked_gate_up": ("experts.gate_up_proj", "input_linear.weight"),
        "stacked_down": ("experts.down_proj", "output_linear.weight"),
        "shared_expert": ("shared_expert",),
        "shared_expert_gate": ("shared_expert_gate",),
    }
)


def with_modules(tensors: Iterable[str]) -> frozenset[str]:
    """These names, and those of all the modules that hold them."""
    return frozenset(name for tensor in tensors for name in accumulate(tensor.split("."), "{}.{}".format))


@dataclass(frozen=True)
class Place:
    """A module or a tensor of one checkpoint. Indexing it by a key of NAMES gives that part of it.

    A part that the checkpoint lacks gets its first name, so that reading it says what is missing.
    """

    name: str
    stored: frozenset[str]  # `with_modules` of the checkpoint's tensors

    def __getitem__(self, part: str) -> "Place":
        places = [self.child(name) for name in NAMES[part]]
        return next((place for place in places if place.exists), places[0])

    def child(self, name: str | int) -> "Place":
        return Place(f"{self.name}.{name}", self.stored)

    @property
    def exists(self) -> bool:
        return self.name in self.stored

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"
