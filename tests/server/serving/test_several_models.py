"""One server with three models, and memory for two."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.support.apis import CHAT_PATHS, PATHS, ask, error_message, request_body
from tests.support.checkpoints import HYBRID, random_model, save, save_scripted
from tests.support.devices import ON_CPU
from tests.support.server import serving, starting, wait_for
from tokometer.cli import main

NAMES = ["ant", "bee", "cat", "damaged"]
CONTEXTS = {"ant": 65536, "bee": 60000, "cat": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("ant", "damaged"):
        save(random_model(max_position_embeddings=CONTEXTS.get(name, 512)), folder / name)
    save(random_model("qwen3_5_text", **HYBRID, max_position_embeddings=CONTEXTS["bee"]), folder / "bee")
    save_scripted(folder / "cat", ["\n", "<think>", "</think>", "Miaow", "<|end|>"])
    (folder / "damaged/model.safetensors").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(*NAMES, "--memory", "700MB", cwd=folder, env=ON_CPU) as server:
        server.at_start = SimpleNamespace(loaded=loaded(server), listed=server.http.get("/v1/models").json())
        yield server


def loaded(server):
    return {name for name, figures in server.stats()["models"].items() if figures["loaded"]}


def requests(server, name, key):
    return server.stats()["models"][name]["requests"][key]


def use(server, *names):
    """Returns the last log line's fields."""
    responses = [server.complete(model=name, max_tokens=2).raise_for_status() for name in names]
    return server.done(responses[-1].headers["x-request-id"])


def endless(server, name):
    body = {"model": name, "prompt": [1, 2, 3], "max_tokens": 59000, "ignore_eos": True}
    return server.connection("/v1/completions", body)


def test_only_the_first_model_loads_at_start_and_all_are_listed(server):
    assert server.at_start.loaded == {"ant"}
    listed = {entry["id"]: entry["max_model_len"] for entry in server.at_start.listed["data"]}
    assert listed == CONTEXTS | {"damaged": 512}
    assert [entry["name"] for entry in server.http.get("/api/tags").json()["models"]] == NAMES
    assert {entry["name"] for entry in server.http.get("/api/ps").json()["models"]} == loaded(server)
    assert server.http.get("/v1/models/bee").json()["id"] == "bee"


def test_an_unknown_name_gets_the_list_and_never_becomes_a_label(server):
    before = server.by_model("requests_total", outcome="refused")
    for path in [*PATHS, "/tokenize", "/detokenize", "/api/show", "/v1/messages/count_tokens"]:
        body = request_body(path if path in PATHS else "/v1/messages", "Hi", 2, True, model="dog", tokens=[1])
        response = server.post(path, **body)
        assert response.status_code == 404
        assert error_message(path, response.json()).endswith("ant, bee, cat, damaged")
    assert server.http.get("/v1/models/dog").status_code == 404
    after = server.by_model("requests_total", outcome="refused")
    assert after == before | {"(none)": before["(none)"] + len(PATHS)}
    assert server.requests("refused") == sum(after.values())


def test_a_refusal_for_another_field_names_the_model(server):
    response = server.chat(model="bee:latest", temperature="hot")
    assert server.line(response.headers["x-request-id"]).endswith(", model bee, param temperature")


def test_tokens_are_those_of_the_named_model_and_need_no_load(server):
    before = server.by_model("model_loads_total")
    counts = {name: server.post("/tokenize", model=name, prompt="Miaow").json()["count"] for name in CONTEXTS}
    assert counts == {"ant": 5, "bee": 5, "cat": 1}
    assert f"num_ctx {CONTEXTS['cat']}" == server.post("/api/show", name="cat").json()["parameters"]
    assert server.by_model("model_loads_total") == before


def test_the_least_recently_used_goes_and_its_counters_stay(server):
    use(server, "ant", "bee", "ant")
    before = server.idle()["models"]["bee"]["requests"]
    done = use(server, "cat")
    assert loaded(server) == {"ant", "cat"}
    assert (done["model"], done["ctx"]) == ("cat", CONTEXTS["cat"])
    assert done["queue"] > server.by_model("model_load_seconds")["cat"]

    stats = server.stats()
    assert stats["models"]["bee"]["requests"] == before
    assert stats["models"]["bee"]["kv"]["total_pages"] == 0
    for section, key in [
        ("requests", "completed"),
        ("requests", "decode_tokens_total"),
        ("kv", "total_pages"),
    ]:
        assert stats[section][key] == sum(figures[section][key] for figures in stats["models"].values())
    assert server.by_model("model_loaded") == {"ant": 1, "bee": 0, "cat": 1, "damaged": 0}
    assert server.by_model("engine_ready")["bee"] == 1
    assert server.by_model("engine_restarts_total")["bee"] == 0
    assert 500e6 < sum(server.by_model("model_reserved_bytes").values()) <= 700e6


def test_each_api_and_the_chat_command_route_by_name(server):
    for path in CHAT_PATHS:
        assert ask(server, path, "Hi", model="cat").text == "Miaow"
    assert ask(server, "/api/chat", "Hi", model="cat:latest").text == "Miaow"
    assert server.complete(max_tokens=1).json()["model"] == "ant"
    assert "Miaow" in CliRunner().invoke(main, ["chat", server.url, "--model", "cat"], input="Hi\n").stdout


def test_a_client_may_leave_during_a_load_and_ollama_may_ask_for_one(server):
    use(server, "ant", "cat")
    before = requests(server, "bee", "aborted")
    others = set(server.engines())
    with ExitStack() as load:
        with endless(server, "ant"):
            wait_for(lambda: requests(server, "ant", "running") == 1)  # or bee's request might overtake it
            with endless(server, "bee"):
                [loading] = wait_for(lambda: set(server.engines()) - others)
                loading.suspend()
                load.callback(loading.resume)
                assert requests(server, "bee", "waiting") == requests(server, "ant", "running") == 1
        assert server.idle()["models"]["bee"]["requests"]["aborted"] == before + 1
        assert "bee" not in loaded(server)
    wait_for(lambda: loaded(server) == {"ant", "bee"})

    assert server.post("/api/generate", model="cat").json()["done_reason"] == "load"
    wait_for(lambda: "cat" in loaded(server))


def test_engines_take_turns_so_their_seconds_never_outrun_the_clock(server):
    use(server, "ant", "bee")
    before, started = server.idle(), time.monotonic()

    def decoded(name):
        return (
            requests(server, name, "decode_tokens_total")
            - before["models"][name]["requests"]["decode_tokens_total"]
        )

    with endless(server, "ant"), endless(server, "bee"):
        wait_for(lambda: min(decoded("ant"), decoded("bee")) > 2000)
    seconds = sum(server.idle()["engine"].values()) - sum(before["engine"].values())
    assert 0 < seconds < time.monotonic() - started


def test_a_busy_model_is_never_unloaded_and_cannot_keep_another_out(server):
    use(server, "ant", "bee")
    failed = server.requests("failed")
    with ThreadPoolExecutor() as pool, ExitStack() as ant, ExitStack() as bee:
        for name, client in (("ant", ant), ("bee", bee)):
            client.enter_context(endless(server, name))
            wait_for(lambda name=name: requests(server, name, "running") == 1)
        cat = pool.submit(use, server, "cat")
        server.line("Holding back requests for ant")
        later = pool.submit(use, server, "ant")
        wait_for(lambda: requests(server, "ant", "waiting") == 1)
        assert use(server, "bee")["finish"] != "failed"
        assert (loaded(server), cat.done(), later.done()) == ({"ant", "bee"}, False, False)

        ant.close()
        assert (cat.result()["model"], later.result()["model"]) == ("cat", "ant")
        assert requests(server, "bee", "running") == 1
    assert server.idle()["requests"]["failed"] == failed


def test_only_a_hybrid_model_reports_state_slots(server):
    use(server, "ant", "bee")
    with endless(server, "bee"):
        models = wait_for(lambda: (stats := server.stats())["mamba"]["used_slots"] and stats["models"])
        assert 0 < server.by_model("state_slots_usage_ratio")["bee"] <= 1
    assert (models["bee"]["model"]["attn"], "mamba" in models["ant"]) == ("hybrid_linear", False)
    assert server.idle()["mamba"] == {"used_slots": 0, "total_slots": models["bee"]["mamba"]["total_slots"]}


def test_a_crash_takes_one_model_out_until_it_is_asked_for_again(server):
    use(server, "ant", "bee")
    server.engines()[0].kill()
    [crashed] = wait_for(lambda: {"ant", "bee"} - loaded(server))
    assert use(server, *loaded(server))["finish"] != "failed"
    wait_for(lambda: server.by_model("engine_restarts_total")[crashed] == 1)
    assert use(server, crashed)["model"] == crashed


def test_a_model_that_cannot_load_fails_only_its_own_requests(server):
    use(server, "ant")
    before, response = loaded(server), server.complete(model="damaged")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "load_failed")
    assert "missing, truncated or damaged" in response.json()["error"]["message"]
    assert (loaded(server), server.http.get("/health").status_code) == (before, 200)
    wait_for(lambda: server.by_model("engine_ready")["damaged"] == 1)


def test_every_model_is_read_at_start(folder):
    with starting(env={"TOKOMETER_MODEL": "ant, ./no such folder"}, cwd=folder) as server:
        assert server.wait() == 1
        assert "./no such folder is neither a folder nor a Hub name" in server.line("Cannot start")


@pytest.mark.parametrize("size", ["24", "lots", "0GB", "-1GB"])
def test_memory_takes_a_size(size):
    result = CliRunner().invoke(main, ["serve", "--memory", size])
    assert (result.exit_code, "Invalid value for '--memory'" in result.stderr) == (2, True)
