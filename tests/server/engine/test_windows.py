"""The pages of sliding-window layers, through all that the scheduler can do to a sequence."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import random_model, save
from tests.support.engines import Bench, load, order
from tests.support.server import serving, wait_for
from tokometer.engine.messages import Allowance
from tokometer.engine.sequence import LONGEST_DRAFT
from tokometer.engine.sizing import fit, fit_among_models
from tokometer.engine.windows import QUESTION_TOKENS, pages_held
from tokometer.errors import StartupError
from tokometer.settings import EngineSettings

WINDOW = 40
FEW_TOKENS = dict.fromkeys((3, 4, 5), 50.0)  # so that drafts are made, and some hold
GB = 1 << 30


@pytest.fixture(scope="module")
def reference():
    layer_types = ["sliding_attention", "full_attention"]
    return random_model(
        "gemma3_text",
        head_dim=20,
        sliding_window=WINDOW,
        layer_types=layer_types,
        max_position_embeddings=65536,
    )


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    return save(reference, tmp_path_factory.mktemp("windows"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)[1]


def text(start, length):
    return [(start + 7 * number) % 300 for number in range(length)]


def test_a_long_context_holds_only_its_window_and_reuses_the_rest(model, reference):
    bench = Bench(model, prefill_chunk=32)
    assert bench.divergence(reference, [text(0, 900)], 100) < 1e-5
    assert max(report.used_pages for report in bench.reports) == 63
    assert max(report.used_window_pages for report in bench.reports) <= pages_held(WINDOW, 32) == 7
    # The prompt's last tokens with the window before them, and the full pages of that at the reply's end.
    assert bench.engine._cache.windows.pool.cached == QUESTION_TOKENS // 16 + 4 + 4


@pytest.mark.parametrize("reply_length", [92, 93, 97, 101])
def test_the_next_turn_resumes_at_the_end_of_the_reply(model, reference, reply_length):
    bench, prompt = Bench(model, window_pages=8, prefill_chunk=32), text(0, 100)
    [reply] = bench.tokens(order(0, prompt, reply_length))
    repeated = [*prompt, *reply[:-3]]  # a template may trim a reply
    assert bench.divergence(reference, [[*repeated, 299 - reply[-3], 2]], 4) < 1e-5
    assert bench.cached_tokens == len(repeated) // 16 * 16


def test_a_turn_that_rewrites_the_reply_resumes_near_the_end_of_the_prompt(model, reference):
    bench, prompt = Bench(model, window_pages=20, prefill_chunk=32), text(0, 194)
    bench.tokens(order(0, prompt, 300))
    assert bench.divergence(reference, [prompt[:-4] + [7] * 30], 4) < 1e-5
    assert bench.cached_tokens == 176


def test_another_question_about_the_same_text_hits(model, reference):
    bench = Bench(model, prefill_chunk=32)
    bench.tokens(order(0, text(0, 800) + [7] * 200, 100))
    assert bench.divergence(reference, [text(0, 800) + [8] * 60], 4) < 1e-5
    assert bench.cached_tokens == 800


def test_a_shared_beginning_is_kept_once_it_has_come_twice(model, reference):
    bench, hits = Bench(model), []
    for user in range(4):
        assert bench.divergence(reference, [[*text(0, 100), *[100 + user] * 400]], 2) < 1e-5
        hits.append(bench.cached_tokens)
    assert hits == [0, 0, 96, 96]


def test_prompts_that_come_together_compute_their_shared_beginning_at_most_twice(model, reference):
    bench = Bench(model, prefill_chunk=256)
    assert bench.divergence(reference, [[*text(0, 520), *[100 + user] * 400] for user in range(5)], 2) < 1e-5
    assert bench.cached_tokens == 3 * 512


def test_prompts_wait_for_window_pages_and_replies_are_preempted_for_them(model, reference):
    bench = Bench(model, window_pages=6, prefill_chunk=16)
    assert bench.divergence(reference, [text(start, 20) for start in range(5)], 70) < 1e-5
    assert bench.preemptions > 0
    assert max(report.step.sequences for report in bench.reports if report.step) == 3


requests = st.tuples(st.integers(0, 120), st.integers(3, 5), st.integers(1, 60), st.integers(1, 70))


@settings(max_examples=25)
@given(st.lists(requests, min_size=1, max_size=6), st.integers(0, 9), st.integers(16, 40), st.integers(5, 60))
def test_scarce_pages_change_no_output_and_all_come_back(model, shapes, spare, pages, chunk):
    orders = [
        order(number, [*range(shared), *[token] * own], length, logit_bias=FEW_TOKENS, logprobs=0)
        for number, (shared, token, own, length) in enumerate(shapes)
    ]

    def scores(bench):
        return [[score for step in steps for score in step.scores] for steps in bench.run(*orders)]

    window_pages = pages_held(WINDOW, max(chunk, 1 + LONGEST_DRAFT)) + spare
    clock = itertools.count().__next__
    crowded = Bench(model, pages, window_pages=window_pages, prefill_chunk=chunk, speculate=True, clock=clock)
    with_all_pages_kept = scores(Bench(model, window_pages=0))
    assert scores(crowded) == with_all_pages_kept
    assert scores(crowded) == with_all_pages_kept  # now from the cache


def shape(kv_bytes, window_bytes, window):
    return SimpleNamespace(
        kv_bytes_per_token=kv_bytes,
        window_bytes_per_token=window_bytes,
        window=window,
        state_bytes=0,
        longest_unsplit=0,
        positions=1 << 16,
    )


@pytest.mark.parametrize("kv_bytes", [0, 1 << 15])
def test_windows_leave_room_for_a_context_that_would_not_fit_otherwise(kv_bytes):
    config = shape(kv_bytes, window_bytes=1 << 19, window=1024)  # 32 GB for one context, with no window
    footprint = fit(config, EngineSettings(), GB, 7 * GB)
    assert 16 * footprint.pages == config.positions
    assert footprint.window_pages * 16 * config.window_bytes_per_token > 2.2 * GB
    assert footprint.nbytes < 7 * GB


def test_a_context_that_does_not_fit_leaves_the_windows_half():
    config = shape(1 << 17, window_bytes=1 << 17, window=1024)
    footprint = fit(config, EngineSettings(), 3 * GB // 4, 6 * GB)
    assert (16 * footprint.pages, 16 * footprint.window_pages) == (16384, 16384)


def test_windows_get_no_more_pages_than_are_of_use():
    config = shape(1 << 12, window_bytes=1 << 12, window=128)
    assert fit(config, EngineSettings(), GB, 64 * GB).window_pages == 43 + 16 * 27 + 32 * 11
    assert fit(config, EngineSettings(kv_cache_tokens=320), GB, 64 * GB).window_pages == 20
    with pytest.raises(StartupError, match="--kv-cache-tokens 999999 does not fit"):
        fit(config, EngineSettings(kv_cache_tokens=999999), GB, 2 * GB)
    shared = fit_among_models(config, EngineSettings(), GB, 64 * GB, Allowance(8 * GB, GB, models=2))
    assert shared.least_bytes == GB + (256 << 20) + (4096 + 43 + 2 * 27) * 16 * (1 << 12)


def test_the_views_show_the_window_pages(folder):
    with serving(folder, "--max-batch", 1, "--prefill-chunk", 64, "--speculate", "off") as server:
        request = {"prompt": text(0, 500), "max_tokens": 60000, "ignore_eos": True}
        with server.connection("/v1/completions", request):
            wait_for(lambda: server.requests("completion_tokens_total") > 0)
            stats = server.stats()
            assert 0 < stats["swa"]["used_pages"] <= pages_held(WINDOW, 1) < stats["kv"]["used_pages"]
            share = server.metrics()["tokometer_window_cache_usage_ratio",]
            assert 0 < share * stats["swa"]["total_pages"] < pages_held(WINDOW, 1) + 1
        assert server.idle()["swa"] == {"used_pages": 0, "total_pages": 9 + 16 * 21 + 6, "page_size": 16}
