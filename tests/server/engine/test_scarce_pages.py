"""Who starts, and who waits, when the KV cache cannot hold all that is asked."""

import itertools
import random

import pytest

from tokometer.engine.kv_cache import KvCache
from tokometer.engine.scheduler import Scheduler
from tokometer.engine.sequence import Sequence


class Simulation:
    """A scheduler, and a model that ends each reply at its given length."""

    def __init__(self, pages, budget=256):
        self.scheduler = Scheduler(KvCache(pages), max_running=32)
        self.budget = budget
        self.numbers = itertools.count()
        self.lengths = {}
        self.computed = 0
        self.recomputed = 0

    def send(self, prompt, reply, key="a", choices=1):
        request = next(self.numbers)
        siblings = [
            Sequence(next(self.numbers), [request] * prompt, key=key, request=f"r{request}")
            for _ in range(choices)
        ]
        self.scheduler.add(siblings)
        self.lengths |= dict.fromkeys(siblings, prompt + reply)
        return siblings[0]

    def step(self):
        """Returns the sequences that ended."""
        plan, ended = self.scheduler.schedule(lambda _: self.budget, {}), []
        assert plan.chunks
        for chunk in plan.chunks:
            sequence = chunk.sequence
            self.computed += chunk.rows
            self.recomputed += max(0, min(chunk.end, sequence.reached) - chunk.start)
            if chunk.end == len(sequence.tokens):
                sequence.tokens.append(sequence.id)
            self.scheduler.record(sequence, chunk.end)
            if len(sequence.tokens) == self.lengths[sequence]:
                self.scheduler.remove(sequence)
                del self.lengths[sequence]
                ended.append(sequence)
        return ended

    def run(self, steps):
        for _ in range(steps):
            if self.lengths:
                self.step()


def has_answered(sequence):
    return len(sequence.tokens) > sequence.prompt_length


@pytest.mark.parametrize(("keys", "most"), [(1, 0.1), (4, 0.15), (32, 0.2)])
def test_clients_that_overfill_the_cache_cause_little_recomputation(keys, most):
    simulation, draw = Simulation(pages=128), random.Random(0)

    def send(key):
        simulation.send(draw.randrange(60, 260), draw.randrange(1, 120), key)

    for client in range(32):
        send(str(client % keys))
    answered = 0
    while answered < 400:
        for sequence in simulation.step():
            answered += 1
            send(sequence.key)
    assert 0 < simulation.recomputed / simulation.computed < most


@pytest.mark.parametrize("key", ["a", "c"])
@pytest.mark.parametrize(("prompt", "starts"), [(100, True), (250, True), (400, False)])
def test_only_a_short_prompt_takes_the_pages_that_an_older_one_waits_for(key, prompt, starts):
    simulation = Simulation(pages=192)
    simulation.send(2400, 300)
    simulation.run(10)
    simulation.send(750, 10, "b" if key == "c" else "a")
    newcomer = simulation.send(prompt, 5, key)
    simulation.run(2)
    assert has_answered(newcomer) == starts


def test_borrowed_pages_go_back_to_the_lender_alone():
    simulation = Simulation(pages=20)
    first = simulation.send(100, 99)
    simulation.run(1)
    lender, borrower = simulation.send(300, 1), simulation.send(20, 250)
    simulation.run(1)
    assert borrower.lender == lender.id
    simulation.scheduler.remove(lender)
    simulation.scheduler.remove(first)
    simulation.send(300, 1)
    simulation.run(5)
    assert list(simulation.scheduler.queue.running) == [borrower]


def test_a_short_request_does_not_wait_for_preempted_choices():
    simulation = Simulation(pages=192)
    simulation.send(60, 400, choices=128)
    for _ in range(6):
        simulation.run(37)
        short = simulation.send(40, 5)
        simulation.run(2)
        assert has_answered(short)


@pytest.mark.parametrize("prompt", [500, 900])
def test_a_long_prompt_starts_though_its_key_always_holds_more_slots(prompt):
    simulation = Simulation(pages=64)
    shapes = [(20, 30, "a"), (20, 37, "a"), (600, 10, "b"), (600, 13, "b")]
    clients = {simulation.send(*shape): shape for shape in shapes}
    simulation.run(5)
    long = simulation.send(prompt, 5)
    for _ in range(400):
        for sequence in simulation.step():
            if shape := clients.pop(sequence, None):
                clients[simulation.send(*shape)] = shape
    assert has_answered(long)


def test_a_stopped_choice_and_another_request_do_not_wait_for_each_other():
    simulation = Simulation(pages=32, budget=64)
    simulation.send(480, 20, choices=2)
    simulation.send(120, 5, choices=2)
    simulation.run(200)
    assert not simulation.lengths


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_requests_ends(seed):
    draw = random.Random(seed)
    for _ in range(20):
        simulation = Simulation(pages=32, budget=draw.choice([16, 64, 512]))
        for _ in range(draw.randint(2, 7)):
            prompt = draw.randint(1, draw.choice([20, 480]))
            simulation.send(prompt, draw.randint(1, 32), draw.choice("aab"), draw.choice([1, 2, 3]))
            simulation.run(draw.choice([0, 1, 5]))
        simulation.run(5000)
        assert not simulation.lengths
