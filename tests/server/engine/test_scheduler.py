from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokometer.engine.kv_cache import KvCache
from tokometer.engine.scheduler import Scheduler
from tokometer.engine.sequence import Sequence


def scheduler_with(pages, max_running):
    return Scheduler(KvCache(pages), max_running)


def step(scheduler, budget=512, drafts=None):
    """Compute a plan with a model that always says 7, and describe its chunks."""
    plan = scheduler.schedule(lambda _: budget, drafts or {})
    for chunk in plan.chunks:
        chunk.drafts = [1] * chunk.draft_room
        if chunk.end == len(chunk.sequence.tokens):
            chunk.sequence.tokens.append(7)
        scheduler.record(chunk.sequence, chunk.end)
    return [(chunk.sequence.id, chunk.start, chunk.rows) for chunk in plan.chunks]


def add(scheduler, number, tokens, **options):
    scheduler.add([sequence := Sequence(number, list(tokens), **options)])
    return sequence


def test_prompts_share_a_budget_while_decodes_go_on():
    scheduler = scheduler_with(pages=99, max_running=9)
    add(scheduler, 0, range(5))
    add(scheduler, 1, range(100, 130))
    assert step(scheduler, 20) == [(0, 0, 5), (1, 0, 15)]
    assert step(scheduler, 20) == [(0, 5, 1), (1, 15, 15)]
    assert step(scheduler, 20, {1: 2}) == [(0, 6, 1), (1, 30, 3)]
    assert scheduler._cache.pool.used == 1 + 3


def test_the_prefix_cache_covers_the_previous_reply_within_a_scope():
    scheduler = scheduler_with(pages=99, max_running=9)
    first = add(scheduler, 0, range(20))
    for _ in range(14):
        step(scheduler)
    scheduler.remove(first)
    assert (scheduler._cache.pool.used, scheduler._cache.pool.cached) == (0, 2)
    add(scheduler, 1, [*first.tokens, 1])
    add(scheduler, 2, first.tokens[:32])
    add(scheduler, 3, first.tokens, cache_scope="another key")
    add(scheduler, 4, first.tokens, score_prompt=True)
    assert step(scheduler) == [(1, 32, 3), (2, 16, 16), (3, 0, 34), (4, 0, 34)]


def test_the_youngest_is_preempted_and_comes_back_first():
    scheduler = scheduler_with(pages=2, max_running=9)
    oldest, youngest, last = (add(scheduler, number, [number] * 16) for number in range(3))
    assert step(scheduler) == [(0, 0, 16), (1, 0, 16)]
    assert step(scheduler) == [(0, 16, 1)]
    assert sorted(scheduler.queue.heads, key=lambda head: head.ticket) == [youngest, last]
    scheduler.remove(oldest)
    assert step(scheduler) == [(1, 0, 17)]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    scheduler = scheduler_with(pages=4, max_running=9)
    for number, tokens in enumerate(([1] * 32, [2] * 32, [3] * 16)):
        sequence = add(scheduler, number, tokens)
        step(scheduler)
        scheduler.remove(sequence)
    assert scheduler._cache.pool.evictions == 1
    add(scheduler, 3, [1] * 33)
    assert step(scheduler) == [(3, 16, 17)]


def test_drafts_never_preempt():
    scheduler = scheduler_with(pages=1, max_running=9)
    add(scheduler, 0, range(14))
    step(scheduler)
    assert step(scheduler, drafts={0: 2}) == [(0, 14, 1)]


def crowd(scheduler, first, count, length=4, **options):
    """Sequences of one request, with prompts that share nothing."""
    sequences = [Sequence(number, [number] * length, **options) for number in range(first, first + count)]
    scheduler.add(sequences)
    return sequences


def rows_by_id(chunks):
    return {number: rows for number, _, rows in chunks}


def test_a_prompt_that_is_alone_gets_the_whole_budget():
    scheduler = scheduler_with(pages=999, max_running=9)
    add(scheduler, 0, range(1100))
    assert [step(scheduler) for _ in range(3)] == [[(0, 0, 512)], [(0, 512, 512)], [(0, 1024, 76)]]


def test_deep_tokens_take_more_of_the_budget():
    scheduler = scheduler_with(pages=999, max_running=9)
    add(scheduler, 0, range(3000))
    step(scheduler, 2000)
    add(scheduler, 1, [5] * 100)
    plan = scheduler.schedule(lambda position: 400 if position < 2000 else 100, {})
    assert [chunk.rows for chunk in plan.chunks] == [75, 100]


@pytest.mark.parametrize("long_prompts", [1, 40])
def test_a_short_prompt_passes_long_ones_and_the_oldest_still_advances(long_prompts):
    scheduler = scheduler_with(pages=9999, max_running=4)
    for number in range(long_prompts):
        add(scheduler, number, [number] * 3000)
    assert step(scheduler) == [(0, 0, 512)]
    add(scheduler, 99, range(19))
    assert rows_by_id(step(scheduler)) == {0: 493, 99: 19}


def test_a_long_conversation_with_a_short_new_turn_counts_as_short():
    scheduler = scheduler_with(pages=999, max_running=4)
    earlier = add(scheduler, 0, range(4000))
    step(scheduler, 4000)
    scheduler.remove(earlier)
    add(scheduler, 1, [1] * 3000)
    add(scheduler, 2, range(4030))
    assert rows_by_id(step(scheduler)) == {1: 482, 2: 30}


def test_a_flood_of_short_prompts_leaves_the_long_one_half():
    scheduler = scheduler_with(pages=999, max_running=99)
    add(scheduler, 0, range(3000))
    for number in range(1, 60):
        add(scheduler, number, [number] * 64)
    assert rows_by_id(step(scheduler))[0] == 256


def test_a_prompt_waits_for_a_long_prefix_that_another_is_computing():
    scheduler = scheduler_with(pages=999, max_running=4)
    add(scheduler, 0, range(5000))
    add(scheduler, 1, [*range(1024), 1])
    assert [step(scheduler) for _ in range(2)] == [[(0, 0, 512)], [(0, 512, 512)]]
    assert (1, 1024, 1) in step(scheduler)


@pytest.mark.parametrize(("pages", "max_running"), [(99, 4), (4, 99)], ids=["slots", "pages"])
def test_a_request_with_many_choices_makes_way(pages, max_running):
    scheduler = scheduler_with(pages, max_running)
    crowd(scheduler, 0, 20, request="many")
    assert list(rows_by_id(step(scheduler))) == [0, 1, 2, 3]
    short = add(scheduler, 99, [99] * 4)
    assert list(rows_by_id(step(scheduler))) == [0, 1, 2, 99]
    assert list(rows_by_id(step(scheduler))) == [0, 1, 2, 99]
    scheduler.remove(short)
    assert list(rows_by_id(step(scheduler))) == [0, 1, 2, 3]


def test_with_one_slot_requests_take_turns():
    scheduler = scheduler_with(pages=99, max_running=1)
    crowd(scheduler, 0, 3, request="first")
    crowd(scheduler, 10, 2, request="second")
    order = []
    while chunks := step(scheduler):
        order.append(chunks[0][0])
        scheduler.remove(*scheduler.queue.running)
    assert order == [0, 10, 1, 11, 2]


def test_keys_share_the_slots_and_the_budget_whatever_they_have_queued():
    scheduler = scheduler_with(pages=9999, max_running=6)
    for number in range(20):
        add(scheduler, number, [number] * 4, key="a")
    step(scheduler)
    for number in range(20, 26):
        add(scheduler, number, [number] * 4, key="b")
    step(scheduler)
    assert Counter(sequence.key for sequence in scheduler.queue.running) == {"a": 3, "b": 3}

    scheduler = scheduler_with(pages=9999, max_running=6)
    for number, key in enumerate("aaaabc"):
        add(scheduler, number, [number] * 3000, key=key)
    assert rows_by_id(step(scheduler, 480)) == {0: 160, 4: 160, 5: 160}


def test_with_one_slot_keys_get_equal_tokens_however_long_their_requests_are():
    scheduler, tokens = scheduler_with(pages=999, max_running=1), Counter()
    for number in range(200):
        add(scheduler, number, [number] * (200 if number < 20 else 10), key="a" if number < 20 else "b")
    for _ in range(105):
        [(_, _, rows)] = step(scheduler)
        [sequence] = scheduler.queue.running
        tokens[sequence.key] += rows
        scheduler.remove(sequence)
    assert tokens == {"a": 1000, "b": 1000}


def test_short_prompts_pass_one_that_waits_for_pages_but_cannot_keep_it_out():
    scheduler = scheduler_with(pages=10, max_running=9)
    oldest = add(scheduler, 0, [0] * 60)
    step(scheduler)
    add(scheduler, 1, [1] * 150)
    add(scheduler, 2, [2] * 4)
    assert rows_by_id(step(scheduler)) == {0: 1, 2: 4}
    scheduler.remove(oldest)
    assert rows_by_id(step(scheduler)) == {1: 150}


def test_many_choices_make_way_for_their_own_key_though_another_holds_more():
    scheduler = scheduler_with(pages=99, max_running=5)
    for number in range(3):
        add(scheduler, 50 + number, [number] * 4, key="b")
    step(scheduler)
    crowd(scheduler, 0, 20, key="a", request="many")
    step(scheduler)
    add(scheduler, 99, [99] * 4, key="a")
    assert set(rows_by_id(step(scheduler))) == {50, 51, 52, 0, 99}


@pytest.mark.parametrize("keys", ["a", "ab", "abcd"])
def test_long_prompts_that_do_not_fit_together_take_turns_by_key_and_none_is_computed_twice(keys):
    scheduler, rows, order = scheduler_with(pages=512, max_running=32), 0, ""
    for number, key in enumerate(sorted(keys * (8 // len(keys)))):
        add(scheduler, number, [number] * 5000, key=key)
    while chunks := step(scheduler):
        rows += sum(rows_by_id(chunks).values())
        for sequence in [each for each in scheduler.queue.running if each.decoding]:
            scheduler.remove(sequence)
            order += sequence.key
    assert rows == 8 * 5000
    assert set(order[: len(keys)]) == set(order[len(keys) : 2 * len(keys)]) == set(keys)


def test_other_keys_cannot_keep_out_a_prompt_that_needs_their_pages():
    scheduler = scheduler_with(pages=10, max_running=9)
    first = add(scheduler, 0, [0] * 60, key="b")
    step(scheduler)
    add(scheduler, 1, [1] * 150, key="a")
    add(scheduler, 2, [2] * 4, key="c")
    assert rows_by_id(step(scheduler)) == {0: 1, 2: 4}
    scheduler.remove(first)
    assert rows_by_id(step(scheduler)) == {1: 150}


def test_a_held_sequence_stops_before_its_last_token():
    scheduler = scheduler_with(pages=9, max_running=9)
    sequence = add(scheduler, 0, range(20), held=True)
    assert [step(scheduler), step(scheduler)] == [[(0, 0, 19)], []]
    sequence.held = False
    assert step(scheduler) == [(0, 19, 1)]
    sequence.held = True
    assert step(scheduler) == []


requests = st.tuples(
    st.sampled_from("abc"), st.integers(1, 5), st.integers(1, 90), st.integers(1, 30), st.integers(0, 6)
)


@settings(max_examples=300)
@given(st.lists(requests, max_size=10), st.integers(8, 30), st.integers(1, 6), st.integers(1, 70))
def test_every_sequence_ends_within_the_limits_of_each_step(requests, pages, max_running, budget):
    scheduler, lengths = scheduler_with(pages, max_running), {}

    def advance():
        plan = scheduler.schedule(lambda _: budget, {})
        assert plan.chunks
        assert sum(chunk.rows for chunk in plan.chunks if not chunk.decoding) <= budget
        assert len(scheduler.queue.running) <= max_running
        for chunk in plan.chunks:
            sequence = chunk.sequence
            if chunk.end == len(sequence.tokens):
                sequence.tokens.append(sequence.id)
            scheduler.record(sequence, chunk.end)
            if len(sequence.tokens) == lengths[sequence]:
                scheduler.remove(sequence)
                del lengths[sequence]

    for number, (key, choices, prompt, reply, pause) in enumerate(requests):
        siblings = crowd(scheduler, 10 * number, choices, prompt, key=key, request=f"r{number}")
        lengths |= dict.fromkeys(siblings, prompt + reply)
        for _ in range(pause):
            if lengths:
                advance()
    # Twice the steps that it would take to compute each token once, and alone.
    for _ in range(2 * sum(lengths.values())):
        if lengths:
            advance()
    assert (lengths, scheduler._cache.pool.used) == ({}, 0)
