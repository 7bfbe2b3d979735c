"""The shape of a model. It holds plain values, so the engine needs no transformers to read it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokometer_kernels.interface import Activation, CacheFormat, ClampedGate, Gate

BYTES_16_BIT = 2
BYTES_32_BIT = 4
MAX_HEAD_DIM = 512  # that the kernels take
POSITION_AXES = 3  # time, height and width

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class CacheSizes(NamedTuple):
    """How much the blocks of a model can remember."""

    pages: int  # of each layer that sees its whole context
    state_slots: int = 0
    window_pages: int = 0  # of each layer that has a window; with 0, those have `pages` too


@dataclass(frozen=True)
class Pooling:
    """How an embedder makes one vector of an input's final hidden states."""

    modes: tuple[PoolingMode, ...]  # their results are joined
    normalise: bool
    most_dimensions: int | None = None  # the rest are cut off, after the normalisation

    def dimensions(self, width: int) -> int:
        joined = width * len(self.modes)
        return min(joined, self.most_dimensions or joined)


@dataclass(frozen=True)
class VisionConfig:
    """What a decoder does differently for a model that reads images."""

    mutual_tokens: int = 0  # an image has so many, which all see each other; 0 if they are causal
    # For each rotary frequency, the axis of positions that it follows. Empty if there is only one.
    rope_axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # none for a layer without positions
    scale: float = 1.0
    # LongRoPE has a second set, for contexts longer than `short_positions`.
    long_frequencies: tuple[float, ...] = ()
    short_positions: int = 0
    spread: bool = False  # pairs lie half a head apart, though there are frequencies for only the first ones

    def frequencies_for(self, positions: int) -> tuple[float, ...]:
        """The served context decides, for all sequences, since keys in a cache cannot be rotated again."""
        if self.long_frequencies and positions > self.short_positions:
            return self.long_frequencies
        return self.frequencies


@dataclass(frozen=True)
class QueryScaling:
    """Queries grow with their position: by 1 + beta * log(1 + position // span)."""

    beta: float
    span: int


@dataclass(frozen=True)
class LayerConfig:
    """What may differ between the layers of one model."""

    rope: Rope
    window: int | None = None
    recurrent: bool = False  # the gated delta rule stands in for attention
    routed: bool = False  # a mixture of experts stands in for the MLP
    kv_source: int | None = None  # the earlier layer whose cache it reads, having no keys and values itself
    keys_as_values: bool = False  # one projection gives both
    # None is the model's. `DecoderConfig.shape_of` gives what holds.
    head_dim: int | None = None
    kv_heads: int | None = None
    mlp_width: int | None = None

    @property
    def owns_kv(self) -> bool:
        return not self.recurrent and self.kv_source is None


class LayerShape(NamedTuple):
    head_dim: int
    kv_heads: int
    mlp_width: int


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    active: int
    width: int
    renormalise: bool = True
    shared_width: int = 0  # of one more expert, which serves every token
    # Gemma 4 keeps a layer's MLP beside them. Each has its own norms, and each expert a scale.
    beside_mlp: bool = False
    interleaved: bool = False  # gpt-oss's layout: an expert's gates alternate with what they gate
    clamp: ClampedGate | None = None  # in place of the model's gate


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

    @property
    def state_bytes(self) -> int:
        return self.state_floats * BYTES_32_BIT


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
    value_norm: bool = False  # each head's values are normalised, with no weights
    sinks: bool = False  # each head's softmax has one more logit, which has no value
    query_scaling: QueryScaling | None = None
    layer_scalars: bool = False  # each layer ends by multiplying the hidden state by a stored number
    per_layer_width: int = 0  # of the embedding that each layer has of a token
    logit_cap: float = 0.0  # logits become cap * tanh(logit / cap)
    experts: ExpertsConfig | None = None
    delta: DeltaConfig | None = None
    pooling: Pooling | None = None  # an embedder's, in place of a head
    vision: VisionConfig | None = None
    # The engine sets these two, from --kv-cache and from its kernels.
    cache_format: CacheFormat = "16-bit"
    cache_step_bytes: int = 0

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def recurrent_layers(self) -> int:
        return len([layer for layer in self.layers if layer.recurrent])

    def shape_of(self, layer: LayerConfig) -> LayerShape:
        return LayerShape(
            head_dim=layer.head_dim or self.head_dim,
            kv_heads=layer.kv_heads or self.kv_heads,
            mlp_width=layer.mlp_width or self.mlp_width,
        )

    def kv_bytes_of(self, layer: LayerConfig) -> int:
        """For one token, in the cache that this layer reads."""
        shape = self.shape_of(layer)
        number_bytes = 1 if self.cache_format == "int8" else BYTES_16_BIT
        head_bytes = shape.head_dim * number_bytes + self.cache_step_bytes
        return 2 * shape.kv_heads * head_bytes  # a key and a value

    @property
    def kv_bytes_per_token(self) -> int:
        """Of the layers that see their whole context."""
        return sum(self.kv_bytes_of(layer) for layer in self.layers if layer.owns_kv and not layer.window)

    @property
    def window_bytes_per_token(self) -> int:
        """Of the layers that have a window."""
        return sum(self.kv_bytes_of(layer) for layer in self.layers if layer.owns_kv and layer.window)

    def rope_bytes(self, positions: int) -> int:
        """Of the tables of cosines and sines, for a context of this length."""
        frequencies = sum(len(rope.frequencies) for rope in {layer.rope for layer in self.layers})
        return positions * 2 * frequencies * BYTES_32_BIT

    @property
    def window(self) -> int:
        """The longest of any layer, or 0."""
        return max(layer.window or 0 for layer in self.layers)

    @property
    def state_bytes(self) -> int:
        """What one sequence's recurrent state takes, in fp32."""
        return self.recurrent_layers * self.delta.state_bytes if self.delta else 0

    @property
    def moe(self) -> bool:
        return any(layer.routed for layer in self.layers)

    @property
    def longest_unsplit(self) -> int:
        """The most tokens that see each other, and so must be computed in one step."""
        return self.vision.mutual_tokens if self.vision else 0


@dataclass(frozen=True)
class EncoderConfig:
    """BERT or one of its kin: an embedder if it has a pooling, and otherwise a cross-encoder."""

    architecture: str
    depth: int  # in layers
    vocabulary: int
    positions: int  # the longest input
    stored_positions: int  # the rows of their table,
    first_position: int  # and the row of an input's first token
    token_types: int
    width: int
    mlp_width: int
    heads: int
    norm_eps: float
    activation: Activation
    pooling: Pooling | None
    sigmoid: bool = False  # a cross-encoder's score is that of its logit
    cache_step_bytes: int = 0  # the engine sets it, from its kernels
    state_bytes: int = 0
    window_bytes_per_token: int = 0
    window: int = 0
    moe: bool = False

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def kv_bytes_per_token(self) -> int:
        """A key and a value, of one layer at a time."""
        return 2 * self.heads * (self.head_dim * BYTES_16_BIT + self.cache_step_bytes)

    @property
    def longest_unsplit(self) -> int:
        return self.positions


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
    window_bytes_per_token: int = 0
    window: int = 0
    longest_unsplit: int = 0


ModelConfig = DecoderConfig | EncoderConfig | FallbackConfig
