"""Engines that hang or cannot start, beside healthy ones; and a server that is suspended."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.support.checkpoints import random_model, save
from tests.support.devices import ON_CPU
from tests.support.server import Server, gone, serving, stream_payloads, wait_for
from tokometer.engine.engine import Engine

NAMES = ["ant", "bee", "cat", "dog"]
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 60000, "ignore_eos": True}
NEVER = 9999
SHORT_TIMEOUT = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save(random_model(max_position_embeddings=65536), folder / "ant")
    for name in NAMES[1:]:
        (folder / name).symlink_to("ant")
    return folder


@pytest.fixture(scope="module")
def patient(folder):
    """No deadline ends a hang here, so whatever is served was served beside it."""
    with serving(*NAMES, "--step-timeout", NEVER, cwd=folder) as server:
        yield server


@pytest.fixture(scope="module")
def strict(folder):
    """It is not forked: its loads must last long enough to be interrupted many times."""
    timeouts = ("--step-timeout", SHORT_TIMEOUT, "--client-timeout", SHORT_TIMEOUT)
    with Server(*NAMES, *timeouts, cwd=folder, env=ON_CPU) as server:
        yield server.ready()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def hang_a_load(server, name, pool):
    """The request that waits for it, and the engine."""
    others = set(server.engines())
    asked = pool.submit(server.complete, model=name, max_tokens=1)
    [engine] = wait_for(lambda: set(server.engines()) - others)
    engine.suspend()
    return asked, engine


def test_a_spawn_without_a_descriptor_is_a_failed_load(patient):
    front = psutil.Process(patient.process.pid)
    patient.complete(model="ant").raise_for_status()  # opens the connection
    limits = front.rlimit(resource.RLIMIT_NOFILE)
    front.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        response = patient.complete(model="bee")
        assert patient.complete(model="ant").status_code == 200
    finally:
        front.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "load_failed")
    assert "Too many open files" in patient.line("Restarting the engine of bee")
    wait_for(lambda: patient.complete(model="bee").status_code == 200)


def test_an_engine_that_hangs_in_its_turn_holds_no_other_up(patient):
    wait_for(lambda: patient.complete(model="bee").status_code == 200)
    hung = patient.engines()[0]
    with patient.connection("/v1/completions", ENDLESS | {"model": "ant"}):
        wait_for(lambda: patient.requests("running") == 1)
        hung.suspend()
        assert patient.complete(model="bee", max_tokens=50, ignore_eos=True).status_code == 200
        assert patient.stats()["models"]["ant"]["requests"]["running"] == 1
        hung.resume()
    assert patient.complete(model="ant").status_code == 200
    assert patient.engines()[0] == hung


def test_a_load_that_hangs_gives_way_to_the_next(patient, pool):
    asked, hung = hang_a_load(patient, "cat", pool)
    assert patient.complete(model="dog").status_code == 200
    assert "while another model waited" in asked.result().json()["error"]["message"]
    assert gone(hung)


def test_a_load_that_hangs_fails_at_its_deadline_and_one_that_goes_on_does_not(strict, pool):
    asked, hung = hang_a_load(strict, "bee", pool)
    assert strict.http.get("/health").json() == {"status": "ok", "loading": {"bee": 0}}
    assert (asked.result().status_code, gone(hung)) == (500, True)
    assert "got no further with its load" in strict.line("Restarting the engine of bee")

    wait_for(lambda: strict.post("/tokenize", model="bee", prompt="a").status_code == 200)
    asked, slow = hang_a_load(strict, "bee", pool)
    for _ in range(2 * SHORT_TIMEOUT):  # it now takes twice the timeout, in fits and starts
        time.sleep(1)
        slow.resume()
        reads = slow.io_counters().read_count
        wait_for(lambda reads=reads: slow.io_counters().read_count > reads)
        slow.suspend()
    slow.resume()
    assert asked.result().status_code == 200


def test_a_server_that_is_suspended_and_resumed_kills_nothing(strict, pool):
    family = [psutil.Process(strict.process.pid), *strict.engines()]
    restarts = len(strict.lines("Restarting"))
    before = strict.requests("decode_tokens_total")
    asked = pool.submit(strict.complete, **ENDLESS | {"max_tokens": 6000, "model": "ant", "stream": True})
    wait_for(lambda: strict.requests("decode_tokens_total") > before)
    with ExitStack() as stopped:
        for process in reversed(family):  # so the front goes on first, and finds its engines silent
            process.suspend()
            stopped.callback(process.resume)
        time.sleep(2 * SHORT_TIMEOUT)
    assert stream_payloads(asked.result().text)[-1]["choices"][0]["finish_reason"] == "length"
    assert (strict.engines(), len(strict.lines("Restarting"))) == (family[1:], restarts)


def break_the_step():
    Engine.step = lambda self: 1 / 0


def test_an_engine_that_raises_logs_its_cause_and_its_own_status(folder):
    with serving("ant", cwd=folder, prepare=break_the_step) as server:
        assert server.complete().status_code == 500
        assert server.line("Restarting the engine").endswith("ended with status 1")
        assert server.lines("ZeroDivisionError")
