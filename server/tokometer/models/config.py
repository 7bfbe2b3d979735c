"""The shape of a model. It holds plain values, so the engine needs no transformers to read it."""

from dataclasses import dataclass

from tokometer_kernels.interface import CacheFormat, Gate

BYTES_16_BIT = 2
BYTES_32_BIT = 4


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # none for a layer without positions
    scale: float = 1.0


@dataclass(frozen=True)
class LayerConfig:
    """What may differ between the layers of one model."""

    rope: Rope
    window: int | None = None
    recurrent: bool = False  # the gated delta rule stands in for attention
    routed: bool = False  # a mixture of experts stands in for the MLP


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int
    width: int
    renormalise: bool = True
    shared_width: int = 0  # of one more expert, which serves every token


@dataclass(frozen=True)
class DeltaConfig:
    """The shape of a recurrent layer: a short convolution, then the gated delta rule."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # how many tokens the convolution sees
    tiled: bool = False  # value heads take the key heads in turn; otherwise neighbours share one

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values, which the convolution runs over."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_floats(self) -> int:
        """One layer's state: a matrix for each value head, and the convolution's earlier inputs."""
        return self.value_heads * self.key_dim * self.value_dim + (self.taps - 1) * self.channels


@dataclass(frozen=True)
class DecoderConfig:
    """A model that runs on our decoder. The defaults are Llama's, and a family overrides what differs."""

    architecture: str
    layers: tuple[LayerConfig, ...]
    vocabulary: int
    positions: int  # the longest context
    width: int  # of the hidden state
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    gate: Gate
    tied_embeddings: bool
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # added to each norm's stored weights
    qk_norm: bool = False
    post_norms: bool = False  # each block's result is normalised before it joins the residual
    gated_attention: bool = False
    experts: ExpertsConfig | None = None
    delta: DeltaConfig | None = None
    # The engine sets these two, from --kv-cache and from its kernels.
    cache_format: CacheFormat = "16-bit"
    cache_step_bytes: int = 0

    @property
    def recurrent_layers(self) -> int:
        return len([layer for layer in self.layers if layer.recurrent])

    @property
    def kv_bytes_per_token(self) -> int:
        layers = len(self.layers) - self.recurrent_layers
        number_bytes = 1 if self.cache_format == "int8" else BYTES_16_BIT
        head_bytes = self.head_dim * number_bytes + self.cache_step_bytes
        return layers * 2 * self.kv_heads * head_bytes  # a key and a value

    @property
    def state_bytes(self) -> int:
        """What one sequence's recurrent state takes, in fp32."""
        return self.recurrent_layers * self.delta.state_floats * BYTES_32_BIT if self.delta else 0

    @property
    def moe(self) -> bool:
        return any(layer.routed for layer in self.layers)


@dataclass(frozen=True)
class FallbackConfig:
    """A model that runs on transformers' forward pass, and why ours cannot run it."""

    architecture: str
    vocabulary: int
    positions: int
    kv_bytes_per_token: int
    moe: bool
    reason: str
    state_bytes: int = 0  # transformers keeps any state itself


ModelConfig = DecoderConfig | FallbackConfig
