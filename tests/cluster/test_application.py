"""A Ray that is already running: joined by the command, and given the example's config file."""

import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest
import yaml
from click.testing import CliRunner

from tests.cluster.support import ENDLESS, engines, outside_addresses, replica_of
from tests.support.devices import ON_CPU
from tests.support.server import Server, serving, stream_payloads, wait_for
from tokometer.cli import main

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Ray's own use of pydantic
    from ray.serve.schema import ServeDeploySchema

    from tokometer.cluster.application import read_settings
    from tokometer.cluster.replica import within_allotment

EXAMPLES = Path(__file__).parents[2] / "examples"
# A process that joins a Ray would otherwise look for this machine's outside address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
HEAD = """
import ray, sys
from tokometer.cluster.local import start_local_ray
start_local_ray(num_cpus=2, log_to_driver=False)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def head():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, text=True, **pipes) as process:
        process.address = process.stdout.readline().strip()
        yield process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_a_config_file_serves_the_apis_and_scales_with_the_load(head, tiny_folder, tmp_path):
    config, port = yaml.safe_load((EXAMPLES / "serve.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    [application] = config["applications"]
    application["args"] |= {"models": [str(tiny_folder)], "replicas": "1:2", "threads": 1}
    hasty = {"upscale_delay_s": 0, "downscale_delay_s": 0, "metrics_interval_s": 0.5, "look_back_period_s": 1}
    scaling = hasty | {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2}
    application["deployments"] = [{"name": "Replica", "autoscaling_config": scaling}]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [
        "-c",
        "from ray.serve.scripts import cli; cli()",
        "run",
        "--address",
        head.address,
        "serve.yaml",
    ]

    def get(path):
        try:
            return response.json() if (response := http.get(path)).is_success else {}
        except httpx.TransportError:
            return {}

    with ExitStack() as stack:
        deployer = stack.enter_context(
            subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=os.environ | LOOPBACK)
        )
        stack.callback(deployer.send_signal, signal.SIGINT)
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        )
        wait_for(lambda: get("/health") or deployer.poll() is not None)
        reply = http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 5, "stream": True})
        assert stream_payloads(reply.text)[-1]["timings"]["predicted_n"] == 5
        assert len(get("/v1/targets")) == 1

        with ExitStack() as clients:
            [engine] = engines(head.pid)
            engine.suspend()  # the requests then count as load, and leave the cores to the new replica
            clients.callback(engine.resume)
            for _ in range(4):
                request = http.build_request(
                    "POST", "/v1/completions", json=ENDLESS | {"prompt": [1], "stream": True}
                )
                clients.enter_context(closing(http.send(request, stream=True)))
            wait_for(lambda: len(get("/v1/targets")) == 2)
        before = wait_for(lambda: (requests := get("/v1/stats")["requests"])["aborted"] == 4 and requests)
        wait_for(lambda: len(get("/v1/targets")) == 1)
        assert get("/v1/stats")["requests"] == before
        assert outside_addresses(head.pid) == []


def test_the_command_joins_a_cluster_and_takes_its_replicas_away_again(head, tiny_folder):
    arguments = (tiny_folder, "--replicas", 1, "--ray-address", head.address)
    with serving(*arguments, env=ON_CPU | LOOPBACK) as server:
        reply = server.complete(max_tokens=2).json()
        assert [replica_of(server, reply["id"])] == list(server.stats()["replicas"])
        assert (len(engines(head.pid)), engines(server.process.pid)) == (1, [])
        server.process.terminate()
        assert server.wait() == 0
    wait_for(lambda: not engines(head.pid))


def test_cuda_on_a_cluster_without_gpus_is_explained(head, tiny_folder):
    arguments = (tiny_folder, "--ray-address", head.address, "--device", "cuda")
    with Server(*arguments, env=ON_CPU | LOOPBACK) as server:
        assert "ray start --num-gpus" in server.line("Ray has no GPU to give")


@pytest.mark.parametrize(
    ("device", "gpus", "taken"), [("auto", [], "cpu"), ("auto", [1], "auto"), ("cuda", [], "cuda")]
)
def test_a_replica_looks_for_a_gpu_only_if_it_was_given_one_or_told_to(monkeypatch, device, gpus, taken):
    monkeypatch.setattr("ray.get_gpu_ids", lambda: gpus)
    assert within_allotment(read_settings({"device": device})).engine.device == taken


def test_the_kuberay_example_holds_a_valid_serve_config():
    text = yaml.safe_load((EXAMPLES / "kuberay.yaml").read_text())["spec"]["serveConfigV2"]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    settings = read_settings(application.args)
    assert (settings.replicas, settings.engine.threads, settings.engine.quantize) == ((2, 8), 4, "int8")


def test_the_kuberay_example_has_the_operator_hand_out_the_token_that_our_ray_needs(tmp_path):
    question = "from ray._private.authentication.authentication_token_setup import *\n"
    question += "ensure_token_if_auth_enabled(create_token_if_missing=False)"  # as `ray start` does

    def starts(**variables):
        environment = {"HOME": str(tmp_path), **variables}
        return not subprocess.run(
            [sys.executable, "-c", question], env=environment, capture_output=True
        ).returncode

    cluster = yaml.safe_load((EXAMPLES / "kuberay.yaml").read_text())["spec"]["rayClusterConfig"]
    assert cluster["rayVersion"] == importlib.metadata.version("ray")
    assert cluster["authOptions"] == {"mode": "token"}
    assert not starts()
    assert starts(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="from-the-secret")  # what KubeRay then sets


def test_the_builder_ignores_the_link_to_a_kubernetes_service(monkeypatch):
    monkeypatch.setenv("TOKOMETER_PORT", "tcp://127.0.0.11:80")
    assert read_settings({"threads": 3}).engine.threads == 3


def test_the_builders_arguments_overrule_its_config_file(tmp_path):
    path = tmp_path / "tokometer.toml"
    path.write_text('max-batch = 3\n[[models]]\nname = "a/b"\ncontext = 9\naliases = ["old"]')
    settings = read_settings({"config": str(path), "context": 20, "alias": "new"})
    engine = settings.engine_of("a/b")
    assert (engine.max_batch, engine.context, settings.of("a/b").aliases) == (3, 20, ("new",))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"quantise": "int8"}, "quantise is not"),
        ({"port": 1}, "port is not"),
        ({"max-batch": 0}, "max-batch"),
        ({"models": [{"name": "a/b"}]}, "models takes no mapping"),
        ({"config": 5}, "config should be a path"),
    ],
)
def test_the_builder_checks_its_arguments(arguments, said):
    with pytest.raises(ValueError, match=said):
        read_settings(arguments)


@pytest.mark.parametrize("replicas", ["0", "3:2", "0:2", "1:", "two"])
def test_replicas_takes_a_count_or_a_range(replicas):
    result = CliRunner().invoke(main, ["serve", "--replicas", replicas])
    assert (result.exit_code, "Invalid value for '--replicas'" in result.stderr) == (2, True)
