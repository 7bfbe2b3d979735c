"""Nobody waits behind another client's long prompt, many choices, full queue or large model."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.checkpoints import SMOL
from tests.support.devices import ON_CPU
from tests.support.server import engine_paused, on_cpu, serving, wait_for
from tokometer.engine.runner import Runner

MAX_BATCH = 4
KEYS = {name: {"Authorization": f"Bearer {name}-secret"} for name in ("ann", "bob")}
ANN = "Authorization: Bearer ann-secret\r\n"
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 1000, "ignore_eos": True, "logit_bias": {"299": -100}}


def slow_steps():
    """Every step takes a further 0.35 s, as a large model's would."""
    run = Runner.run
    Runner.run = lambda *arguments: time.sleep(0.35) or run(*arguments)


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("ann = ann-secret\nbob = bob-secret\n")
    with serving(tiny_folder, "--max-batch", MAX_BATCH, "--api-key-file", keys) as server:
        yield server


@pytest.fixture(scope="module")
def cpu_server(server):
    """On a GPU, a seeded reply may change with its batch."""
    with on_cpu(server) as twin:
        yield twin


def order_of_ending(server, *requests):
    """The places of these requests, as they end. The engine sees them all at once, in the order given."""
    server.idle()
    with ThreadPoolExecutor(len(requests)) as pool, engine_paused(server):
        asked = []
        for key, body in requests:
            asked.append(pool.submit(server.post, "/v1/completions", KEYS[key], **body))
            wait_for(lambda: server.requests("waiting") == len(asked))
    ids = [future.result().raise_for_status().json()["id"] for future in asked]
    entries = server.http.get("/v1/requests", params={"limit": len(ids)}).json()["entries"]
    return [ids.index(entry["id"]) for entry in entries]


def steps(server):
    return server.metrics()["tokometer_batch_sequences_count",]


def test_a_short_request_ends_before_the_long_prompts_that_came_first(server):
    long_prompts = [("ann", {"prompt": [token] * 6000, "max_tokens": 1}) for token in (1, 2)]
    short = ("ann", ENDLESS | {"prompt": [3] * 19, "max_tokens": 8})
    assert order_of_ending(server, *long_prompts, short) == [2, 0, 1]


def test_one_token_does_not_wait_for_128_choices_and_their_wait_shows(server):
    before = server.metrics()["tokometer_preemptions_total",]
    with server.connection("/v1/completions", ENDLESS | {"n": 128}, ANN):
        wait_for(lambda: server.stats()["sequences"]["running"] == MAX_BATCH)
        assert server.post("/v1/completions", KEYS["ann"], prompt="Hi", max_tokens=1).status_code == 200
        stats = server.stats()
        assert (stats["requests"]["active"], stats["sequences"]["waiting"] > 64) == (1, True)
        assert server.metrics()["tokometer_sequences_waiting",] > 64
    assert server.idle()["sequences"] == {"running": 0, "waiting": 0}
    assert server.metrics()["tokometer_preemptions_total",] == before


def test_a_key_does_not_wait_for_the_queue_of_another(server):
    request = ENDLESS | {"max_tokens": 50}
    order = order_of_ending(server, *[("ann", request)] * 12, *[("bob", request)] * 2)
    assert {12, 13} < set(order[:MAX_BATCH])


def test_a_sequence_that_gave_up_its_slot_goes_on_with_the_same_reply(cpu_server):
    body = ENDLESS | {"max_tokens": 3000, "n": MAX_BATCH, "temperature": 1, "seed": 7}
    alone = cpu_server.post("/v1/completions", KEYS["ann"], **body).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        crowded = pool.submit(cpu_server.post, "/v1/completions", KEYS["ann"], **body)
        while not crowded.done():
            cpu_server.post("/v1/completions", KEYS["bob"], prompt="Hi", max_tokens=1).raise_for_status()
    assert crowded.result().json()["choices"] == alone


def test_a_small_model_keeps_its_own_pace_beside_a_large_one(tiny_folder):
    def decoded(name):
        return server.stats()["models"][name]["requests"]["decode_tokens_total"]

    small = str(tiny_folder)
    with serving(SMOL, small, "--speculate", "off", env=ON_CPU) as server, ExitStack() as clients:
        for name in (small, SMOL):
            body = ENDLESS | {"model": name, "max_tokens": 60000}
            clients.enter_context(server.connection("/v1/completions", body))
            wait_for(lambda name=name: decoded(name))
        small_before, large_before = decoded(small), decoded(SMOL)
        wait_for(lambda: decoded(SMOL) > large_before + 100)
        # With a step each, in turn, the two would be equal.
        assert decoded(small) - small_before > 3 * (decoded(SMOL) - large_before)


def test_a_slow_model_still_prefills_in_large_chunks_beside_a_stream(tiny_folder):
    with (
        serving(tiny_folder, "--speculate", "off", env=ON_CPU, prepare=slow_steps) as server,
        ExitStack() as clients,
    ):
        with engine_paused(server):  # so that the engine never sees a step that only decodes
            for body in (ENDLESS, {"prompt": [1] * 3000, "max_tokens": 1}):
                clients.enter_context(server.connection("/v1/completions", body))
            wait_for(lambda: server.requests("waiting") == 2)
        wait_for(lambda: server.requests("completed"))
        assert steps(server) < 60  # well over 100, if it sinks to 8 tokens a step
