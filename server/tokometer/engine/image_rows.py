"""What a chunk's images change in its rows of a batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokometer_kernels.memory import upload

from ..models.config import POSITION_AXES
from .messages import PromptImage
from .sequence import Chunk

HEIGHT_AXIS = 1
WIDTH_AXIS = 2


def rows_of(image: PromptImage, chunk: Chunk) -> slice:
    """Within the chunk."""
    return slice(max(image.start, chunk.start) - chunk.start, min(image.end, chunk.end) - chunk.start)


def write_embeddings(chunk: Chunk, hidden: Tensor) -> None:
    """`hidden` starts at the chunk's first row. Other tokens between an image's keep their embeddings."""
    sequence = chunk.sequence
    for image in chunk.images:
        span = rows_of(image, chunk)
        rows = [row for row in range(span.start, span.stop) if chunk.tokens[row] == image.token]
        first = sequence.tokens[image.start : chunk.start].count(image.token)
        index = upload(torch.tensor(rows, dtype=torch.long), hidden.device)
        hidden.index_copy_(0, index, sequence.embeddings[image.start][first : first + len(rows)])


def horizons(chunk: Chunk) -> NDArray[np.int32]:
    """The last position that each row sees: its own, or the last of the tokens that all see each other."""
    last_seen = np.arange(chunk.start, chunk.start + chunk.rows, dtype=np.int32)
    for span in chunk.sequence.unsplit:
        last_seen[max(0, span.start - chunk.start) : max(0, span.stop - chunk.start)] = span.stop - 1
    return last_seen


def write_positions(chunk: Chunk, positions: NDArray[np.int32]) -> None:
    """Qwen's, as [rows, axes]. Text has one position on all axes.

    An image's tokens share the time at which it starts, and add their row and column on the other two axes.
    The text after it goes on from the larger of those, so it lies fewer positions than tokens ahead.
    """
    places = np.arange(chunk.start, chunk.start + chunk.rows)
    positions[:] = places[:, None]
    saved = 0  # by the images before the chunk
    for image in chunk.sequence.images:
        saving = image.tokens - max(image.columns, image.tokens // image.columns)
        if image.end <= chunk.start:
            saved += saving
        elif image.start < chunk.end:
            inside = rows_of(image, chunk)
            offsets = places[inside] - image.start
            grid = np.zeros((len(offsets), POSITION_AXES), dtype=np.int32)
            grid[:, HEIGHT_AXIS], grid[:, WIDTH_AXIS] = np.divmod(offsets, image.columns)
            positions[inside] += grid - offsets[:, None]
            positions[inside.stop :] -= saving
    if saved:
        positions -= saved
