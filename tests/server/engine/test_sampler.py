import torch

from tokometer.engine.sampler import Sampler
from tokometer.sampling import ReasoningBudget, SamplingParams

WORD, OPEN, CLOSE = range(3)


def test_reasoning_that_was_cut_short_leaves_no_tag_in_the_answer():
    sampler, picked = Sampler(SamplingParams(reasoning_budget=ReasoningBudget(1, OPEN, CLOSE)), [], None), []
    for wanted in (OPEN, WORD, WORD, CLOSE, OPEN):
        logits = torch.tensor([1.0, 0.0, 0.0])
        logits[wanted] = 2
        if sampler.adjusts_logits:
            sampler.adjust(logits)
        picked.append(int(logits.argmax()))
        sampler.accept(picked[-1])
    assert picked == [OPEN, WORD, CLOSE, WORD, WORD]
