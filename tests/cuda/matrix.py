"""Compiles every form that the models of shapes.py launch, for every architecture. It needs no GPU.

The whole takes many hours. Each result is kept in Triton's cache, so it may be stopped at any time, and goes
on from there. It exits with 1 if a form has a fault, and otherwise with 2 if some are not compiled yet.

    make test-forms ARGS="--architecture sm_90"
"""

import argparse
import os
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from itertools import chain

from tests.cuda.architectures import GPUS
from tests.cuda.compiling import Job, faults, report_of, stored_report
from tests.cuda.covering import cover, switches, tiling
from tests.cuda.listing import MetaServer, setups_of
from tests.cuda.shapes import SHAPES

UNFINISHED = 2


def list_jobs(models, architectures):
    """Each job with the first setup that launches it, and a line for each form that warm-up misses."""
    jobs = {}
    late = []
    for setup in chain.from_iterable(map(setups_of, models)):
        server = MetaServer(setup, GPUS[architectures[0]])
        late += [f"{setup}: warm-up does not compile {form}" for form in server.launched().late]
        server.checked()
        for architecture in architectures:
            for form in server.forms_on(GPUS[architecture]):
                jobs.setdefault(Job(form, architecture), setup)
    return jobs, late


def stages(jobs, architectures):
    """The jobs in three lists, with those first that are likeliest to show a fault."""
    by_architecture = {each: [job for job in jobs if job.architecture == each] for each in architectures}
    covering = [
        job
        for own in by_architecture.values()
        for job in cover(own, lambda job: switches(job.form) | {tiling(job.form)})
    ]
    by_form = defaultdict(list)
    for job in jobs:
        by_form[job.form].append(job)
    once = [own[number % len(own)] for number, own in enumerate(by_form.values())]
    return {
        "every switch and tiling, on each architecture": covering,
        "every form, on one architecture": once,
        "every form, on each architecture": list(chain.from_iterable(by_architecture.values())),
    }


def check(jobs, setups, compiling, reports):
    """Adds to `reports`, and prints each fault as it is found."""
    for job in jobs:
        if job not in reports and (report := report_of(job) if compiling else stored_report(job)):
            reports[job] = report
            for fault in faults(job, report):
                print(f"{setups[job]}: {job}: {fault}", flush=True)


def progress(name, jobs, reports):
    done = [job for job in jobs if job in reports]
    faulty = sum(bool(faults(job, reports[job])) for job in done)
    return f"{name}: {len(done):,} of {len(jobs):,} compiled, {faulty:,} with faults"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--architecture", action="append", choices=GPUS, help="only this one; may be repeated"
    )
    parser.add_argument("--model", action="append", choices=SHAPES, metavar="NAME", help="likewise")
    parser.add_argument(
        "--status", action="store_true", help="compile nothing, and say what earlier runs found"
    )
    arguments = parser.parse_args()
    if os.environ.get("TRITON_INTERPRET") == "1":
        parser.error("Triton cannot compile while it interprets; set TRITON_INTERPRET=0")
    architectures = arguments.architecture or list(GPUS)
    setups, late = list_jobs(arguments.model or SHAPES, architectures)
    plan = stages(setups, architectures)
    for line in late:
        print(line)

    reports = {}
    check(setups, setups, compiling=False, reports=reports)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        for name, jobs in () if arguments.status else plan.items():
            print(progress(name, jobs, reports), file=sys.stderr)
            check(jobs, setups, compiling=True, reports=reports)

    for name, jobs in plan.items():
        print(progress(name, jobs, reports))
    for architecture in architectures:
        print(progress(architecture, [job for job in setups if job.architecture == architecture], reports))
    if late or any(faults(job, report) for job, report in reports.items()):
        sys.exit(1)
    sys.exit(UNFINISHED if len(reports) < len(setups) else 0)


if __name__ == "__main__":
    main()
