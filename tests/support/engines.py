"""Runs an engine in the test's own process. benchmarks/gpu.py uses this without the server's packages."""

from collections import defaultdict

import torch

from tokometer.engine.engine import Engine
from tokometer.engine.messages import Submit
from tokometer.models.config import FallbackConfig
from tokometer.models.fallback import FallbackModel
from tokometer.models.loader import Loader
from tokometer.sampling import SamplingParams
from tokometer_kernels.select import select_kernels

NO_WINDOW = {"window": 0, "window_bytes_per_token": 0}  # for a config that only has sizes


def load(path, quantize=None, instruction_set=None):
    # These need pydantic and gguf.
    from tokometer.models.checkpoint import read_checkpoint
    from tokometer.models.formats import open_weights

    checkpoint = read_checkpoint(path)
    kernels = select_kernels(2, instruction_set)
    if isinstance(checkpoint.config, FallbackConfig):
        return checkpoint, FallbackModel(checkpoint.config, path, kernels)
    weights = open_weights(path, checkpoint.config)
    return checkpoint, Loader(checkpoint.config, weights, kernels, quantize).decoder()


def order(number, prompt, max_tokens, stop_tokens=frozenset(), **sampling):
    return Submit(
        number, list(prompt), max_tokens, SamplingParams(**{"temperature": 0} | sampling), stop_tokens
    )


class Bench:
    def __init__(self, model, pages=256, **options):
        self.reports = []
        options.setdefault("state_slots", 24 if model.config.state_bytes else 0)
        options.setdefault("window_pages", pages if model.config.window else 0)
        self.engine = Engine(model, pages, self.reports.append, **options)
        self.engine.record_graphs()

    def run(self, *orders):
        """Each order's progress, once all have ended."""
        self.reports.clear()
        for each in orders:
            self.engine.submit(each)
        while self.engine.busy:
            self.engine.step()
        last = self.reports[-1]
        assert last.used_pages == last.used_state_slots == last.used_window_pages == 0
        progress = defaultdict(list)
        for report in self.reports:
            for step in report.progress:
                progress[step.sequence].append(step)
        return [progress[each.sequence] for each in orders]

    def tokens(self, *orders):
        return [[token for step in steps for token in step.tokens] for steps in self.run(*orders)]

    @property
    def preemptions(self):
        return sum(len(report.preempted) for report in self.reports)

    @property
    def cached_tokens(self):
        return sum(cached for report in self.reports for _, cached in report.admitted)

    def divergence(self, reference, prompts, new_tokens):
        """The mean KL divergence from a transformers model, over each generated token."""
        vocabulary = reference.config.get_text_config().vocab_size
        orders = [
            order(number, prompt, new_tokens, logprobs=vocabulary) for number, prompt in enumerate(prompts)
        ]
        divergences = []
        for prompt, steps in zip(prompts, self.run(*orders), strict=True):
            scores = [score for step in steps for score in step.scores]
            ours = torch.tensor([[logprob for _, logprob in sorted(score.alternatives)] for score in scores])
            tokens = prompt + [score.token for score in scores[:-1]]
            with torch.no_grad():
                logits = reference(torch.tensor([tokens], device=reference.device)).logits
            theirs = logits[0, -new_tokens:].float().cpu().log_softmax(-1)
            divergences.append((theirs.exp() * (theirs - ours)).sum(-1))
        return float(torch.cat(divergences).mean())
