"""python -m tests.survey [NAME]...: tries the slow path on these cases, or on every causal model type.

It fails if any neither runs rightly nor is refused at the start in one line.
"""

import gc
import logging
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import click
import torch
import transformers

from tokometer.models.fallback_loader import one_line

from .overrides import CASES, VARIANTS
from .tiny import tiny_model
from .trial import Outcome, trial

# Any other refusal is a fault, until someone has looked into it.
REFUSED = (
    *("cpmant", "prophetnet", "xlnet"),  # later tokens change an earlier one's logits
    *("gemma4_assistant", "gemma4_unified_assistant"),  # they read another model's cache
    *("musicgen", "musicgen_melody"),  # they make sound
)
CASE_SECONDS = 300
DETAIL_CHARACTERS = 300


def survey(name):
    model_type, overrides = CASES[name]
    try:
        reference = tiny_model(model_type, **overrides)
    except Exception as error:
        return Outcome("unbuilt", one_line(error))
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = trial(reference, Path(folder))
        except Exception as error:
            logging.exception(name)
            return Outcome("faulty", f"{type(error).__name__}: {one_line(error)}")
    if outcome.kind == "refused" and name not in REFUSED:
        return Outcome("faulty", f"it was refused: {outcome.detail}")
    return outcome


def survey_in_a_fork(name):
    """Forks share the slow imports, and one that dies or hangs takes no other case with it."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(survey, (name,)).get(CASE_SECONDS)
        except multiprocessing.TimeoutError:
            return Outcome("faulty", "it died or hung")


def prepare_forks():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("tokometer").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tiny_model("llama")  # imports what most models need
    gc.freeze()


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)), metavar="[NAME]...")
def main(names):
    prepare_forks()
    kinds = {}
    for name in names or CASES:
        outcome = survey_in_a_fork(name)
        kinds[name] = outcome.kind
        click.echo(f"{name:26} {outcome.kind:8} {outcome.detail:.{DETAIL_CHARACTERS}}")
    types = Counter(kind for name, kind in kinds.items() if name not in VARIANTS)
    counts = ", ".join(f"{count} {kind}" for kind, count in types.most_common())
    click.echo(f"{types.total()} model types of transformers {transformers.__version__}: {counts}")
    sys.exit("faulty" in kinds.values())


main()
