"""Says where a GGUF file holds each tensor of a transformers checkpoint, and in what layout."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from ...errors import StartupError
from ..config import DecoderConfig, LayerConfig
from .header import GgufTensor, Header, refusal

GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"  # of the frequencies; the only record of Llama 3's scaling
SHORT_DIVISORS = "rope_factors_short.weight"  # LongRoPE's
LONG_DIVISORS = "rope_factors_long.weight"
LAYER_TENSOR = re.compile(
    r"blk\.(?P<layer>0|[1-9]\d*)\.(?P<tensor>(?P<module>\w+)(?P<kind>\.weight|\.bias|\.scale)?)", re.ASCII
)
ANY_LAYER = re.compile(r"blk\.(\d+)\.", re.ASCII)
# RoPE turns neighbours in these, where transformers and our kernels pair the two halves of a head.
INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe", "smollm3")

OUTER_NAMES = MappingProxyType(
    {
        GGUF_EMBEDDING: "model.embed_tokens.weight",
        "output_norm.weight": "model.norm.weight",
        GGUF_HEAD: "lm_head.weight",
        "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
        "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
        "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    }
)
MODULES = MappingProxyType(
    {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }
)
# By architecture, the modules that mean something else there.
OWN_MODULES: Mapping[str, Mapping[str, str]] = MappingProxyType(
    {
        "phi3": {"ffn_up": "mlp.gate_up_proj"},
        "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
        "gemma4": {"ffn_norm": "pre_feedforward_layernorm", "ffn_gate_inp": "router.proj"},
    }
)
PARAMETERS = MappingProxyType(  # those that transformers keeps as no module's weight or bias
    {
        "attn_sinks.weight": "self_attn.sinks",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    }
)
STACKED_EXPERTS = MappingProxyType(  # with the projections that each expert's rows hold, in equal parts
    {
        "ffn_gate_exps": ("gate_proj",),
        "ffn_up_exps": ("up_proj",),
        "ffn_down_exps": ("down_proj",),
        "ffn_gate_up_exps": ("gate_proj", "up_proj"),
    }
)


@dataclass(frozen=True)
class Source:
    """The part of a file that makes one of our tensors. `stored` already has our shape."""

    name: str  # in the file
    stored: GgufTensor
    interleaved_dim: int = 0  # the width of a head, if its rows alternate between its halves
    negated_exp: bool = False  # the file has -exp(x)


def misshapen(name: str, stored: GgufTensor) -> StartupError:
    return refusal(stored.path, f"{name} has the shape {stored.shape}, which does not fit the file's keys")


def expert_sources(source: Source, module: str, config: DecoderConfig) -> Iterator[tuple[str, Source]]:
    stored = source.stored
    projections = STACKED_EXPERTS[module]
    experts = config.experts
    is_bias = source.name.endswith(".bias")
    dimensions = 2 if is_bias else 3
    if not experts or len(stored.shape) != dimensions or stored.shape[0] != experts.count:
        raise misshapen(source.name, stored)
    if stored.shape[1] % len(projections):
        raise misshapen(source.name, stored)
    rows = stored.shape[1] // len(projections)
    if is_bias:
        stored = replace(stored, shape=(math.prod(stored.shape),))
    holder = "experts" if experts.beside_mlp else "mlp.experts"
    for expert in range(experts.count):
        for place, projection in enumerate(projections):
            first = (expert * len(projections) + place) * rows
            yield f"{holder}.{expert}.{projection}", replace(source, stored=stored.rows(first, rows))


def unfused(source: Source, config: DecoderConfig, layer: LayerConfig) -> Iterator[tuple[str, Source]]:
    """The queries, keys and values of a file that has them as one tensor, under GGUF's names."""
    shape = config.shape_of(layer)
    queries = config.heads * shape.head_dim * (2 if config.gated_attention else 1)
    keys = shape.kv_heads * shape.head_dim
    stored = source.stored
    if stored.shape[0] != queries + 2 * keys or len(stored.shape) > 2:
        raise misshapen(source.name, stored)
    for module, first, count in (
        ("attn_q", 0, queries),
        ("attn_k", queries, keys),
        ("attn_v", queries + keys, keys),
    ):
        yield module, replace(source, stored=stored.rows(first, count))


def in_our_layout(source: Source, module: str, config: DecoderConfig) -> Source:
    stored = source.stored
    if module in ("attn_q", "attn_k") and config.architecture in INTERLEAVING:
        return replace(source, interleaved_dim=config.head_dim)
    if module == "ssm_a":
        return replace(source, negated_exp=True)
    if module == "ssm_conv1d" and len(stored.shape) == 2:
        return replace(source, stored=replace(stored, shape=(stored.shape[0], 1, stored.shape[1])))
    if module == "ffn_gate_inp_shexp" and len(stored.shape) == 1:
        return replace(source, stored=replace(stored, shape=(1, *stored.shape)))
    return source


def module_sources(
    source: Source, module: str, config: DecoderConfig, layer: LayerConfig
) -> Iterator[tuple[str, Source]]:
    """By the names of our modules, which lack the `.weight` or `.bias`."""
    if module in STACKED_EXPERTS:
        yield from expert_sources(source, module, config)
        return
    if module not in MODULES:
        raise unplaced(source, config)
    own = OWN_MODULES.get(config.architecture, {})
    fused = module == "attn_qkv" and not layer.recurrent
    for name, part in unfused(source, config, layer) if fused else [(module, source)]:
        yield own.get(name, MODULES[name]), in_our_layout(part, name, config)


def layer_sources(source: Source, config: DecoderConfig) -> Iterator[tuple[str, Source]]:
    match = LAYER_TENSOR.fullmatch(source.name)
    if not match or (index := int(match["layer"])) >= config.depth:
        raise unplaced(source, config)
    if match["tensor"] in PARAMETERS:
        yield f"model.layers.{index}.{PARAMETERS[match['tensor']]}", source
        return
    if match["kind"] == ".scale":
        raise unplaced(source, config)
    for name, part in module_sources(source, match["module"], config, config.layers[index]):
        yield f"model.layers.{index}.{name}{match['kind'] or ''}", part


def unplaced(source: Source, config: DecoderConfig) -> StartupError:
    """To leave a tensor out would give wrong text without a word."""
    cause = f"it has the tensor {source.name}, for which this {config.architecture} model has no use"
    return refusal(source.stored.path, cause)


def sources_in(header: Header, config: DecoderConfig) -> dict[str, Source]:
    """By our names. RoPE's divisors and the layers for multi-token prediction are left out."""
    predictors = range(len(config.layers), int(header.metadata[f"{config.architecture}.block_count"]))
    has_long_rope = any(layer.rope.long_frequencies for layer in config.layers)
    divisors = (ROPE_DIVISORS, SHORT_DIVISORS, LONG_DIVISORS) if has_long_rope else (ROPE_DIVISORS,)
    sources: dict[str, Source] = {}
    for name, stored in header.tensors.items():
        layer = ANY_LAYER.match(name)
        if name in divisors or (layer and int(layer[1]) in predictors):
            continue
        whole = Source(name, stored)
        parts = [(OUTER_NAMES[name], whole)] if name in OUTER_NAMES else layer_sources(whole, config)
        for ours, source in parts:
            if ours in sources:
                raise unplaced(source, config)
            sources[ours] = source
    return sources
