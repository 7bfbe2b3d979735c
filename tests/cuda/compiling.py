"""Compiles a form for an architecture, with no GPU, and says what is wrong with the result.

A process that interprets Triton cannot also compile it. So as a program, this reads pickled jobs from its
input and writes their pickled reports to the file that it is given.
"""

import ast
import hashlib
import json
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import NamedTuple
from unittest.mock import patch

import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend
from triton.compiler.code_generator import CodeGenerator

from tests.cuda.architectures import GPUS, TENSOR_MEMORY_COLUMNS
from tests.cuda.forms import Form, target_of
from tokometer_kernels import cuda

PRODUCTS = {"attention_kernel", "quantised_kernel", "grouped_kernel"}
MOST_SPILLED_BYTES = 256
TENSOR_CORES = {"tcgen05": "tcgen05.mma", "wgmma": "wgmma", "mma": "mma.sync"}  # as PTX spells them


class Job(NamedTuple):
    form: Form
    architecture: str

    def __str__(self):
        return f"{self.architecture} {self.form}"


class Report(NamedTuple):
    error: str | None = None
    shared_bytes: int = 0
    tensor_memory_columns: int = 0
    spilled_bytes: int = 0
    tensor_cores: str | None = None
    fetches_ahead: bool = False
    branches: tuple = ()  # the function, condition and value of each `if` that constants decided


def faults(job, report):
    """Why it would not launch, or would be far slower than it should."""
    if report.error:
        return [report.error]
    is_product = job.form.kernel in PRODUCTS
    found = {
        f"it needs {report.shared_bytes} bytes of shared memory": (
            report.shared_bytes > GPUS[job.architecture].shared_bytes
        ),
        f"it needs {report.tensor_memory_columns} columns of tensor memory": (
            report.tensor_memory_columns > TENSOR_MEMORY_COLUMNS
        ),
        f"it spills {report.spilled_bytes} bytes": report.spilled_bytes > MOST_SPILLED_BYTES,
        "it uses no tensor cores": is_product and not report.tensor_cores,
        "it fetches nothing ahead": is_product and not report.fetches_ahead,
    }
    return [fault for fault, present in found.items() if present]


def source_of(job):
    form = job.form
    backend = make_backend(target_of(job.architecture))
    signature = {}
    constants = {}
    attributes = {}
    for index, (name, kind, value) in enumerate(form.parameters):
        signature[name] = kind
        if kind == "constexpr":
            constants[name] = value
        elif isinstance(value, str):
            attributes[(index,)] = backend.parse_attr(value)
    return ASTSource(getattr(import_module(form.module), form.kernel), signature, constants, attributes)


@contextmanager
def noting_branches():
    branches = set()
    conditions = set()
    visit = CodeGenerator.visit

    def noting(generator, node):
        if isinstance(node, ast.If | ast.IfExp):
            conditions.add(node.test)
        result = visit(generator, node)
        function = generator.jit_fn.fn
        if (
            node in conditions
            and function.__module__.startswith("tokometer")
            and not isinstance(result, tl.tensor)
        ):
            branches.add((function.__name__, ast.unparse(node), bool(result)))
        return result

    with patch.object(CodeGenerator, "visit", noting):
        yield branches


def compiled(job):
    """In a cache of its own. Triton would keep a megabyte for each form, and a hit would take no branch."""
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope(), noting_branches() as branches:
        triton.knobs.cache.dir = folder
        kernel = triton.compile(source_of(job), target_of(job.architecture), dict(job.form.options))
        cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    ptx = kernel.asm["ptx"]
    return Report(
        shared_bytes=kernel.metadata.shared,
        tensor_memory_columns=kernel.metadata.tmem_size or 0,
        spilled_bytes=int(re.search(r"STACK:(\d+)", usage)[1]),
        tensor_cores=next((name for name, instruction in TENSOR_CORES.items() if instruction in ptx), None),
        fetches_ahead="cp.async.cg" in ptx,
        branches=tuple(sorted(branches)),
    )


@cache
def compiler_version():
    """Triton's, and that of the code here that reads its results."""
    return triton.__version__, ast.dump(ast.parse(Path(__file__).read_text()))


@cache
def hash_kernels():
    """Triton's hash of a kernel depends on which it has hashed before, so every run takes the same order."""
    for module in iter_modules(cuda.__path__, f"{cuda.__name__}."):
        for each in vars(import_module(module.name)).values():
            if isinstance(each, triton.JITFunction):
                hash(each)


def report_path(job):
    """In Triton's cache. It changes with the source of the kernel, and of all that the kernel calls."""
    hash_kernels()
    key = repr((compiler_version(), source_of(job).hash(), job.form.options, job.architecture))
    return Path(triton.knobs.cache.dir, "tokometer-forms", hashlib.sha256(key.encode()).hexdigest())


def stored_report(job):
    """None unless an earlier run has compiled the job."""
    try:
        return Report(*json.loads(report_path(job).read_text()))
    except (FileNotFoundError, ValueError):  # a run that was killed may leave half a report
        return None


def report_of(job):
    if stored := stored_report(job):
        return stored
    try:
        report = compiled(job)
    except Exception as error:  # Triton and ptxas raise many kinds. It is not stored: a full disk is one.
        return Report(error=f"it does not compile: {error!r}")
    path = report_path(job)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report))
    return report


if __name__ == "__main__":
    jobs = [Job(*each) for each in pickle.load(sys.stdin.buffer)]
    Path(sys.argv[1]).write_bytes(pickle.dumps([tuple(report_of(job)) for job in jobs]))
