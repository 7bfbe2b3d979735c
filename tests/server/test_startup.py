import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import SMOL
from tests.support.devices import ON_CPU
from tests.support.engines import load
from tests.support.server import Server, starting, wait_for
from tokometer.cli import main
from tokometer.errors import StartupError
from tokometer.models.hub import locate


def refusal(*arguments, **options):
    """The one line that a server says before it gives up."""
    with starting(*arguments, **options) as server:
        assert server.wait() == 1
        [line] = [line for line in server.log if "Listening on" not in line]
    return line.partition(" ERROR Cannot start: ")[2]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def no_network():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(401 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_health_reports_progress_then_a_cached_model_serves_offline(no_network):
    locate(SMOL)
    with Server(
        env=no_network | {"TOKOMETER_MODEL": SMOL, "TOKOMETER_LOG_FORMAT": "json", "TOKOMETER_CONTEXT": "99"}
    ) as server:
        port = json.loads(server.line("Listening"))["message"].rpartition(":")[2]
        assert server.listening().port == int(port)
        early = server.http.get("/health")
        assert (early.status_code, early.json().keys()) == (503, {"status", "progress"})
        assert server.chat().status_code == 503
        assert server.metrics()["tokometer_prompt_tokens_total",] == 0
        wait_for(lambda: 0 < server.http.get("/health").json().get("progress", 1) < 1)
        reply = server.ready().chat().json()
        line = json.loads(server.line(reply["id"]))
        assert (line["prompt_tokens"], line["finish"], line["ctx"]) == (
            reply["usage"]["prompt_tokens"],
            "length",
            99,
        )
        loaded = json.loads(server.line("Loaded"))["message"]
        facts = (f"device {server.device}", "instruction set", "threads", "KV capacity")
        assert all(fact in loaded for fact in facts)
        assert all(map(json.loads, server.log))


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal("--port", port).startswith(
            f"cannot listen on 127.0.0.1:{port}: Address already in use"
        )


@pytest.mark.parametrize(
    ("name", "said"), [("nobody/unknown", "the Hub has no such model"), ("somebody/gated", "is gated")]
)
def test_a_model_that_the_hub_does_not_give(name, said):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        try:
            assert said in refusal(name, env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"})
        finally:
            hub.shutdown()


def test_no_network_and_no_cached_copy(no_network):
    assert "is not in the cache and could not be downloaded" in refusal("nobody/unknown", env=no_network)


def test_truncated_weights(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "model.safetensors is missing, truncated or damaged" in refusal(folder)


def test_a_model_too_large_for_memory(folder):
    size = 1 << 38
    header = json.dumps({"huge": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)  # sparse, so it takes no disk
    assert refusal(folder, env=ON_CPU).startswith("the model needs 275.1 GB of memory")


def test_a_pickle_is_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle files (.bin, .pt) are not read" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "custom", "auto_map": {"AutoConfig": "trap.Config"}}, "custom code"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq are not read"),
        ({"intermediate_size": 64}, r"config\.json implies \(64, 72\)"),
        ({"num_hidden_layers": 3}, "has no tensor"),
    ],
)
def test_a_config_that_cannot_be_served(folder, change, said):
    (folder / "trap.py").write_text("raise SystemExit('this code was run')")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(StartupError, match=said):
        load(folder)


def test_sampling_defaults_come_from_the_checkpoint(folder):
    (folder / "generation_config.json").write_text(
        '{"do_sample": true, "temperature": 0.6, "top_k": 20, "eos_token_id": [3, 4]}'
    )
    checkpoint, _ = load(folder)
    assert (checkpoint.sampling.temperature, checkpoint.sampling.top_k, checkpoint.sampling.top_p) == (
        0.6,
        20,
        1,
    )
    assert checkpoint.stop_tokens == {3, 4, 256}


@pytest.mark.parametrize("command", main.commands)
def test_help_imports_nothing_heavy_and_each_option_has_a_variable(command):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tokometer", command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Usage: tokometer" in shown.stdout
    assert not any(
        f" {module}\n" in shown.stderr for module in ("torch", "transformers", "starlette", "httpx")
    )
    assert all(parameter.envvar.startswith("TOKOMETER_") for parameter in main.commands[command].params)
