"""Two real replicas on a local Ray, watched by a real Prometheus. The tests share them, and run in order."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.cluster.support import ENDLESS, engines, outside_addresses, replica_of
from tests.monitoring.boards import PANELS, queries
from tests.monitoring.prometheus import scraping
from tests.support.apis import PATHS, ask, error_message, request_body
from tests.support.devices import ON_CPU
from tests.support.history import entries_of, select
from tests.support.server import Server, gone, parse_done, serving, stream_payloads, wait_for

KEY = "the-secret"  # serves as the monitoring token too
# In an engine, PyTorch tells our code of a GPU that Ray does not know.
ANOTHERS_GPU = """
import sys
from pathlib import Path

def is_available():
    is_ours = sys._getframe(1).f_globals["__name__"].startswith("tokometer")
    if is_ours:
        Path(__file__).with_name("asked").touch()
    return is_ours

if "tokometer.engine.process" in sys.orig_argv:
    import torch
    torch.version.cuda = "13.0"
    torch.cuda.is_available = is_available
    Path(__file__).with_name("offered").touch()
"""


@pytest.fixture(scope="module")
def gpu_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    (folder / "sitecustomize.py").write_text(ANOTHERS_GPU)
    return folder


@pytest.fixture(scope="module")
def server(tiny_folder, gpu_folder):
    arguments = ("--replicas", 2, "--device", "auto", "--api-key", KEY, "--monitoring-token", KEY)
    variables = ON_CPU | {"PYTHONPATH": str(gpu_folder), "CUDA_VISIBLE_DEVICES": ""}
    with serving(tiny_folder, *arguments, env=variables) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with scraping(tmp_path_factory.mktemp("prometheus"), server.port, KEY, "replicas.yml") as prometheus:
        yield prometheus


def running(server):
    return {name: figures["requests"]["running"] for name, figures in server.stats()["replicas"].items()}


def discovered(prometheus):
    active = prometheus.get("targets")["activeTargets"]
    return {target["labels"]["instance"] for target in active if target["health"] == "up"}


def spread(send):
    """Requests that overlap. Ray's count of a queue can be one too high, so single ones may all avoid it."""
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(send, range(40)))


def endless(server, first_token):
    body = ENDLESS | {"prompt": [first_token], "stream": True}
    return server.connection("/v1/completions", body, f"Authorization: Bearer {KEY}\r\n")


def test_both_are_discovered_and_their_counters_sum_to_what_clients_received(server, prometheus):
    wait_for(lambda: discovered(prometheus) == set(running(server)))
    assert len(discovered(prometheus)) == 2
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda n: server.complete(f"Story {n}", max_tokens=20 + n).json(), range(24)))
    totals = server.stats()["requests"]
    prometheus.scraped()
    for counter in ("prompt_tokens", "completion_tokens"):
        received = sum(reply["usage"][counter] for reply in replies)
        assert prometheus.value(f"sum(tokometer_{counter}_total)") == totals[f"{counter}_total"] == received
    assert prometheus.value('sum(tokometer_requests_total{outcome="completed"})') == len(replies)
    assert {replica_of(server, reply["id"]) for reply in replies} == discovered(prometheus)

    for panel in (name for name in PANELS if name.endswith("by replica")):
        assert {each["metric"]["instance"] for each in prometheus.query(*queries(panel))} == set(
            running(server)
        )
    assert prometheus.value(*queries("overview: Status")) == 2
    assert "/v1/targets" in server.http.get("/metrics").json()["error"]["message"]


def test_replicas_that_were_given_no_gpu_do_not_look_for_one(server, gpu_folder):
    assert server.complete(max_tokens=2).json()["usage"]["completion_tokens"] == 2
    assert (gpu_folder / "offered").exists()
    assert not (gpu_folder / "asked").exists()


def test_nothing_listens_or_connects_beyond_loopback(server):
    assert outside_addresses(server.process.pid) == []
    commands = [" ".join(child.cmdline()) for child in psutil.Process(server.process.pid).children(True)]
    assert not [command for command in commands if "dashboard/dashboard.py" in command]


def test_a_replicas_port_serves_only_monitoring_and_wants_the_token(server):
    with httpx.Client(trust_env=False) as http:
        assert http.get(f"{server.url}/v1/targets").status_code == 401
        [address] = server.http.get("/v1/targets").json()[0]["targets"]
        assert http.get(f"http://{address}/metrics").status_code == 401
        assert http.post(f"http://{address}/v1/completions", headers=server.http.headers).status_code == 404


@pytest.mark.parametrize("path", PATHS)
def test_each_api_answers_streams_and_refuses_as_on_one_machine(server, tiny_folder, path):
    whole, streamed = (ask(server, path, "Hello", 24, stream) for stream in (False, True))
    assert whole.text == streamed.text != ""
    for answer in (whole, streamed):
        assert server.done(answer.id)["generated"] == answer.timings["predicted_n"]
        assert server.http.get(f"/v1/requests/{answer.id}").json()["replica"] == replica_of(server, answer.id)

    refused = server.post(path, {"Authorization": "Bearer wrong"}, **request_body(path, "Hello", 2, False))
    assert (refused.status_code, "API key" in error_message(path, refused.json())) == (401, True)
    labels = server.line(f"id {refused.headers['x-request-id']}").partition(", replica ")[2]
    assert labels in [f"{replica}, model {tiny_folder}" for replica in running(server)]


def test_the_other_routes_are_forwarded(server, tiny_folder):
    assert server.http.get("/v1/models").json()["data"][0]["id"] == str(tiny_folder)
    assert server.post("/tokenize", prompt="four").json()["count"] == 4
    assert server.http.get("/nowhere").json()["error"]["code"] == "not_found"
    assert "Tokometer" in server.http.get("/", headers={"Accept": "text/html"}).text


def test_each_turn_of_a_conversation_finds_its_prefix(server):
    for number in range(6):
        messages, lines = [], []
        for _ in range(3):
            messages.append(
                {"role": "user", "content": f"{number} is the topic that we shall discuss at length"}
            )
            reply = server.chat(messages, max_tokens=2).json()
            messages.append({"role": "assistant", "content": "Quite so"})
            lines.append((replica_of(server, reply["id"]), reply["timings"]["cache_n"]))
        assert len({replica for replica, _ in lines}) == 1
        assert 32 < lines[1][1] < lines[2][1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_found_and_so_is_its_prefix(server, stream):
    topic = f"Whether it is {stream} is the topic that we shall discuss at length"
    first = ask(server, "/v1/responses", topic, 2, stream)
    second = ask(server, "/v1/responses", "Go on", 2, stream, previous_response_id=first.id)
    assert replica_of(server, second.id) == replica_of(server, first.id)
    assert second.timings["cache_n"] >= 64

    stored = server.http.get(f"/v1/responses/{first.id}").json()
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    referring = ask(server, "/v1/responses", [{"content": topic}, reference, {"content": "Go on"}], 2, stream)
    assert server.done(referring.id)["prompt"] == server.done(second.id)["prompt"]

    assert server.http.delete(f"/responses/{first.id}").json()["deleted"]
    refused = server.post("/v1/responses", input="And?", previous_response_id=second.id)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "previous_response_not_found")


def test_a_stored_response_is_found_on_any_replica(server):
    """Other instructions make it another conversation, which the router may send anywhere."""
    first = ask(server, "/v1/responses", "Remember this", 2)
    answers = spread(
        lambda n: ask(
            server, "/v1/responses", "Go on", 2, previous_response_id=first.id, instructions=f"{n:02}"
        )
    )
    assert {replica_of(server, answer.id) for answer in answers} == set(running(server))
    assert len({server.done(answer.id)["prompt"] for answer in answers}) == 1


def test_a_stream_arrives_while_it_runs_and_a_hang_up_aborts_it(server):
    for stream in (True, False):
        aborted = server.idle()["requests"]["aborted"]
        body, key = ENDLESS | {"prompt": [1], "stream": stream}, f"Authorization: Bearer {KEY}\r\n"
        with server.connection("/v1/completions", body, key) as client:
            received = b""
            while stream and received.count(b"data: ") < 3:
                received += client.recv(4096)
            wait_for(lambda: server.requests("running") == 1)
        assert server.idle()["requests"]["aborted"] == aborted + 1
    wait_for(lambda: len(server.lines("finish aborted")) == 2)
    assert server.requests("failed") == 0


def test_a_stop_unloads_the_model_on_every_replica_and_requests_bring_it_back(server):
    assert server.post("/api/generate", keep_alive=0).json()["done_reason"] == "unload"
    wait_for(lambda: not engines(server.process.pid))
    assert server.http.get("/health").status_code == 200

    def requests_have_reached_both():
        responses = spread(lambda number: server.complete(f"Tale {number}", max_tokens=1))
        assert {response.status_code for response in responses} == {200}
        return len(engines(server.process.pid)) == 2

    wait_for(requests_have_reached_both)


def test_killing_one_fails_only_its_requests_and_brings_another(server, prometheus):
    # A new conversation may go to either replica, so find one that lives on each.
    ids = spread(lambda token: server.complete([token], max_tokens=1).json()["id"])
    homes = {replica_of(server, id): token for token, id in enumerate(ids)}
    (_, lucky), (victim, unlucky) = homes.items()
    with ThreadPoolExecutor() as pool, ExitStack() as survivor:
        survivor.enter_context(endless(server, lucky))
        doomed = [pool.submit(server.complete, [unlucky], **ENDLESS, stream=True)]
        wait_for(lambda: list(running(server).values()) == [1, 1])
        doomed.append(pool.submit(server.complete, [unlucky], **ENDLESS))
        wait_for(lambda: running(server)[victim] == 2)
        before, [process] = (
            server.stats(),
            [e.parent() for e in engines(server.process.pid) if serves(server, e, victim)],
        )
        process.kill()

        for response, status in zip((future.result() for future in doomed), (200, 500), strict=True):
            assert response.status_code == status
            assert stream_payloads(response.text)[-1]["error"]["code"] == "replica_failed"
            assert server.done(response.headers["x-request-id"])["finish"] == "failed"
            assert replica_of(server, response.headers["x-request-id"]) == victim
        assert server.complete([unlucky], max_tokens=2).status_code == 200
        after = wait_for(lambda: victim not in (stats := server.stats())["replicas"] and stats)
        assert (after["instance_id"], after["requests"]["running"]) == (before["instance_id"], 1)
        assert after["requests"]["failed"] == before["requests"]["failed"] + 2
        assert all(
            after["requests"][key] >= value for key, value in before["requests"].items() if "total" in key
        )
    wait_for(lambda: len(running(server)) == 2 and discovered(prometheus) == set(running(server)))
    wait_for(lambda: len(engines(server.process.pid)) == 2)


def serves(server, engine, replica):
    [target] = [
        each for each in server.http.get("/v1/targets").json() if each["labels"]["instance"] == replica
    ]
    port = int(target["targets"][0].rpartition(":")[2])
    return any(connection.laddr.port == port for connection in engine.parent().net_connections())


def test_each_request_has_one_line_and_the_lines_sum_to_the_counters(server):
    totals = server.idle()["requests"]
    ended = sum(totals[key] for key in ("completed", "aborted", "failed", "refused"))
    wait_for(lambda: len(server.lines("Request ")) >= ended)
    ids = [re.search(r"id ([^,]+)", line)[1] for line in server.lines("Request ")]
    assert len(set(ids)) == len(ids) == ended
    done = [parse_done(line) for line in server.lines("Request done")]
    assert sum(line["generated"] for line in done) == totals["completion_tokens_total"]
    assert [line for line in server.log if not re.match(r"\S+Z (INFO|WARNING) |.*auth_token", line)] == []


def test_the_history_has_each_request_once_and_sums_to_the_counters(server):
    totals = server.idle()["requests"]
    ended = sum(totals[key] for key in ("completed", "aborted", "failed", "refused"))
    sampled = "SELECT sum(completion_tokens) FROM samples WHERE width = 60"
    wait_for(lambda: select(server.history_path, sampled) == [(totals["completion_tokens_total"],)])
    entries = wait_for(lambda: len(found := entries_of(server.history_path)) == ended and found)
    assert sum(each.get("completion_tokens", 0) for each in entries) == totals["completion_tokens_total"]
    assert "failed" in {entry["outcome"] for entry in entries}  # with its replica
    for entry in entries:
        assert sum(entry["causes"].values()) == pytest.approx(entry["seconds"], abs=1e-5)
    [row] = server.http.get("/v1/history/report", params={"by": "setup"}).json()["rows"]
    assert row["completion_tokens"] == totals["completion_tokens_total"]


def test_a_request_in_flight_is_found_on_its_replica(server):
    headers = f"Authorization: Bearer {KEY}\r\nX-Request-Id: mine\r\n"
    with server.connection("/v1/completions", ENDLESS | {"prompt": [1]}, headers):
        wait_for(lambda: server.requests("running") == 1)
        found = server.http.get("/v1/requests/mine").json()
        assert (found["outcome"], found["replica"] in running(server)) == ("in_flight", True)
    wait_for(lambda: server.http.get("/v1/requests/mine").json()["outcome"] == "aborted")


def test_sigterm_lets_a_request_finish_and_leaves_no_process(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    with ThreadPoolExecutor() as pool, ExitStack() as paused:
        for engine in engines(server.process.pid):
            engine.suspend()
            paused.callback(engine.resume)
        last = pool.submit(server.complete, max_tokens=5, ignore_eos=True)
        wait_for(lambda: server.requests("active") == 1)
        server.process.send_signal(signal.SIGTERM)
        server.line("Shutting down")
        assert server.complete().status_code == 503
    assert last.result().json()["usage"]["completion_tokens"] == 5
    assert server.wait() == 0
    wait_for(lambda: all(map(gone, family)))


def test_a_replica_that_cannot_start_says_why(tmp_path):
    with Server(tmp_path, "--replicas", 1, env=ON_CPU) as server:
        assert server.wait() == 1
        assert server.line("Cannot start").endswith("to serve a GGUF file, give its own path")
