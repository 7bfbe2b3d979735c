"""Adds bf16 and a bounds check to Triton's interpreter, and takes out its worst overheads."""

import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from tokometer_kernels.cuda import backend
from tokometer_kernels.cuda.gpu import Gpu
from tokometer_kernels.cuda.matrices import parts_of

INTERPRETER = Gpu("cpu", "interpreter", 2, 227 << 10)  # an H100's tiles, and few programs
# Outside debug mode the overflow checks are computed and then ignored, at several operations for each sum.
UNSANITISED = interpreter.InterpreterOptions(sanitize_overflow=False)


def widened(handle):
    """The interpreter keeps bf16 as integers, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def rounded(handle):
    bits = torch.from_numpy(handle.data.astype(np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


@contextmanager
def wrapping(owner, name, wrapper):
    original = getattr(owner, name)
    with patch.object(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options)):
        yield


def cast(original, builder, source, target):
    return (
        rounded(widened(source))
        if target.scalar == tl.bfloat16
        else original(builder, widened(source), target)
    )


def binary(original, builder, left, right, operation):
    result = original(builder, widened(left), widened(right), operation)
    return rounded(result) if left.dtype.scalar == tl.bfloat16 else result


def dot(original, builder, left, right, *others):
    return original(builder, widened(left), widened(right), *others)


def index_by_item(original, tensor, scope):
    """NumPy 2.4 no longer turns an array of one number into an int, which loop bounds rely on."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def call_directly(function, *arguments, **options):
    """The interpreter patches the whole language again for each call, which is most of its time."""
    return function.rewrite()(*arguments, **options)


def patch_both_namespaces(original, _):
    """Kernels call into the one, and Triton's own library into the other."""
    return original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


class Bounds:
    """Fails a load or a store that is outside every tensor that its launch was given."""

    def __init__(self):
        self._banked = []  # experts are reached by offsets from the first one

    def bank(self, original, matrices):
        parts = [part for matrix in matrices for part in parts_of(matrix)]
        self._banked += [tensor for part in parts for tensor in part.storage[:2] if tensor is not None]
        return original(matrices)

    def launch(self, original, executor, *arguments, **options):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor) and each.numel()]
        if executor.fn.__name__ == "grouped_kernel":
            tensors += self._banked
        spans = sorted((each.data_ptr(), each[(-1,) * each.ndim].data_ptr()) for each in tensors)
        self._firsts = np.array([0] + [first for first, _ in spans], np.uint64)
        self._lasts = np.maximum.accumulate(np.array([0] + [last for _, last in spans], np.uint64))
        with np.errstate(all="ignore"):  # as on a GPU, infinity and NaN are ordinary values
            return original(executor, *arguments, **options)

    def load(self, original, builder, pointers, mask, *others):
        self._check(pointers, mask)
        return original(builder, pointers, mask, *others)

    def store(self, original, builder, pointers, values, mask, *others):
        self._check(pointers, mask)
        return original(builder, pointers, values, mask, *others)

    def _check(self, pointers, mask):
        addresses = pointers.data[mask.data.astype(bool)]
        if (addresses > self._lasts[self._firsts.searchsorted(addresses, "right") - 1]).any():
            raise IndexError("a kernel reached outside its tensors")


@contextmanager
def interpreting():
    bounds = Bounds()
    with ExitStack() as stack:
        for owner, name, wrapper in [
            (InterpreterBuilder, "cast_impl", cast),
            (InterpreterBuilder, "binary_op", binary),
            (InterpreterBuilder, "create_dot", dot),
            (InterpreterBuilder, "create_masked_load", bounds.load),
            (InterpreterBuilder, "create_masked_store", bounds.store),
            (GridExecutor, "__call__", bounds.launch),
            (backend, "bank_of", bounds.bank),
            (interpreter, "_patch_lang_tensor", index_by_item),
            (interpreter, "_patch_lang", patch_both_namespaces),
        ]:
            stack.enter_context(wrapping(owner, name, wrapper))
        stack.enter_context(patch.object(InterpretedFunction, "__call__", call_directly))
        stack.enter_context(patch.object(interpreter.interpreter_builder, "options", UNSANITISED))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "All-NaN")
        yield backend.CudaKernels(INTERPRETER, torch.bfloat16)
