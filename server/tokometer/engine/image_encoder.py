"""Gives running sequences the embeddings of their images."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from threading import Thread

import torch
from torch import Tensor

from tokometer_kernels.interface import Kernels

from ..images import decode_image
from ..models.vision.pieces import InPieces
from ..models.vision.tower import Tower
from .messages import PromptImage
from .pacer import STREAMING_STEP_SECONDS
from .sequence import Sequence, SequenceError
from .slices import Sliced

log = logging.getLogger("tokometer.engine")

KEPT_EMBEDDING_BYTES = 128 << 20
ImageKey = tuple[str, bytes]  # a cache scope, and an image's digest


def key_of(sequence: Sequence, image: PromptImage) -> ImageKey:
    return sequence.cache_scope, image.digest


class ImageEncoder:
    """Encodes one image at a time, in slices, for the sequence that has waited longest.

    Call `supply` before each step, and then `encode` for one slice whenever `waiting` names a sequence.
    An image is encoded only when a sequence has to compute some of its tokens, so never after a prefix hit
    that covers it. The latest embeddings are kept, for a hit that ends within an image or before it.
    """

    def __init__(self, tower: Tower, kernels: Kernels, slice_seconds: float = STREAMING_STEP_SECONDS) -> None:
        self._tower = tower
        self._kernels = kernels
        self._slice_seconds = slice_seconds
        self._kept: OrderedDict[ImageKey, Tensor] = OrderedDict()  # least recently used first
        self._waiting: dict[Sequence, PromptImage] = {}  # longest first
        self._current: tuple[ImageKey, Sliced[Tensor]] | None = None
        self._last_thread: Thread | None = None

    @property
    def waiting(self) -> Sequence | None:
        """The one that the next slice is for."""
        return next(iter(self._waiting), None)

    def supply(self, running: Iterable[Sequence]) -> None:
        """Hand out the embeddings that are ready, and note who cannot go on without one that is not."""
        lacking = {sequence: image for sequence in running if (image := self._supply(sequence))}
        earlier = {each: image for each, image in self._waiting.items() if lacking.get(each) is image}
        self._waiting = earlier | lacking
        if self._current and self._current[0] != self._next_key():
            self._current[1].abandon()
            self._current = None

    def encode(self) -> bool:
        """Work for one slice. Says whether that finished the image. Raises SequenceError."""
        sequence, image = next(iter(self._waiting.items()))
        if not self._current:
            started = Sliced(partial(self._embeddings, image), after=self._last_thread)
            self._last_thread = started.thread
            self._current = key_of(sequence, image), started
        key, encoding = self._current
        encoding.advance(self._slice_seconds)
        if not encoding.result.done():
            return False
        self._current = None
        if error := encoding.result.exception():
            log.error("The vision tower failed", exc_info=error)
            raise SequenceError("the vision tower failed on an image") from error
        self._keep(key, encoding.result.result())
        return True

    def _next_key(self) -> ImageKey | None:
        return next((key_of(sequence, image) for sequence, image in self._waiting.items()), None)

    def _supply(self, sequence: Sequence) -> PromptImage | None:
        """Returns the first image that it has yet to compute, if that has no embeddings."""
        if sequence.computed >= sequence.prompt_length:
            sequence.embeddings.clear()
            return None
        ahead = [image for image in sequence.images if image.end > sequence.computed]
        held = sequence.embeddings
        sequence.embeddings = {}
        for image in ahead:
            key = key_of(sequence, image)
            if key in self._kept:
                self._kept.move_to_end(key)
            embeddings = held.get(image.start, self._kept.get(key))
            if embeddings is None:
                return image if image is ahead[0] else None
            sequence.embeddings[image.start] = embeddings
        return None

    def _keep(self, key: ImageKey, embeddings: Tensor) -> None:
        """The newest stays, however large it is."""
        self._kept[key] = embeddings
        while len(self._kept) > 1 and sum(each.nbytes for each in self._kept.values()) > KEPT_EMBEDDING_BYTES:
            self._kept.popitem(last=False)

    def _embeddings(self, image: PromptImage, pause: Callable[[], None]) -> Tensor:
        kernels = self._kernels
        torch.set_num_threads(kernels.threads)  # of this thread alone; the kernels' rest meanwhile
        pixels = decode_image(image.file)
        pause()
        with torch.inference_mode(), InPieces(pause) if kernels.device == "cpu" else nullcontext():
            embeddings = self._tower.encode(pixels).to(kernels.dtype)
        kernels.synchronize()
        if len(embeddings) != image.tokens:
            raise ValueError(f"it gave {len(embeddings)} embeddings for {image.tokens} tokens")
        return embeddings
