"""Drafts from a small model and from an MTP head: what is guessed, and when guessing is worth its time."""

import copy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from tests.server.engine.test_engine import SlowGrammar
from tests.support.checkpoints import HYBRID, HYBRID_EXPERTS, random_model, randomised, save
from tests.support.engines import Bench, load, order
from tokometer.engine.drafting.loading import open_drafter
from tokometer.engine.drafting.proposer import Prices
from tokometer.engine.engine import Engine
from tokometer.engine.peaks import Peaks
from tokometer.engine.runner import Runner
from tokometer.settings import EngineSettings

WINDOWS = {"head_dim": 20, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "dense": ("llama", {}),
    "windows": ("gemma3_text", WINDOWS | {"tie_word_embeddings": False}),
    "hybrid": ("qwen3_5_text", HYBRID),
    "experts": ("qwen3_5_moe_text", HYBRID_EXPERTS),
}
SPOKEN = 3  # tokens that a model can say, so that a stranger guesses some of them
PEAKS = Peaks(bytes_per_second=1e6, operations_per_second=3e6)  # a row costs a sixth of reading the weights


def terse(family, seed, **overrides):
    model_type, shape = FAMILIES[family]
    model = random_model(model_type, **shape | overrides)
    torch.manual_seed(seed)
    randomised(model)
    model.lm_head.weight[SPOKEN:] = 0
    model.lm_head.weight[SPOKEN - 1] = -model.lm_head.weight[: SPOKEN - 1].sum(0)  # so that one is positive
    model.lm_head.weight *= 8
    return model


def loaded(model, folder):
    return load(save(model, folder))[1]


def prompts(count, length=40):
    return [[*range(20), *[30 + number] * (length - 20)] for number in range(count)]


def drafts_of(bench, orders):
    """The replies, and each draft with the tokens before it, when drafting costs next to nothing."""
    drafts = []
    compute = bench.engine._compute

    def noting(chunks):
        drafts.extend((list(chunk.sequence.tokens), chunk.drafts) for chunk in chunks if chunk.drafts)
        return compute(chunks)

    with (
        patch.object(Engine, "_prices", lambda *_: Prices(row=0.03, second=0.0)),
        patch.object(bench.engine, "_compute", noting),
    ):
        return bench.tokens(*orders), drafts


def steps_of(bench):
    return [report.step for report in bench.reports if report.step]


def assert_likeliest(logits, tokens):
    assert (logits.max(-1).values - logits[range(len(tokens)), tokens]).max() < 0.2


def assert_drafts_well(model, drafter, check_draft):
    """Twice, so that the second time finds the pages and the drafter's keys cached."""
    orders = [
        order(number, prompt, 30, temperature=number % 2, seed=number)
        for number, prompt in enumerate(prompts(3))
    ]
    expected = Bench(model).tokens(*orders)
    bench = Bench(model, pages=10, prefill_chunk=17, drafter=drafter)
    preemptions = 0
    for _ in range(2):
        replies, drafts = drafts_of(bench, orders)
        assert replies == expected
        assert max(len(draft) for _, draft in drafts) > 1
        for context, draft in drafts[::3]:
            check_draft(context, draft)
        steps = steps_of(bench)
        assert 0 < sum(step.accepted_tokens for step in steps) < sum(step.drafted_tokens for step in steps)
        preemptions += bench.preemptions
    assert preemptions > 0
    assert bench.cached_tokens > 0


@pytest.mark.parametrize(
    ("served", "drafting"), [("dense", "dense"), ("windows", "hybrid"), ("hybrid", "windows")]
)
def test_a_model_drafts_its_own_continuation_and_changes_no_output(tmp_path, served, drafting):
    reference = terse(drafting, seed=2)

    def check_draft(context, draft):
        assert_likeliest(reference(torch.tensor([context + draft[:-1]])).logits[0, -len(draft) :], draft)

    model = loaded(terse(served, seed=1), tmp_path / "model")
    assert_drafts_well(model, loaded(reference, tmp_path / "draft"), check_draft)


class ReferenceMtp(torch.nn.Module):
    """transformers has no such head, so this one is made of its parts, under the checkpoints' names."""

    def __init__(self, family, model):
        super().__init__()
        width = model.config.hidden_size
        self.body = terse(family, seed=2, num_hidden_layers=1, layer_types=["full_attention"]).model
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(width)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(width)

    def add_to(self, folder):
        own = {f"mtp.{name.removeprefix('body.')}": tensor for name, tensor in self.state_dict().items()}
        del own["mtp.embed_tokens.weight"]
        path = folder / "model.safetensors"
        save_file(load_file(path) | own, path)

    def forward(self, embeddings, states):
        joined = torch.cat((self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)), dim=-1)
        return self.body(inputs_embeds=self.fc(joined)).last_hidden_state


@pytest.mark.parametrize("family", ["hybrid", "experts"])
def test_an_mtp_head_drafts_from_the_models_states_and_changes_no_output(tmp_path, family):
    reference = terse(family, seed=1)
    head = randomised(ReferenceMtp(family, reference))
    head.add_to(save(reference, tmp_path))

    def check_draft(context, draft):
        states = reference.model(torch.tensor([context[:-1]])).last_hidden_state
        for place, token in enumerate(draft):
            embeddings = reference.model.embed_tokens(torch.tensor([context[1:] + draft[:place]]))
            newest = head(embeddings, states)[:, -1:]
            assert_likeliest(reference.lm_head(newest)[0], [token])
            states = torch.cat((states, newest), dim=1)

    _, model = load(tmp_path)
    weights = open_drafter(tmp_path, model.config, None, EngineSettings(), model.kernels)
    assert_drafts_well(model, weights.load(model, None), check_draft)
    assert not weights.weights.unread
    assert weights.token_bytes == 2 * (
        2 * 2 * 24 + 72
    )  # in 16 bits: one layer's keys and values, and a state


def test_a_step_may_end_on_a_right_guess_because_a_mask_is_late(tiny_folder):
    _, model = load(tiny_folder)
    grammar = SlowGrammar()
    bench = Bench(model, grammars=grammar, drafter=model)
    bench.engine.submit(order(0, range(20), 30, grammar="any"))
    with patch.object(Engine, "_prices", lambda *_: Prices(row=0.0, second=0.0)):
        while bench.engine.busy:
            grammar.has_mask = True
            bench.engine.step()
    steps = [step for report in bench.reports for step in report.progress]
    assert all(step.drafted_tokens for step in steps[1:-1])
    assert [[token for step in steps for token in step.tokens]] == Bench(model).tokens(
        order(0, range(20), 30)
    )


@pytest.mark.parametrize("sizes", [(300, 290), (290, 300)])
def test_vocabularies_may_be_padded_differently(tmp_path, sizes):
    models = [random_model(vocab_size=size) for size in sizes]
    for each in models:
        each.lm_head.weight *= 8
        each.lm_head.weight[290:] *= 3  # so that the larger one often says what the other cannot
    model, drafter = (loaded(each, tmp_path / str(each.config.vocab_size)) for each in models)
    orders = [order(0, [sizes[0] - 1] * 20, 60)]
    replies, drafts = drafts_of(Bench(model, drafter=drafter), orders)
    assert replies == Bench(model).tokens(*orders)
    assert drafts


class Machine:
    """A clock that only forward passes move, by their time at the peaks."""

    def __init__(self):
        self.now = 0.0
        self.drafter_rows = 0

    def bench(self, model, drafter=None):
        return Bench(model, pages=512, clock=lambda: self.now, peaks=PEAKS, drafter=drafter)

    def run(self, runner, chunks, wanted, embed=None):
        spans = [(chunk.start, chunk.start + chunk.rows) for chunk in chunks]
        bytes_read, operations = runner.expected_cost(spans, sum(wanted))
        self.now += bytes_read / PEAKS.bytes_per_second + operations / PEAKS.operations_per_second
        if runner._model.config.depth == 1:
            self.drafter_rows += sum(chunk.rows for chunk in chunks)
        return self.real_run(runner, chunks, wanted, embed)

    real_run = staticmethod(Runner.run)


@pytest.fixture
def machine():
    machine = Machine()
    with patch.object(Runner, "run", lambda *arguments: machine.run(*arguments)):
        yield machine


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A model whose later layers do little, its first layer alone, and a stranger of that size."""
    model = random_model(num_hidden_layers=16, max_position_embeddings=2048)
    model.lm_head.weight *= 6
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight *= 0.03
        layer.mlp.down_proj.weight *= 0.03
    first_layer = random_model(num_hidden_layers=1, max_position_embeddings=2048)
    first_layer.load_state_dict(model.state_dict(), strict=False)
    stranger = copy.deepcopy(first_layer)
    stranger.lm_head.weight.copy_(stranger.lm_head.weight.roll(1, 0))
    return [loaded(each, tmp_path_factory.mktemp("model")) for each in (model, first_layer, stranger)]


def decode_seconds(bench):
    return sum(step.seconds_of(step.decode_tokens, decoding=True) for step in steps_of(bench))


def speed_up(machine, model, drafter, orders):
    plain, drafting = machine.bench(model), machine.bench(model, drafter)
    assert drafting.tokens(*orders) == plain.tokens(*orders)
    return decode_seconds(plain) / decode_seconds(drafting)


def test_a_good_drafter_is_used(machine, family):
    model, good, _ = family
    assert speed_up(machine, model, good, [order(0, prompts(1)[0], 200)]) > 1.3


def test_a_poor_drafter_is_left_alone(machine, family):
    model, _, poor = family
    assert 0.97 < speed_up(machine, model, poor, [order(0, prompts(1)[0], 1500)]) < 1


def test_a_good_record_does_not_carry_over_to_a_sequence_that_cannot_be_guessed(machine, family):
    model, good, _ = family
    plain, drafting = machine.bench(model), machine.bench(model, good)
    drafting.tokens(order(0, prompts(1)[0], 200, temperature=0.1, seed=1))
    wild = order(0, prompts(2)[1], 200, temperature=50, seed=1)
    assert drafting.tokens(wild) == plain.tokens(wild)
    assert decode_seconds(plain) / decode_seconds(drafting) > 0.95
    assert len([step for step in steps_of(drafting) if step.draft_seconds]) < 12


def test_a_batch_that_leaves_no_time_gets_no_drafts(machine, family):
    model, good, _ = family
    orders = [order(number, prompt, 60) for number, prompt in enumerate(prompts(24, length=21))]
    assert speed_up(machine, model, good, orders) > 0.97


def test_a_long_context_is_read_only_for_a_reply_that_repays_it_and_only_once(machine, family):
    model, good, _ = family
    bench, prompt = machine.bench(model, good), [*range(300), *range(300)]
    bench.tokens(order(0, prompt, 8))
    assert machine.drafter_rows == 0

    [reply] = bench.tokens(order(0, prompt, 300))
    assert machine.drafter_rows > len(prompt)
    plain_seconds = min(step.seconds for step in steps_of(bench))
    assert max(step.seconds for step in steps_of(bench) if not step.prefill_tokens) < 5 * plain_seconds

    machine.drafter_rows = 0
    bench.tokens(order(0, [*prompt, *reply, 1, 2], 20))
    assert 0 < machine.drafter_rows < 100
