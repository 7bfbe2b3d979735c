"""Checks the CUDA back end, then times random weights in real models' shapes, and prints one table.

It runs from a bare checkout with torch, triton, transformers and psutil, on a GPU with 48 GB free. It exits
with 1 if a check fails, and otherwise with 2 if it had no time for some models. --rehearse needs no GPU: it
runs a small part in Triton's interpreter.
"""

import argparse
import os
import sys
import time
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

# The checkout's root stays off the path, where transformers would take kernels/ for a package that it knows.
ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("server", "exporter", "kernels")]
for package in ("tests", "benchmarks"):
    sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
    sys.modules[package].__path__ = [str(ROOT / package)]
os.environ["TRITON_INTERPRET"] = "1" if "--rehearse" in sys.argv else "0"  # read when Triton is imported

# ruff: noqa: E402
import torch
import transformers
import triton

from benchmarks.gpu_parts.back_end import back_end
from benchmarks.gpu_parts.checking import check_rows, error_of, groups, verdict
from benchmarks.gpu_parts.families import CASES, LLAMA_8B, REHEARSED_CASES, SKIPPED, TINY, time_cases
from benchmarks.gpu_parts.table import Row, Table
from benchmarks.gpu_parts.targets import ModelBenchmark, timings
from benchmarks.gpu_parts.timing import Workload
from tokometer.engine.hardware import usable_cores
from tokometer.engine.peaks import Peaks, measure_peaks
from tokometer_kernels.select import select_kernels

LARGEST_8B_DIVERGENCE = 0.05  # both sides round to bf16, through 32 layers
SPARE_BYTES = 16 << 30  # for measuring the peaks
MOST_PROCESSES = 4  # each may hold a few layers of a real model, and a whole vocabulary
START_WITHIN_SECONDS = 7 * 60  # which leaves the last model one of the eight minutes
UNFINISHED = 2
REHEARSAL = Workload(prefill=36, streams=2, prompt=1, output=2, repeats=1, warm_ups=0, calls=1)


def time_targets(kernels: Any, work: Workload, rehearse: bool, peaks: Peaks, table: Table) -> bool:
    """Says whether the timed model matches transformers."""
    benchmark = ModelBenchmark(kernels, TINY if rehearse else LLAMA_8B, work)
    model = benchmark.load()
    name = "Llama's shape against transformers, KL"
    errors = [
        error_of(f"{name}: graphs {graphs}", partial(benchmark.divergence, model, graphs))
        for graphs in (True, False)
    ]
    checked = verdict(name, errors, LARGEST_8B_DIVERGENCE)
    table.add(checked)
    table.add(Row("memory bandwidth", f"{peaks.bytes_per_second / 1e9:,.0f} GB/s"))
    table.add(Row("matrix-product rate", f"{peaks.operations_per_second / 1e12:,.0f} TFLOP/s"))
    table.extend(timings(benchmark, model, work, peaks))
    return bool(checked.met)


def run(arguments: argparse.Namespace, deadline: float, table: Table) -> bool:
    """Adds each row as it is measured. Says whether the checks passed."""
    rehearse = arguments.rehearse
    work = REHEARSAL if rehearse else Workload()
    if not arguments.timings_only:
        with back_end(rehearse) as kernels:
            chosen = groups(kernels, work, rehearse)
        processes = arguments.processes or (1 if rehearse else min(MOST_PROCESSES, usable_cores()))
        table.extend(check_rows(chosen, work, rehearse, processes))
    checks_passed = all(row.met for row in table.rows)
    with back_end(rehearse) as kernels:
        peaks = measure_peaks(kernels, torch.bfloat16, None, SPARE_BYTES)
        matches = time_targets(kernels, work, rehearse, peaks, table)
    all_ran = time_cases(REHEARSED_CASES if rehearse else CASES, work, rehearse, peaks, deadline, table)
    return checks_passed and matches and all_ran


def gpu_name() -> str:
    try:
        select_kernels(1, device="cuda")
    except ValueError as error:
        sys.exit(f"{error}. To try this script without a GPU, add --rehearse.")
    return torch.cuda.get_device_name()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rehearse", action="store_true", help="run a small part in Triton's interpreter")
    parser.add_argument("--timings-only", action="store_true", help="check only Llama's shape")
    parser.add_argument(
        "--processes", type=int, help=f"that share the checks; by default up to {MOST_PROCESSES}"
    )
    parser.add_argument(
        "--seconds", type=float, default=START_WITHIN_SECONDS, help="after which no further model is timed"
    )
    arguments = parser.parse_args()
    if arguments.processes is not None and arguments.processes < 1:
        parser.error("--processes must be at least 1")
    started = time.monotonic()
    table = Table()
    where = "A rehearsal, whose timings mean nothing" if arguments.rehearse else gpu_name()
    try:
        passed = run(arguments, started + arguments.seconds, table)
    finally:  # what was measured before a crash is still worth having
        versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
        print(f"{where}; {versions}; {time.monotonic() - started:.0f} s\n")
        print(table)
    if not passed:
        sys.exit(1)
    sys.exit(UNFINISHED if any(row.measured == SKIPPED for row in table.rows) else 0)


if __name__ == "__main__":
    main()
