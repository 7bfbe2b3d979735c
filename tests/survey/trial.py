"""Takes one tiny checkpoint through a server's start, and holds its engine to transformers' whole pass."""

import random
from dataclasses import dataclass
from itertools import islice
from typing import Literal
from unittest.mock import patch

import torch

from tests.support.checkpoints import save
from tests.support.engines import Bench, order
from tokometer.engine import startup
from tokometer.engine.loop import UNMEASURED
from tokometer.errors import StartupError
from tokometer.models import checkpoint as checkpoints
from tokometer.models.fallback_config import fallback_config
from tokometer.settings import EngineSettings

from .sizes import POSITIONS

SETTINGS = EngineSettings(device="cpu", threads=1, context=POSITIONS, prefill_chunk=13)
PROMPT_LENGTHS = (31, 1)  # one is prefilled in chunks past every window, and one decodes its way past them
PLAIN_TOKENS = range(10, 250)  # no config gives these a meaning
BAN = 1000.0  # taken from a logit
TOLERANCE = 1e-3  # of any log-probability
FLOOR = -100.0  # a model may rule a token out with any very low logit


@dataclass(frozen=True)
class Outcome:
    kind: Literal["right", "refused", "faulty", "unbuilt"]
    detail: str


class SlowBench(Bench):
    """An engine that was started as a server starts it, but on the slow path whatever its family."""

    def __init__(self, folder):
        self.reports = []
        with (
            patch.object(
                checkpoints, "model_config", lambda source: fallback_config(source, "it is surveyed")
            ),
            patch.object(startup, "measure_peaks", return_value=UNMEASURED),
            patch.object(startup, "new_engine", wraps=startup.new_engine) as new_engine,
        ):
            config = checkpoints.read_checkpoint(folder).config
            engine_config = startup.EngineConfig(folder, config, None, SETTINGS)
            self.engine, facts = startup.start_engine(engine_config, self.reports.append, lambda _: None)
        self.model = new_engine.call_args.args[0]
        self.context = facts.ctx


def uncached(reference, tokens):
    """The next token's log-probabilities. LongRoPE's depend on the length, so each has its own pass."""
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0, -1].log_softmax(-1)


def unrepeating_order(number, prompt, bench):
    """A repeated token would hide a wrong position, and make sparse attention choose between equals."""
    vocabulary = bench.model.config.vocabulary
    banned = {token: -BAN for token in range(vocabulary) if token in prompt or token not in PLAIN_TOKENS}
    sampling = {"logprobs": vocabulary, "logit_bias": banned, "presence_penalty": BAN}
    return order(number, prompt, bench.context - len(prompt), **sampling)


def largest_error(bench, reference):
    """Over two sequences that run at once, each to the end of the context."""
    shuffled = iter(random.Random(0).sample(PLAIN_TOKENS, len(PLAIN_TOKENS)))
    prompts = [list(islice(shuffled, length)) for length in PROMPT_LENGTHS]
    orders = [unrepeating_order(number, prompt, bench) for number, prompt in enumerate(prompts)]
    errors = []
    for tokens, steps in zip(prompts, bench.run(*orders), strict=True):
        if steps[-1].finish != "length":
            raise RuntimeError(f"a request failed: {steps[-1].error}")
        for score in (score for step in steps for score in step.scores):
            theirs = uncached(reference, tokens).clamp(min=FLOOR)
            by_token = dict(score.alternatives)
            ours = torch.tensor([by_token.get(token, FLOOR) for token in range(len(theirs))])
            errors.append((ours.clamp(min=FLOOR) - theirs).abs().max())
            tokens = [*tokens, score.token]
    return float(torch.stack(errors).max())


def held_bytes(value, seen):
    """Of all the tensors in a cache, whatever its class."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if isinstance(value, dict):
        value = list(value.values())
    parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return sum(held_bytes(part, seen) for part in parts)


def cache_growth(model):
    """The bytes that each token adds, once the windows are full."""
    lengths = (POSITIONS // 3, 2 * POSITIONS // 3)
    caches = [model.forward(list(range(10, 10 + length)), 0, None, 1)[1] for length in lengths]
    shorter, longer = (held_bytes(cache, set()) for cache in caches)
    return (longer - shorter) / (lengths[1] - lengths[0])


def trial(reference, folder):
    """Any exception but a refusal at the start is a fault, and is left to the caller."""
    try:
        bench = SlowBench(save(reference, folder))
    except StartupError as error:
        line = str(error).replace(str(folder), "FOLDER")
        return Outcome("faulty" if "\n" in line else "refused", line)
    error = largest_error(bench, reference)
    if not error < TOLERANCE:
        return Outcome(
            "faulty", f"a log-probability is off by {error:.2g}; it {bench.model.continuation.value}"
        )
    growth = cache_growth(bench.model)
    budgeted = bench.model.config.kv_bytes_per_token
    if growth > budgeted:
        return Outcome("faulty", f"its cache takes {growth:.0f} bytes a token, and {budgeted} are budgeted")
    return Outcome("right", bench.model.continuation.value)
