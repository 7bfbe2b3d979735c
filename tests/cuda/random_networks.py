"""Loads a shape with the real loaders, from random weights that are made on the device as they are read.

On PyTorch's meta device they take no memory. benchmarks/gpu.py shares this, without the server's packages.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.support.blocks import random_blocks
from tokometer.models.config import EncoderConfig, Pooling
from tokometer.models.encoder_loader import EncoderLoader
from tokometer.models.encoder_shape import encoder_shape
from tokometer.models.families import decoder_config
from tokometer.models.kinds import ENCODER_FAMILIES
from tokometer.models.loader import ROUTERS, Loader
from tokometer.models.mtp import load_mtp, mtp_config
from tokometer.models.safetensors_weights import text_name
from tokometer.models.tensor_names import EMBEDDING, HEAD, LAYERS
from tokometer.models.weights import DTYPES, TensorInfo, Weights
from tokometer_kernels.blocks import BLOCK_FORMATS, Blocks, block_size

CONTEXT = 8192
WEIGHT_STD = 0.02
DISTINCT_ROWS = 16  # of blocks, which are made on the CPU and then repeated
MIXED = "q4_k_m"  # llama.cpp's usual recipe, with these matrices in Q6_K
FINER_IN_MIXED = ("v_proj.weight", "in_proj_qkv.weight", "down_proj.weight", "down_proj", HEAD)
FLOATS_IN_GGUF = (*ROUTERS, "shared_expert_gate.weight", "conv1d.weight", "bias")
MODEL_CLASSES = {
    "generate": AutoModelForCausalLM,
    "embed": AutoModel,
    "rerank": AutoModelForSequenceClassification,
}


class Storage(NamedTuple):
    """How a checkpoint holds its weights, and what --quantize makes of them."""

    floats: str = "bf16"
    quantize: str | None = None
    gguf: str | None = None  # a block format, MIXED, or f16

    def __str__(self):
        return "+".join(filter(None, (self.gguf or self.floats, self.quantize)))


class RandomWeights(Weights):
    def __init__(self, tensors, device):
        super().__init__([], tensors, on_progress=lambda _: None)
        self._device = device

    def _read(self, name, part):
        info = self.tensors[name]
        shape = info.shape
        if isinstance(part, slice):
            shape = (len(range(shape[0])[part]), *shape[1:])
        elif part is not None:
            shape = shape[1:]
        if info.format in BLOCK_FORMATS:
            return self._blocks(info.format, *shape)
        if len(shape) == 1:  # the loader looks at some of these
            return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, device="cpu")
        weight = torch.empty(shape, dtype=DTYPES[info.format], device=self._device)
        return weight if weight.is_meta else weight.normal_(std=WEIGHT_STD)

    def _blocks(self, format, outputs, inputs):
        if self._device == "meta":
            weights, nbytes = block_size(format)
            return Blocks(
                format, torch.empty(outputs, inputs // weights * nbytes, dtype=torch.uint8, device="meta")
            )
        rows = random_blocks(format, DISTINCT_ROWS, inputs).data.to(self._device)
        return Blocks(format, rows.repeat(math.ceil(outputs / DISTINCT_ROWS), 1)[:outputs])


class RandomCheckpoint:
    """Our config of a shape, and the tensors that transformers gives it."""

    def __init__(self, shape):
        self.source = source = AutoConfig.for_model(**shape.values, pad_token_id=0, num_labels=1)
        with torch.device("meta"):
            module = MODEL_CLASSES[shape.task].from_config(source)
        self._shapes = {text_name(name): tuple(each.shape) for name, each in module.state_dict().items()}
        pooling = Pooling(("lasttoken",), normalise=True) if shape.task == "embed" else None
        if source.model_type in ENCODER_FAMILIES:
            self.config = encoder_shape(source, pooling, sigmoid=not pooling)
        else:
            self.config = replace(decoder_config(source), pooling=pooling, positions=CONTEXT)
            if self.config.tied_embeddings:
                self._shapes.pop(HEAD, None)
            if self.config.experts and self.config.experts.interleaved:
                self._transpose_experts()

    def weights(self, storage, device):
        tensors = {
            name: TensorInfo(shape, self._format(name, shape, storage))
            for name, shape in self._shapes.items()
        }
        return RandomWeights(tensors, device)

    def load(self, kernels, storage, vision=None):
        weights = self.weights(storage, kernels.device)
        if isinstance(self.config, EncoderConfig):
            return EncoderLoader(self.config, weights, kernels, storage.quantize).encoder()
        config = replace(self.config, vision=vision)
        if storage.gguf and config.delta:
            config = replace(config, delta=replace(config.delta, tiled=True))
        # The loader gathers some tensors on the host, where meta ones cannot be copied to.
        with torch.device("meta") if kernels.device == "meta" else nullcontext():
            return Loader(config, weights, kernels, storage.quantize).decoder()

    def load_mtp(self, model, storage):
        """transformers has no such head. Its layer is like the model's last."""
        last = f"{LAYERS}.{self.config.depth - 1}."
        width = self.config.width
        shapes = {
            name.replace(last, "mtp.layers.0."): each for name, each in self._shapes.items() if last in name
        }
        shapes["mtp.fc.weight"] = (width, 2 * width)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            shapes[f"mtp.{norm}.weight"] = (width,)
        tensors = {name: TensorInfo(shape, storage.floats) for name, shape in shapes.items()}
        weights = RandomWeights(tensors, model.kernels.device)
        return load_mtp(mtp_config(model.config), weights, model, "int8" if storage.quantize else None)

    def _transpose_experts(self):
        """MXFP4 has its outputs first, and transformers' floats their inputs."""
        for name, shape in self._shapes.items():
            if len(shape) == 3:
                experts, inputs, outputs = shape
                self._shapes[name] = (experts, outputs, inputs)

    def _format(self, name, shape, storage):
        if len(shape) == 1 or name.endswith(FLOATS_IN_GGUF):
            return storage.floats
        if len(shape) == 3 and self.config.experts.interleaved:  # gpt-oss's are published so
            return "mxfp4"
        if storage.gguf in (None, "f16"):
            return storage.floats
        format = storage.gguf
        if format == MIXED:
            is_head = name == EMBEDDING and HEAD not in self._shapes
            format = "q6_k" if is_head or name.endswith(FINER_IN_MIXED) else "q4_k"
        if shape[-1] % block_size(format)[0]:  # llama.cpp then takes a type of small blocks
            return "q5_0" if format == "q4_k" else "q8_0"
        return format
