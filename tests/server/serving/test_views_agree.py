"""Any mix of requests, aborts and preemptions, on a real engine and a fake clock."""

import itertools
import logging
import logging.handlers
from collections import Counter, deque
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.engines import load
from tests.support.server import parse_done, parse_metrics
from tokometer.engine.engine import Engine
from tokometer.engine.messages import Cancel
from tokometer.generation import Generation
from tokometer.serving.engine_client import EngineClient
from tokometer.serving.job import Job
from tokometer.serving.prepare import Preparer, TokenizerThread
from tokometer_exporter.books import ModelFacts
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.stats import stats
from tokometer_exporter.timings import timings

PAGES = 6
# Few distinct prompts, so that prefixes are shared. Token 299 makes a request fail.
prompts = st.builds(
    lambda token, length: [token] * length, st.sampled_from([1, 1, 2, 2, 3, 299]), st.integers(1, 60)
)
generations = st.builds(
    Generation,
    st.lists(prompts, min_size=1, max_size=6),
    sampling=st.just({"seed": 1, "logit_bias": dict.fromkeys((64, 65), 9.0)}),
    max_tokens=st.integers(0, 60) | st.none(),
    stop=st.sampled_from([[], [], ["abb"]]),
    n=st.integers(1, 3),
)
actions = st.lists(st.tuples(generations | st.integers(0, 9), st.integers(0, 12), st.booleans()), max_size=12)


@pytest.fixture(scope="module")
def parts(tiny_folder):
    checkpoint, model = load(tiny_folder)
    return model, Preparer("model", checkpoint), TokenizerThread(checkpoint.tokenizer)


class World:
    """The front and the engine, with a queue each way in place of their socket."""

    def __init__(self, model, preparer, thread):
        clock = (tick / 8 for tick in itertools.count()).__next__
        self.ledger, self.jobs, self.orders, self.reports = Ledger(["m"], clock=clock), [], deque(), deque()
        self.books = self.ledger.books["m"]
        self.books.facts = ModelFacts(ctx=PAGES * 16, total_pages=PAGES, page_size=16)
        self.engine = Engine(model, PAGES, self.reports.append, 4, 16, speculate=True, clock=clock)
        listeners = []
        link = SimpleNamespace(pid=0, closed=None, send=self.orders.append, listen=listeners.append)
        self.client = EngineClient(link, "m", self.ledger, SimpleNamespace(ask=lambda _: None))
        [self.deliver] = listeners
        self.prepare = lambda generation: preparer.prepare(thread, generation, PAGES * 16)
        self.previous, self.late_tokens = self.counters(), 0

    def start(self, generation):
        account = self.ledger.open(f"id{len(self.jobs)}", "m", self.ledger.clock())
        self.jobs.append(Job(self.prepare(generation), account, self.ledger))
        self.jobs[-1].start(self.client, PAGES * 16)

    def step(self, deliver=True):
        while self.orders:
            order = self.orders.popleft()
            self.engine.cancel(order.sequence) if isinstance(order, Cancel) else self.engine.submit(*order)
        if self.engine.busy:
            self.engine.step()
        while deliver and self.reports:
            self.deliver(self.reports.popleft())
            self.check_poll()

    def counters(self):
        return {key: value for key, value in stats(self.ledger)["requests"].items() if key.endswith("_total")}

    def check_poll(self):
        """Between any two polls, tokens and their seconds move together and nothing falls."""
        now = self.counters()
        change = {key.removesuffix("_total"): now[key] - self.previous[key] for key in now}
        assert min(change.values()) >= 0
        assert (change["decode_tokens"] > 0) == (change["decode_seconds"] > 0)
        late_tokens, self.late_tokens = self.late_tokens, self.books.work.late_prompt_tokens
        untimed = change["cached_prompt_tokens"] + self.late_tokens - late_tokens
        assert (change["prompt_tokens"] > untimed) == (change["prefill_seconds"] > 0)
        choices = [choice for job in self.jobs for choice in job.choices if not choice.finish]
        assert sum(stats(self.ledger)["sequences"].values()) == len(choices)
        self.previous = now


def play(parts, script):
    world, log = World(*parts), logging.getLogger("tokometer.requests")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.handlers.BufferingHandler(1000))
    try:
        for action, steps, deliver in script:
            if isinstance(action, Generation):
                world.start(action)
            elif world.jobs:
                world.jobs[action % len(world.jobs)].abort()
            for _ in range(steps):
                world.step(deliver)
        while world.engine.busy or world.orders or world.reports:
            world.step()
    finally:
        log.removeHandler(handler)
    return world, [parse_done(record.getMessage()) for record in handler.buffer]


STEADY = {"seed": 1, "logit_bias": {299: -100.0}}
CROWD = [
    (Generation([[token] * 30], sampling=STEADY, max_tokens=40, ignore_eos=True), 1, True)
    for token in (1, 2, 3)
]


@settings(max_examples=60)
@example(CROWD)
@given(actions)
def test_the_four_views_agree_and_every_page_comes_back(parts, script):
    world, lines = play(parts, script)
    polled = stats(world.ledger)
    scraped = parse_metrics(LedgerCollector(Sources(world.ledger, "1")).render()[0].decode())
    assert sorted(line["id"] for line in lines) == sorted(job.account.id for job in world.jobs)
    assert polled["requests"]["active"] == polled["kv"]["used_pages"] == 0
    assert sum(polled["engine"].values()) <= world.ledger.clock()

    outcomes = Counter(
        line["finish"] if line["finish"] in ("aborted", "failed") else "completed" for line in lines
    )
    for outcome in ("completed", "aborted", "failed"):
        assert (
            outcomes[outcome] == polled["requests"][outcome] == scraped["tokometer_requests_total", outcome]
        )
    responses = [timings(job.account.work) for job in world.jobs]
    for counter, field, from_timings in [
        ("prompt_tokens", "prompt", lambda t: t["prompt_n"] + t["cache_n"]),
        ("cached_prompt_tokens", "cached", lambda t: t["cache_n"]),
        ("completion_tokens", "generated", lambda t: t["predicted_n"]),
        ("queue_seconds", "queue", lambda t: t["queue_ms"] / 1000),
        ("prefill_seconds", "prefill", lambda t: t["prompt_ms"] / 1000),
        ("decode_seconds", "decode", lambda t: t["predicted_ms"] / 1000),
    ]:
        total = polled["requests"][f"{counter}_total"]
        assert total == scraped[f"tokometer_{counter}_total",] == sum(line[field] for line in lines)
        assert total == sum(map(from_timings, responses))
    for job in world.jobs:
        if not job.aborted and not job.error:
            assert job.account.work.prompt_tokens == sum(map(len, job.prepared.prompts))


WAVES = [(Generation([[n] * 20 for n in range(9)], sampling=STEADY, max_tokens=9, ignore_eos=True), 0, True)]


@settings(max_examples=40)
@example(WAVES)
@given(actions)
def test_queue_and_prefill_make_the_time_to_first_token_and_each_choice_has_its_decode(parts, script):
    world, _ = play(parts, script)
    for done in world.ledger.recent:
        if done.time_to_first_token is not None:
            assert done.work.queue_seconds + done.work.prefill_seconds == done.time_to_first_token
    decode = world.books.histograms.decode
    assert decode.sum == world.books.work.decode_seconds
    if script is WAVES:
        assert sum(decode.counts) == 9


def test_the_crowd_is_preempted(parts):
    world, lines = play(parts, CROWD)
    assert min(world.books.engine.preemptions, world.books.engine.recomputed_tokens) > 0
    assert [(line["prompt"], line["cached"], line["generated"]) for line in lines] == [(30, 0, 40)] * 3


def test_a_reply_that_cannot_be_read_fails_only_its_request(parts):
    world = World(*parts)
    for generation, *_ in CROWD[:2]:
        world.start(generation)
    world.jobs[0].choices[0].transcriber.feed = lambda token: 1 / 0
    while world.engine.busy or world.orders:
        world.step()
    assert [job.choices[0].finish for job in world.jobs] == ["failed", "length"]
    assert (world.jobs[0].error.code, world.books.used_pages) == ("internal_error", 0)
