"""Causes and the history, on a real server and through its commands."""

import csv
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest
from click.testing import CliRunner
from transformers import AutoConfig
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.checkpoints import byte_tokenizer, random_model, save
from tests.support.devices import ON_CPU
from tests.support.history import entries_of, select
from tests.support.multimodal import FIRST_IMAGE_TOKEN, TINY_TOWER, Multimodal, data_url, picture, template
from tests.support.server import engine_paused, serving, wait_for
from tokometer.cli import main
from tokometer_exporter.causes import CAUSES
from tokometer_exporter.explanation import WORDS

SLOTS = 40
SMALL_CONTEXT = 4096
LONG_SECONDS = 1.5  # against the milliseconds that a tiny model takes for a short request
SECRETS = ("sk-secret-key", "secret-token", "secret-id", "secret-agent", "secret prompt")
KEY = {"Authorization": f"Bearer {SECRETS[0]}"}
TOKEN = {"Authorization": f"Bearer {SECRETS[1]}"}
ENDLESS_STREAM = {
    "model": "./small",
    "prompt": [1],
    "logit_bias": {"7": 100},
    "max_tokens": 4000,
    "stream": True,
}
CONFIG = f"""
max-batch = {SLOTS}
prefill-chunk = 8
speculate = "off"
api-key = "{SECRETS[0]}"
monitoring-token = "{SECRETS[1]}"
history = "state/history.db"

[[models]]
name = "./large"

[[models]]
name = "./small"
context = {SMALL_CONTEXT}
kv-cache-tokens = {SMALL_CONTEXT}

[[models]]
name = "./seeing"
"""


def save_slow_seer(folder):
    """Each tile has 4,096 patches and becomes four tokens, so encoding takes far longer than prefill."""
    config = AutoConfig.for_model(
        "idefics3",
        text_config=random_model(max_position_embeddings=SMALL_CONTEXT).config.to_dict(),
        vision_config=TINY_TOWER | {"image_size": 256, "patch_size": 4},
        scale_factor=32,
        image_token_id=FIRST_IMAGE_TOKEN,
        pad_token_id=0,
    )
    special = ["<image>", "<fake_token_around_image>", "<end_of_utterance>"]
    tiles = Idefics3ImageProcessorPil(size={"longest_edge": 256}, max_image_size={"longest_edge": 256})
    Multimodal(folder, config, byte_tokenizer(template("<image>"), special=special), tiles)


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("history")
    # The gaps between steps are booked as a request's own, and on a busy machine they outlast a tiny step.
    save(random_model(intermediate_size=32768, max_position_embeddings=65536), folder / "large")
    (folder / "small").symlink_to(tiny_folder)
    save_slow_seer(folder / "seeing")
    (folder / "tokometer.toml").write_text(CONFIG)
    return folder / "tokometer.toml"


@pytest.fixture(scope="module")
def server(config):
    with serving("--config", config, env=ON_CPU) as server:
        server.numbers = count()
        yield server


def body(server, model="./large", prompt=4, max_tokens=1):
    """No two prompts begin alike, so none is cached. No reply ends early, or meets the NaN token."""
    number = next(server.numbers)
    tokens = [number % 250, number // 250, *[7] * (prompt - 2)]
    return {"model": model, "prompt": tokens, "max_tokens": max_tokens, "logit_bias": {"7": 100}}


def ask(server, **sizes):
    return server.post("/v1/completions", KEY, **body(server, **sizes)).raise_for_status().json()["id"]


def read(server, path):
    return server.http.get(path, headers=TOKEN).raise_for_status().json()


def active(server, state="active"):
    return read(server, "/v1/stats")["requests"][state]


@contextmanager
def streams(server, number, own_id="", **sizes):
    """Requests that run until the block ends."""
    before = active(server, "running")
    headers = f"Authorization: {KEY['Authorization']}\r\nX-Request-Id: {own_id}\r\n"
    with ExitStack() as stack:
        for _ in range(number):
            request = body(server, **{"max_tokens": 60000} | sizes)
            stack.enter_context(server.connection("/v1/completions", request, headers))
        wait_for(lambda: active(server, "running") == before + number)
        yield


def command(*arguments, **environment):
    return CliRunner().invoke(
        main, [*map(str, arguments)], env={"TOKOMETER_MONITORING_TOKEN": SECRETS[1]} | environment
    )


def preparing(server):
    def slow_upload():
        time.sleep(LONG_SECONDS)
        yield json.dumps(body(server)).encode()

    return server.http.post("/v1/completions", content=slow_upload(), headers=KEY).json()["id"]


def model_load(server):
    server.post("/api/generate", KEY, model="./small", keep_alive=0)
    wait_for(lambda: not read(server, "/v1/stats")["models"]["./small"]["loaded"])
    return ask(server, model="./small")


def waiting(server):
    with ThreadPoolExecutor() as pool:
        with streams(server, SLOTS):
            asked = pool.submit(ask, server)
            wait_for(lambda: active(server, "waiting"))
            time.sleep(LONG_SECONDS)
        return asked.result()


def own_prefill(server):
    return ask(server, prompt=2000)


def own_decode(server):
    return ask(server, max_tokens=300)


def others_prefill(server):
    """Each of its tokens shares a step with 8 of the long prompt's."""
    with streams(server, 1, prompt=60000, max_tokens=1):
        return ask(server, max_tokens=300)


def others_decode(server):
    with streams(server, SLOTS - 1):
        return ask(server, prompt=800)


def other_models(server):
    """The other model's step does not end, so this one waits until that is passed over."""
    ask(server, model="./small")
    with streams(server, 1), engine_paused(server):
        return ask(server, model="./small")


def preempted(server):
    """The older request grows into its pages just before it would end, and holds them to its own end."""
    with ThreadPoolExecutor() as pool:
        ask(server, model="./small")
        small = server.engines()[-1]
        small.suspend()
        older = pool.submit(ask, server, model="./small", prompt=40, max_tokens=SMALL_CONTEXT - 40)
        wait_for(lambda: active(server) == 1)
        younger = pool.submit(ask, server, model="./small", prompt=3000, max_tokens=500)
        wait_for(lambda: active(server) == 2)
        small.resume()
        older.result()
        return younger.result()


def unfinished_step(server):
    """The engine hangs and then dies. It is the second model's, which no later test needs."""
    ask(server, model="./small")
    small = server.engines()[-1]
    with server.http.stream("POST", "/v1/completions", headers=KEY, json=ENDLESS_STREAM) as response:
        lines = response.iter_lines()
        next(lines)
        small.suspend()
        request_id = response.headers["x-request-id"]
        so_far = read(server, f"/v1/requests/{request_id}")["seconds"]
        time.sleep(so_far + LONG_SECONDS)
        small.kill()
        assert "engine_failed" in "".join(lines)
    return request_id


def looking_at(seeds):
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture(64, 64, seed))}} for seed in seeds]
    return {"model": "./seeing", "messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def own_images(server):
    ask(server, model="./seeing")
    return server.post("/v1/chat/completions", KEY, **looking_at([0])).raise_for_status().json()["id"]


def others_images(server):
    """It waits for one slice to end, and then decodes beside a dozen of the other's pictures."""
    ask(server, model="./seeing")
    headers = f"Authorization: {KEY['Authorization']}\r\n"
    with server.connection("/v1/chat/completions", looking_at(range(1, 33)), headers):
        wait_for(lambda: active(server, "running"))
        request_id = ask(server, model="./seeing", max_tokens=30)
    wait_for(lambda: not active(server))  # the other is dropped only when its slice ends
    return request_id


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_that_is_brought_about_is_named_first(server, cause):
    wait_for(lambda: not active(server))
    request_id = globals()[cause](server)
    causes = read(server, f"/v1/requests/{request_id}")["causes"]
    assert max(causes, key=causes.get) == cause, causes
    told = command("explain", request_id, server.url).output
    assert told.split("%) ")[1].startswith(WORDS[cause])


def test_a_request_in_flight_is_explained_by_the_clients_own_id(server):
    with streams(server, 1, own_id="mine"):
        assert "It is in flight" in command("explain", "mine", server.url).output
    wait_for(lambda: "Its client left" in command("explain", "mine", server.url).output)


def test_the_history_wants_the_monitoring_token(server):
    for path in ("/v1/history", "/v1/history/series", "/v1/history/report"):
        assert server.http.get(path, headers=KEY).status_code == 401
    result = command("report", server.url, TOKOMETER_MONITORING_TOKEN="")
    assert (result.exit_code, "give the right --monitoring-token" in result.output) == (1, True)


def test_the_history_holds_all_that_was_counted_after_a_kill_and_a_restart(server, config):
    """This ends the shared server, so it comes last."""
    path = config.parent / "state" / "history.db"
    headers = KEY | {"X-Request-Id": SECRETS[2], "User-Agent": SECRETS[3]}
    server.post("/v1/completions", headers, model="./large", prompt=SECRETS[4], max_tokens=5)
    server.post("/v1/completions", headers, model=SECRETS[4], prompt=SECRETS[4])
    wait_for(lambda: not active(server))
    counted = read(server, "/v1/stats")["requests"]
    listed = read(server, "/v1/requests")["entries"]
    page = server.http.get("/metrics", headers=TOKEN).text
    by_cause = [
        float(line.split()[-1]) for line in page.splitlines() if line.startswith("tokometer_request_cause")
    ]
    assert "tokometer_history_up 1.0" in page
    assert sum(by_cause) == pytest.approx(sum(each["seconds"] for each in listed if "finish" in each))
    for entry in listed:
        assert sum(entry["causes"].values()) == pytest.approx(entry["seconds"], abs=1e-5)

    sampled = "SELECT sum(completion_tokens) FROM samples WHERE width = 1"
    wait_for(lambda: select(path, sampled) == [(counted["completion_tokens_total"],)])
    wait_for(lambda: len(entries_of(path)) == len(listed))
    server.process.kill()
    server.wait()
    stored = b"".join(file.read_bytes() for file in path.parent.iterdir())
    assert [secret for secret in SECRETS if secret.encode() in stored] == []

    with serving("--config", config, "--max-batch", 2, env=ON_CPU) as second:
        second.numbers = count()
        assert read(second, "/v1/requests")["entries"] == []
        assert read(second, f"/v1/requests/{SECRETS[2]}")["code"] == "model_not_found"
        assert len(read(second, "/v1/history/series?last=3600")["servers"]) == 2
        last = ask(second, max_tokens=7)
        second.process.terminate()  # at once: the last request is written on the way out
        assert second.wait() == 0

    *earlier, newest = entries_of(path, order="oldest")
    assert newest["id"] == last
    assert {each["id"]: each["causes"] for each in earlier} == {each["id"]: each["causes"] for each in listed}
    tokens = counted["completion_tokens_total"] + 7
    assert select(path, sampled) == [(tokens,)]
    rows = list(csv.DictReader(command("report", path, "--by", "setup", "--csv").output.splitlines()))
    assert [row["model"] for row in rows] == ["./large", "./large", "./seeing", "./small"]
    assert sum(int(row["completion_tokens"]) for row in rows) == tokens
    assert f"(max_batch {SLOTS} -> 2)" in command("report", path, "--by", "setup").output
