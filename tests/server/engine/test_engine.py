from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.support.engines import Bench, load, order
from tokometer.engine.drafting.ngrams import NgramLookup
from tokometer.engine.grammar import Grammars
from tokometer.engine.sampler import Sampler
from tokometer.sampling import ReasoningBudget, SamplingParams


@pytest.fixture(scope="module")
def loaded(tiny_folder):
    return load(tiny_folder)


@pytest.fixture
def model(loaded):
    return loaded[1]


def test_seeded_draws_do_not_depend_on_the_batch(model):
    seeded = order(0, range(20), 40, temperature=1, top_p=0.9, seed=5)
    others = [
        order(number, range(number, 40), 30, temperature=1, seed=number, top_k=50) for number in range(1, 4)
    ]
    [alone] = Bench(model).tokens(seeded)
    crowded = Bench(model, pages=9, prefill_chunk=7)
    assert crowded.tokens(*others, seeded)[-1] == alone
    assert crowded.preemptions > 0
    assert Bench(model).tokens(order(0, range(20), 40, temperature=1, top_p=0.9, seed=6)) != [alone]


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.3}, {"temperature": 0.3, "frequency_penalty": 0.1}]
)
def test_speculation_changes_no_output(model, sampling):
    few_tokens = dict.fromkeys((3, 4, 5), 50.0)
    orders = [order(n, [3, 4, 5, n] * 5, 150, seed=n, logit_bias=few_tokens, **sampling) for n in range(2)]
    drafting = Bench(model, speculate=True)
    assert drafting.tokens(*orders) == Bench(model).tokens(*orders)
    steps = [report.step for report in drafting.reports if report.step]
    assert 0 < sum(step.accepted_tokens for step in steps) < sum(step.drafted_tokens for step in steps)


def test_drafts_copy_the_context_and_back_off_when_they_miss():
    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3]
    drafter = NgramLookup(tokens)
    assert drafter.propose(9, row_cost=0.9) == []
    tokens += [4, 5, 6]
    assert drafter.propose(2, row_cost=0.1) == [7, 8]
    for stranger in range(100, 110):
        tokens += [stranger, 1, 2, 3]
        draft = drafter.propose(9, row_cost=0.1)
    assert draft == []


def test_penalties_and_biases():
    params = SamplingParams(
        repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: -7}
    )
    sampler, logits = Sampler(params, [0, 1], None), torch.tensor([4.0, -4.0, 4.0, 4.0, 4.0])
    sampler.accept(2)
    sampler.accept(2)
    sampler.adjust(logits)
    assert logits.tolist() == [2, -8, 2 - 0.5 - 2 * 0.25, -3, 4]


def test_a_reasoning_budget_forces_the_closing_token_and_forbids_both_after_it(model):
    [tokens] = Bench(model).tokens(
        order(0, [1], 6, logit_bias={8: 90.0, 9: 60.0, 7: 30.0}, reasoning_budget=ReasoningBudget(3, 8, 9))
    )
    assert tokens == [8, 8, 8, 8, 9, 7]


def test_a_stop_token_ends_a_sequence(model):
    [steps] = Bench(model).run(order(0, [1], 9, frozenset({8}), logit_bias={8: 90.0}))
    assert [(step.tokens, step.finish) for step in steps] == [([8], "stop")]


def test_one_sequences_fault_leaves_the_others_alone(loaded):
    checkpoint, model = loaded
    tokenizer_json = checkpoint.tokenizer.backend_tokenizer.to_str()
    grammars = Grammars(tokenizer_json, checkpoint.config.vocabulary, checkpoint.stop_tokens)
    bench = Bench(model, pages=12, grammars=grammars)
    healthy = order(0, range(30), 20)
    results = bench.run(
        order(1, [5] * 20 + [299] * 20, 5), healthy, order(2, [1], 5, grammar="start: nonsense")
    )
    assert [steps[-1].finish for steps in results] == ["failed", "length", "failed"]
    assert ["not finite" in results[0][-1].error, "grammar" in results[2][-1].error] == [True, True]
    # The next sequences get the pages that hold NaN.
    again = [order(number, range(number, 40), 20) for number in range(3)]
    assert bench.tokens(*again) == Bench(model).tokens(*again)


def test_each_token_is_reported_once_and_repeats_apart(model):
    bench = Bench(model, pages=6, prefill_chunk=10)
    totals = Counter()
    for steps in bench.run(*(order(number, [number] * 30, 40) for number in range(3))):
        assert sum(step.prompt_tokens for step in steps) == 30
        totals.update(
            rows=sum(step.rows for step in steps), again=sum(step.recomputed_tokens for step in steps)
        )
    assert totals["again"] > 0
    assert totals["rows"] == 3 * (30 + 39) + totals["again"]


class SlowGrammar:
    """Allows any token. Each mask is ready only once the test says so."""

    stop_tokens = frozenset()

    def __init__(self):
        self.has_mask, self.starts, self.closes = False, 0, 0

    def start(self, grammar):
        self.starts += 1
        return self

    def ready(self, seconds=0):
        return self.has_mask

    def mask(self, logits):
        assert self.has_mask, "the step would have waited"

    def advance(self, token):
        self.has_mask = False

    def close(self):
        self.closes += 1


def test_a_sequence_sits_out_the_steps_for_which_its_mask_is_late(model):
    grammar, few_tokens = SlowGrammar(), {"logit_bias": {3: 50.0}}
    bench = Bench(model, grammars=grammar, speculate=True)
    bench.engine.submit(order(0, [3] * 20, 5, grammar="any", **few_tokens))
    bench.engine.submit(order(1, [1], 9))
    for _ in range(12):
        bench.engine.step()
    steps = [step for report in bench.reports for step in report.progress]
    assert [step.sequence for step in steps if step.finish] == [1]
    assert [(step.prompt_tokens, step.tokens) for step in steps if step.sequence == 0] == [(19, [])]
    for _ in range(5):  # one token each, however right the drafts are
        assert bench.engine.busy
        grammar.has_mask = True
        bench.engine.step()
    assert (bench.engine.busy, grammar.closes) == (False, 1)


def test_choices_that_wait_for_a_slot_have_no_grammar_yet(model):
    grammar = SlowGrammar()
    engine = Bench(model, grammars=grammar, max_batch=2).engine
    engine.submit(*(replace(order(number, [1], 5, grammar="any"), request="r") for number in range(9)))
    engine.step()
    assert grammar.starts == 2
