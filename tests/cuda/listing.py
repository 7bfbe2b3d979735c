"""Lists the forms that a model launches, by serving it with the real engine on tensors without memory."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from inspect import isfunction
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig

from tests.cuda.forms import recording
from tests.cuda.models import always_drafting
from tests.cuda.random_networks import MIXED, RandomCheckpoint, Storage
from tests.cuda.shapes import SHAPES
from tests.support.engines import order
from tokometer.engine.engine import Engine
from tokometer.engine.messages import PromptImage
from tokometer.engine.pacer import Pacer
from tokometer.engine.peaks import GPU_PROBE, Product
from tokometer.engine.pooling_engine import PoolingEngine
from tokometer.engine.self_check.checks import comparisons_for
from tokometer.engine.self_check.probe import Pair, Probe
from tokometer.engine.startup import gpu_dtype
from tokometer.models.mtp import MTP_FAMILIES
from tokometer.models.vision.reading import VISION_FAMILIES
from tokometer_kernels.blocks import BLOCK_FORMATS, format_of
from tokometer_kernels.cuda import block_layout, weights
from tokometer_kernels.cuda.backend import CudaKernels

DRAFTED, DRAFTER = "SmolLM2-1.7B", "SmolLM2-135M"
SIZES = {
    "max_batch": 64,
    "prefill_chunk": 8192,
}  # with the defaults, few experts get rows for the largest tile
PAGES = 1024
STATE_SLOTS = 1024
IMAGE_TOKEN = 1
IMAGE_TOKENS = 256
# The prompts of each batch. Their rows and their number are 1, multiples of 16 and neither, for every tile.
BATCHES = [[1], [2], [16], [5, 12], [33], [3] * 16, [8] * 30 + [15], [500, 277]]
WHOLE = 1 << 40  # weights to pack at a time


class Setup(NamedTuple):
    """One way to serve a model."""

    model: str  # in SHAPES
    storage: Storage = Storage()
    images: bool = False
    draft: Storage | str | None = None  # DRAFTER's, or mtp

    def __str__(self):
        words = [
            self.model,
            str(self.storage),
            self.images and "images",
            self.draft and f"draft {self.draft}",
        ]
        return " ".join(filter(None, words))


class Launched(NamedTuple):
    warm: list  # the forms that start-up launches
    late: list  # any others, which a request would wait for


def setups_of(name):
    shape = SHAPES[name]
    floats = [Storage(each, quantize) for each in ("bf16", "f16") for quantize in (None, "int8", "int4")]
    yield from (Setup(name, storage) for storage in floats)
    if shape.task != "generate":  # embedders and rerankers are not read from GGUF files
        return
    files = [Storage("f16", gguf="f16"), *(Storage(gguf=each) for each in (MIXED, *BLOCK_FORMATS))]
    yield from (Setup(name, storage) for storage in files)
    if shape.multimodal_type:
        yield from (Setup(name, storage, images=True) for storage in floats)
    if shape.model_type in MTP_FAMILIES:
        yield from (Setup(name, storage, images=True, draft="mtp") for storage in floats)
    if name == DRAFTED:  # a drafter computes in its model's type, so here blocks meet fp16
        yield from (Setup(name, Storage("f16"), draft=storage) for storage in (Storage(), *files))


@cache
def checkpoint_of(name):
    return RandomCheckpoint(SHAPES[name].cut())


@cache
def vision_of(name):
    shape = SHAPES[name]
    module, family = VISION_FAMILIES[shape.multimodal_type]
    whole = AutoConfig.for_model(shape.multimodal_type, text_config=checkpoint_of(name).source)
    return getattr(import_module(f"tokometer.models.vision.{module}"), family)(whole, {}, IMAGE_TOKENS).config


class MetaKernels(CudaKernels):
    """Packs each kind of matrix once and whole, since PyTorch works out the shapes of meta tensors slowly."""

    def __init__(self, gpu, dtype):
        super().__init__(gpu, dtype)
        self._packed = {}

    def pack(self, weight, bias=None, gate=None, quantize=None):
        parts = weight if isinstance(weight, list) else [weight]
        kind = (*((format_of(part), *part.shape) for part in parts), bias is None, gate, quantize)
        if kind not in self._packed:
            with (
                patch.object(weights, "PACK_WEIGHTS", WHOLE),
                patch.object(block_layout, "REPACK_WEIGHTS", WHOLE),
            ):
                self._packed[kind] = super().pack(weight, bias, gate, quantize)
        return self._packed[kind]


class MetaProbe(Probe):
    """The start's check launches what it always does, but its reference computes nothing."""

    def __init__(self, kernels, max_rows):
        super().__init__(kernels, max_rows)
        for operation in ("linear", "attend", "recur", "mix"):
            setattr(self.reference, operation, lambda *_, **__: None)

    def random_rows(self, rows, width):
        return Pair(self.filled(rows, width, 0), torch.empty(rows, width))  # never touched, so it is free


class ReadyImages:
    """In the place of an ImageEncoder, whose tower launches none of our kernels."""

    waiting = None

    def __init__(self, model):
        self._embeddings = torch.empty(
            IMAGE_TOKENS, model.config.width, dtype=model.kernels.dtype, device="meta"
        )

    def supply(self, running):
        for sequence in running:
            sequence.embeddings.update({image.start: self._embeddings for image in sequence.images})


@contextmanager
def meta_reads_as_ones():
    """Lets the host read results back. Also skips cuBLAS's product, which is slow on meta tensors."""
    copy = torch.Tensor.copy_
    move = torch.Tensor.to
    tolist = torch.Tensor.tolist

    def on_cpu(tensor):
        return torch.ones(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor

    def copy_to(target, source, **_):
        return target if target.is_meta else copy(target, on_cpu(source))

    def move_to(tensor, *targets, **options):
        return move(on_cpu(tensor) if targets == ("cpu",) else tensor, *targets, **options)

    with (
        patch.multiple(torch.Tensor, cpu=on_cpu, copy_=copy_to, to=move_to),
        patch.object(torch.Tensor, "tolist", lambda each: tolist(on_cpu(each))),
        patch.object(torch.Tensor, "addmm_", lambda out, *_, **__: out),
    ):
        yield


@contextmanager
def unpaced():
    """Each batch of prompts takes one step, and is drafted for, whatever the clock says."""
    with (
        patch.object(Pacer, "prefill_budget", lambda *_, **__: lambda _: SIZES["prefill_chunk"]),
        always_drafting(),
    ):
        yield


class MetaServer:
    """A setup, loaded on the meta device."""

    def __init__(self, setup, gpu):
        checkpoint = checkpoint_of(setup.model)
        self._setup = setup
        self._calls = []
        self._weights = checkpoint.weights(setup.storage, "meta")
        self._kernels = kernels = MetaKernels(gpu, gpu_dtype(checkpoint.config, self._weights))
        vision = vision_of(setup.model) if setup.images else None
        self._model = checkpoint.load(kernels, setup.storage, vision)
        self._drafter = None
        if setup.draft == "mtp":
            self._drafter = checkpoint.load_mtp(self._model, setup.storage)
        elif setup.draft:
            self._drafter = checkpoint_of(DRAFTER).load(kernels, setup.draft)

    def launched(self):
        """Starts the engine on the GPU that the model was loaded for, and serves BATCHES."""
        with meta_reads_as_ones(), unpaced(), recording() as forms, self._keeping_calls(forms):
            self._probe()
            engine = self._new_engine()
            engine.warm_up()
            warm = list(forms)
            self._serve(engine)
        return Launched(warm, list(forms)[len(warm) :])

    def checked(self):
        """The forms that the start's check launches. It has its own, with which it reads weights back."""
        probe = MetaProbe(self._kernels, SIZES["prefill_chunk"])
        with meta_reads_as_ones():
            comparisons = comparisons_for(self._model)
            with recording() as forms, self._keeping_calls(forms):
                for compare in comparisons.values():
                    compare(probe)
        return list(forms)

    def forms_on(self, gpu):
        """All that `launched` and `checked` would find on another GPU, from their calls that gave a new form.

        That is far quicker, and is exact while every GPU changes tiles at the same numbers of rows.
        """
        with meta_reads_as_ones(), recording() as forms, patch.object(self._kernels, "gpu", gpu):
            for call in self._calls:
                call()
        return list(forms)

    def _keeping_calls(self, forms):
        def keeping(operation, *arguments, **keywords):
            known = len(forms)
            result = operation(*arguments, **keywords)
            if len(forms) > known:
                self._calls.append(partial(operation, *arguments, **keywords))
            return result

        kernels = self._kernels
        names = [name for name, each in vars(CudaKernels).items() if isfunction(each) and name[0] != "_"]
        return patch.multiple(kernels, **{name: partial(keeping, getattr(kernels, name)) for name in names})

    def _probe(self):
        """The product by which start-up measures the GPU."""
        _, rows, width = GPU_PROBE
        format = self._weights.format
        weight = torch.empty(width, width, dtype=self._weights.dtype, device="meta")
        quantize = format if format in BLOCK_FORMATS else self._setup.storage.quantize
        with torch.device("meta"):
            Product.record(self._kernels, weight, rows, quantize).run()

    def _new_engine(self):
        model = self._model
        options = SIZES | {
            "emit": lambda _: None,
            "state_slots": STATE_SLOTS if model.config.state_bytes else 0,
            "window_pages": PAGES if model.config.window else 0,
        }
        if not model.head:
            return PoolingEngine(model, PAGES, **options)
        images = ReadyImages(model) if self._setup.images else None
        return Engine(model, PAGES, graphs=False, images=images, drafter=self._drafter, **options)

    def _serve(self, engine):
        numbers = count(IMAGE_TOKEN + 1)  # each prompt repeats its own, so that none is cached
        new_tokens = 4 if self._drafter else 2
        for lengths in BATCHES:
            orders = [
                order(number, [number] * length, new_tokens)
                for length, number in zip(lengths, numbers, strict=False)
            ]
            if self._setup.images:
                orders[0] = with_image(orders[0])
            for each in orders:
                engine.submit(each)
            while engine.busy:
                engine.step()


def with_image(submit):
    """All but the last token of a short prompt become an image's."""
    tokens = min(IMAGE_TOKENS, len(submit.prompt) - 1)
    if not tokens:
        return submit
    digest = str(submit.sequence).encode()
    image = PromptImage(b"", digest, start=0, end=tokens, token=IMAGE_TOKEN, tokens=tokens, columns=1)
    return replace(submit, prompt=[IMAGE_TOKEN] * tokens + submit.prompt[tokens:], images=(image,))
