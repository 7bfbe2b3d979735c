"""Runs the checks. Most of their time goes into compiling, so several processes share them."""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tests.cuda import checks, models

from .back_end import back_end
from .families import CASES, REHEARSED_CASES, Case
from .table import Row
from .timing import Workload
from .workers import FAILED, workers

REHEARSED_CHECKS = 3  # of each row of kernels

Check = Callable[[Any], float]  # from the kernels to an error


class Group(NamedTuple):
    """The checks of one row."""

    checks: Mapping[str, Check]
    limit: float | None  # None where a check only has to end without an error


def in_folder(check: Callable[..., float], **options: Any) -> Check:
    def run(kernels: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return check(kernels.gpu, folder=Path(folder), **options)

    return run


def briefly(case: Case, work: Workload, kernels: Any) -> float:
    case.run_briefly(kernels, work)
    return 0.0


def groups(kernels: Any, work: Workload, rehearse: bool) -> dict[str, Group]:
    def of_kernels(all_checks: Mapping[str, Check]) -> Group:
        chosen = list(all_checks.items())[: REHEARSED_CHECKS if rehearse else None]
        return Group(dict(chosen), checks.tolerance(kernels))

    tiny = {
        f"{name}, graphs {graphs}": in_folder(models.divergence, name=name, graphs=graphs)
        for name in (["phi"] if rehearse else models.MODELS)
        for graphs in ((True,) if rehearse else (True, False))
    }
    tiny["drafting"] = in_folder(models.drafted_divergence)
    encoder = in_folder(models.encoder_distance, lengths=(3, 2) if rehearse else (40, 2, 17))
    timed = list(REHEARSED_CASES.items())[:1] if rehearse else CASES.items()
    decoder = "the gguf package" if find_spec("gguf") else "a decoder in PyTorch"
    return {  # the longest checks come first, so that no process is left alone with one
        "the timed shapes, a few layers each": Group(
            {name: partial(briefly, case, work) for name, case in timed}, None
        ),
        "tiny models against transformers, KL": Group(tiny, models.LARGEST_DIVERGENCE),
        "a tiny encoder against transformers, 1 - cosine": Group(
            {"bert": encoder}, models.LARGEST_COSINE_DISTANCE
        ),
        "kernels against the reference, relative error": of_kernels(checks.CHECKS | checks.FULL_SIZE_CHECKS),
        f"GGUF's types against {decoder}, relative error": of_kernels(
            checks.BLOCK_CHECKS | checks.FULL_SIZE_BLOCK_CHECKS
        ),
    }


def error_of(name: str, run: Callable[[], float]) -> float:
    """A check that raises does not stop the others: one run should show all that is wrong."""
    torch.manual_seed(0)
    try:
        error = run()
    except Exception:
        traceback.print_exc()
        error = FAILED
    print(f"{name}: {error:.2g}", file=sys.stderr, flush=True)
    return error


def verdict(name: str, errors: list[float], limit: float | None) -> Row:
    passed = sum(error < (limit or FAILED) for error in errors)
    measured = f"{passed} of {len(errors)} pass"
    if limit is None:
        return Row(name, measured, "all give finite results", passed == len(errors))
    return Row(
        name, f"{measured}, the worst at {max(errors):.2g}", f"all under {limit:.2g}", passed == len(errors)
    )


def run_check(work: Workload, rehearse: bool, group: str, name: str) -> float:
    """It finds the check by its names, since a check cannot be sent to another process."""

    def run() -> float:
        with back_end(rehearse) as kernels:
            error = groups(kernels, work, rehearse)[group].checks[name](kernels)
        torch.cuda.empty_cache()  # the other processes need the memory
        return error

    return error_of(f"{group}: {name}", run)


def check_rows(chosen: Mapping[str, Group], work: Workload, rehearse: bool, processes: int) -> Iterator[Row]:
    """A rehearsal with one process runs in the caller's, which must not be within `back_end`."""
    run = partial(run_check, work, rehearse)
    if rehearse and processes == 1:
        for title, group in chosen.items():
            yield verdict(title, [run(title, name) for name in group.checks], group.limit)
        return
    threads = max(1, torch.get_num_threads() // processes)  # for the reference
    with workers(processes, partial(torch.set_num_threads, threads)) as submit:
        futures = {
            title: [submit(partial(run, title, name)) for name in group.checks]
            for title, group in chosen.items()
        }
        for title, group in chosen.items():
            yield verdict(title, [each.result() for each in futures[title]], group.limit)
