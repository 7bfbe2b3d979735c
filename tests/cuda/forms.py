"""A form is a kernel as Triton specialises it for one launch. Each is compiled by itself."""

from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import JITFunction, KernelInterface
from triton.runtime.jit import create_function_from_signature

from tokometer_kernels.cuda.gpu import WARP_THREADS


class Form(NamedTuple):
    module: str
    kernel: str
    # Each parameter's name and type. Then a constant's value, or what Triton knows of another's alignment.
    parameters: tuple[tuple[str, str, object], ...]
    options: tuple[tuple[str, int], ...]  # such as num_warps

    @property
    def constants(self):
        """With the options, and the tensors that are None."""
        return {name: value for name, kind, value in self.parameters if kind == "constexpr"} | dict(
            self.options
        )

    @property
    def pointers(self):
        return {name: kind for name, kind, _ in self.parameters if kind.startswith("*")}

    def __str__(self):
        arguments = ", ".join(f"{name}={value}" for name, value in (self.pointers | self.constants).items())
        return f"{self.kernel}({arguments})"


def target_of(architecture):
    return GPUTarget("cuda", int(architecture.removeprefix("sm_")), WARP_THREADS)


@cache
def binder_of(kernel):
    """Triton's own function from arguments to a specialisation, which is the same for every NVIDIA GPU."""
    if not isinstance(kernel, JITFunction):  # the interpreter's
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target_of("sm_80")))


def form_of(kernel, arguments, keywords):
    bound, specialisation, options = binder_of(kernel)(*arguments, **keywords)
    parameters = tuple((name, *each) for name, each in zip(bound, specialisation, strict=True))
    return Form(kernel.fn.__module__, kernel.fn.__name__, parameters, tuple(options.items()))


@contextmanager
def recording():
    """Gives the forms of the launches within it, in order, as a dictionary's keys. No kernel runs."""
    forms = {}

    def launch(kernel, /, *arguments, **keywords):
        forms[form_of(kernel, arguments, keywords)] = None

    with patch.object(KernelInterface, "__getitem__", lambda kernel, _: partial(launch, kernel)):
        yield forms
