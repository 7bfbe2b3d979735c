"""The kernels that the benchmark runs on: the GPU's, or in a rehearsal the interpreter's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from tests.cuda.without_gguf import decoding_blocks
from tokometer_kernels.select import select_kernels


@contextmanager
def back_end(rehearse: bool) -> Iterator[Any]:
    transformers.logging.disable_progress_bar()
    with decoding_blocks():
        if not rehearse:
            yield select_kernels(1, device="cuda")
            return
        from tests.cuda.interpreter import interpreting  # puts off Triton's interpreter

        with interpreting() as kernels:
            yield kernels
