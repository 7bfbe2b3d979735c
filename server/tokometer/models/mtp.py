"""Qwen3.5's multi-token prediction head: one more layer, which guesses the token after the next."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokometer_kernels.interface import Batch, Matrix, Norm, Quantization

from .config import DecoderConfig
from .decoder import Decoder
from .loader import Loader
from .network import Activations
from .weights import Weights

MTP_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True, kw_only=True)
class MtpHead:
    """A decoder of one layer, with the embedding and the head of its model. Only its input is special."""

    decoder: Decoder
    embedding_norm: Norm
    state_norm: Norm
    join: Matrix

    def embed(self, batch: Batch, states: Tensor, buffers: Activations) -> None:
        """Joins each token's embedding with the final state of the token before it."""
        kernels = self.decoder.kernels
        hidden = self.decoder.embed(batch, buffers)
        normed = torch.zeros(2, *hidden.shape, dtype=hidden.dtype, device=hidden.device)
        kernels.add_normed(hidden, self.embedding_norm, normed[0])
        kernels.add_normed(states.to(hidden.dtype), self.state_norm, normed[1])
        kernels.linear(torch.cat(tuple(normed), dim=1), self.join, hidden)

    @property
    def weight_bytes(self) -> int:
        """Beside its model's."""
        return self.join.nbytes + sum(each.nbytes for block in self.decoder.blocks for each in block.matrices)


def mtp_config(model: DecoderConfig) -> DecoderConfig:
    """Its layer is like the model's last one of full attention. It takes an image's tokens for text."""
    attending = next((layer for layer in reversed(model.layers) if not layer.recurrent), model.layers[-1])
    return replace(model, layers=(replace(attending, recurrent=False),), vision=None)


def load_mtp(
    config: DecoderConfig, weights: Weights, model: Decoder, quantize: Quantization | None
) -> MtpHead:
    """`weights` are the checkpoint's `mtp.` tensors. Raises StartupError."""
    loader = Loader(config, weights, model.kernels, quantize)
    parts = loader.parts
    decoder = replace(
        model,
        config=config,
        blocks=tuple(loader.layer(parts.place("mtp.layers.0"), config.layers[0])),
        final_norm=parts.norm(parts.place("mtp.norm")),
        experts_read=loader.experts_read if config.experts else None,
    )
    return MtpHead(
        decoder=decoder,
        embedding_norm=parts.norm(parts.place("mtp.pre_fc_norm_embedding")),
        state_norm=parts.norm(parts.place("mtp.pre_fc_norm_hidden")),
        join=parts.matrix(parts.place("mtp.fc"), config.width, 2 * config.width),
    )
