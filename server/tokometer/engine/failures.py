"""Says in one line why a load has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import StartupError
from .self_check.probe import Mismatch
from .sizing import TooLarge

# So many are kept of each end: CUDA's errors begin with what matters, and Triton's end with it.
CAUSE_END_CHARACTERS = 200


def cause_of(error: BaseException) -> str:
    """One line, from the innermost error, and from the notes that say where it arose."""
    notes = getattr(error, "__notes__", [])
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split())
    if len(text) > 2 * CAUSE_END_CHARACTERS:
        text = f"{text[:CAUSE_END_CHARACTERS]} ... {text[-CAUSE_END_CHARACTERS:]}"
    return f"{' '.join([type(error).__name__, *notes])}: {text}"


@contextmanager
def explained(ways_to_shrink: str, on_gpu: bool) -> Iterator[None]:
    """Turns what a load raises into a StartupError. On a CPU, an unknown error is a bug, and is let pass."""
    try:
        yield
    except TooLarge as error:
        raise StartupError(f"{error}; try {ways_to_shrink}") from error
    except torch.OutOfMemoryError as error:
        hint = f"a smaller --kv-cache-tokens or --prefill-chunk, {ways_to_shrink}"
        raise StartupError(f"the GPU ran out of memory while the model loaded; try {hint}") from error
    except Mismatch as error:
        raise StartupError(str(error)) from error
    except Exception as error:  # CUDA, Triton and its compilers raise many kinds
        if isinstance(error, StartupError) or not on_gpu:
            raise
        raise StartupError(cause_of(error)) from error
