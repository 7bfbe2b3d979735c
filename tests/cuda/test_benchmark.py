import math
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks.gpu_parts.families import CASES, REHEARSED_CASES, TINY, Case, time_cases
from benchmarks.gpu_parts.table import Row, Table
from benchmarks.gpu_parts.timing import Workload
from benchmarks.gpu_parts.workers import FAILED, workers
from tests.cuda.architectures import GPUS
from tests.cuda.forms import recording
from tests.cuda.listing import MetaKernels, meta_reads_as_ones
from tokometer.engine.loop import UNMEASURED

# What a machine with only torch, triton and transformers lacks.
MISSING = [
    "gguf",
    "hypercorn",
    "kernels",
    "llguidance",
    "pydantic",
    "pytest",
    "starlette",
    "tokometer_kernels._native",
]
WITHOUT = f"import runpy, sys; sys.modules.update(dict.fromkeys({MISSING})); sys.argv.pop(0);"


def test_the_rehearsal_prints_every_row_without_the_http_packages_or_the_cpu_kernels(pytestconfig, tmp_path):
    program = WITHOUT + "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, pytestconfig.rootpath / "benchmarks/gpu.py", "--rehearse"]
    title, _, _, _, *lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert title.startswith("A rehearsal")
    checks, others = rows[:6], rows[6:]
    assert [row[3] for row in checks] == ["yes"] * 6
    assert checks[4][0].startswith("GGUF's types against a decoder in PyTorch")
    targets = [row[2] for row in others if len(row) > 2]
    assert targets == ["at least 75%", "at least 60%", "at least 3x", "at most 1.25x"]
    assert [row[0] for row in others[-len(REHEARSED_CASES) :]] == list(REHEARSED_CASES)
    assert all("tok/s" in row[1] for row in others[-len(REHEARSED_CASES) :])


@pytest.mark.parametrize("name", CASES)
def test_a_timed_shape_loads_and_runs_at_its_real_width(name):
    work = Workload(prefill=300, streams=2)
    with meta_reads_as_ones(), recording() as forms:
        CASES[name].run_briefly(MetaKernels(GPUS["sm_90"], torch.bfloat16), work)
    bits = {form.constants.get("BITS") for form in forms}
    assert "attention_kernel" in {form.kernel for form in forms}
    assert bool(bits - {None, 16}) == any(word in name for word in ("int8", "int4", "Q4_K", "Q8_0", "MXFP4"))


def test_models_that_there_is_no_time_for_are_listed_as_skipped():
    table = Table()
    assert time_cases(CASES, Workload(), True, UNMEASURED, deadline=-math.inf, table=table)
    assert table.rows == [Row(name, "skipped: out of time") for name in CASES]


def test_a_model_that_fails_does_not_stop_the_next():
    table = Table()
    cases = {"broken": Case(TINY, measure=lambda *_: 1 / 0), "next": Case(TINY, measure=lambda *_: "fine")}
    rehearse = not torch.cuda.is_available()
    assert not time_cases(cases, Workload(), rehearse, UNMEASURED, deadline=math.inf, table=table)
    assert table.rows == [Row("broken", "failed: ZeroDivisionError", met=False), Row("next", "fine")]


@pytest.mark.parametrize("fault", [partial(float, FAILED), partial(os._exit, 1)], ids=["fails", "dies"])
def test_the_checks_after_a_failed_one_get_a_new_process(fault):
    with workers(1, prepare=int) as submit:
        futures = [submit(job) for job in (os.getpid, os.getpid, fault, os.getpid)]
        first, second, failed, last = (each.result() for each in futures)
    assert (failed, first == second, last in (first, FAILED)) == (FAILED, True, False)
