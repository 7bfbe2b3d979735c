"""The figures of a real server stay true under overload, a busy neighbour and a lack of descriptors."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.server import engine_paused, serving, wait_for

CPU = ("tokometer_engine_cpu_seconds_total",)
WAIT = ("tokometer_engine_cpu_wait_seconds_total",)


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder, "--max-queue", 1, "--threads", 1) as running:
        yield running


def refusals(server):
    found = server.metrics()
    reasons = {
        key[1]: count for key, count in found.items() if key[0] == "tokometer_refusals_total" and count
    }
    assert sum(reasons.values()) == found["tokometer_requests_total", "refused"]
    return reasons


def test_each_refusal_is_counted_under_its_reason(server):
    assert refusals(server) == {}
    assert server.complete(max_tokens=-5).status_code == 400
    with engine_paused(server), server.connection("/v1/completions", {"prompt": "Once"}):
        wait_for(lambda: server.requests("waiting") == 1)
        assert [server.complete().status_code for _ in range(3)] == [429] * 3
    server.idle()
    assert refusals(server) == {"invalid_value": 1, "queue_full": 3}


def test_a_scrape_without_a_free_descriptor_succeeds_and_counts_nothing_twice(server):
    front = psutil.Process(server.process.pid)
    limits = front.rlimit(psutil.RLIMIT_NOFILE)
    before = server.metrics()  # its connection stays open
    front.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    try:
        during = [server.metrics() for _ in range(3)]
    finally:
        front.rlimit(psutil.RLIMIT_NOFILE, limits)
    after = server.metrics()

    assert [each[CPU] for each in during] == [before[CPU]] * 3
    used = sum(server.engine.cpu_times()[:2])
    assert 0 < before[CPU] <= after[CPU] <= used + 1e-6
    assert after["tokometer_process_cpu_seconds_total", "engine"] <= used + 1e-6
    server.done(server.complete(max_tokens=1).headers["x-request-id"])  # the log has caught up
    warnings = [line.partition("WARNING")[2] for line in server.lines("Cannot read")]
    assert len(warnings) == len(set(warnings))
    assert after["tokometer_log_lines_dropped_total",] == 0


def test_a_neighbour_on_the_engines_core_shows_as_a_wait_that_outlives_the_engine(server):
    engine = server.engine
    core = {min(os.sched_getaffinity(0))}
    before = server.metrics()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            for pid in (engine.pid, neighbour.pid):
                os.sched_setaffinity(pid, core)
            server.complete(max_tokens=500, ignore_eos=True).raise_for_status()
        finally:
            neighbour.kill()
    starved = server.metrics()
    assert starved[WAIT] > before[WAIT]

    engine.kill()
    wait_for(lambda: server.metrics()["tokometer_model_loads_total",] == 2)
    restarted = server.metrics()
    assert restarted[WAIT] >= starved[WAIT]
    assert restarted[CPU] > starved[CPU]
