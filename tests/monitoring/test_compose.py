"""What can be known of the Compose files and the Dockerfiles without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from starlette.datastructures import Headers

from tests.monitoring.tools import ROOT, RULES, run, tool
from tests.support.other_engines import FreeToken
from tests.support.watching import watching
from tokometer.errors import RequestError
from tokometer.settings import AccessSettings
from tokometer_exporter.access import Access

DOCKERFILE = (ROOT / "Dockerfile").read_text()
WATCHER_DOCKERFILE = (ROOT / "exporter/Dockerfile").read_text()
WATCH_FILE = {"COMPOSE_FILE": "compose.watch.yaml"}
ENGINE_URL = {"TOKOMETER_ENGINE_URL": "http://host.docker.internal:8080"}
STACKS = {"serve": {}, "watch": WATCH_FILE | ENGINE_URL}


def resolve(folder=ROOT, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    arguments = ("--env-file", os.devnull, "config", "--format", "json")
    return json.loads(run("docker-compose", *arguments, cwd=folder, env=environment))["services"]


@pytest.fixture(scope="module")
def stacks():
    return {name: resolve(**variables) for name, variables in STACKS.items()}


@pytest.fixture(params=STACKS)
def services(stacks, request):
    return stacks[request.param]


def on_the_host(service, path):
    """The file that a container sees at this path."""
    [mount] = [
        m for m in service["volumes"] if m["type"] == "bind" and Path(path).is_relative_to(m["target"])
    ]
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def volumes_of(service):
    return {mount["source"]: mount["target"] for mount in service["volumes"] if mount["type"] == "volume"}


def data_source(services):
    provisioned = on_the_host(services["grafana"], "/etc/grafana/provisioning/datasources/prometheus.yml")
    [source] = yaml.safe_load(provisioned.read_text())["datasources"]
    return source


def copied_by(dockerfile):
    return {path for line in re.findall(r"^COPY (?!--)(.+) \S+$", dockerfile, re.M) for path in line.split()}


def let_in_by(ignore_file):
    return set(re.findall(r"^!(.+)$", (ROOT / ignore_file).read_text(), re.M))


def test_ports_are_published_on_loopback_only(services):
    assert [port["host_ip"] for service in services.values() for port in service["ports"]] == [
        "127.0.0.1"
    ] * 3


def test_images_are_pinned(services):
    for name in ("prometheus", "grafana"):
        assert re.fullmatch(r".+:v?\d+\.\d+\.\d+", services[name]["image"])


def test_each_mounted_path_exists_and_is_read_only(services):
    mounts = [
        mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"
    ]
    assert mounts
    for mount in mounts:
        assert Path(mount["source"]).exists()
        assert mount["read_only"]


def test_each_path_that_a_container_is_told_of_is_mounted(services):
    grafana, prometheus = services["grafana"], services["prometheus"]
    flags = dict(flag.split("=") for flag in prometheus["command"])
    assert on_the_host(prometheus, flags["--config.file"]) == RULES / "prometheus.yml"

    home = on_the_host(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert json.loads(home.read_text())["uid"] == "tokometer-overview"
    provisioned = on_the_host(grafana, "/etc/grafana/provisioning/dashboards/tokometer.yml")
    [provider] = yaml.safe_load(provisioned.read_text())["providers"]
    assert on_the_host(grafana, provider["options"]["path"]) == home.parent


def test_the_services_find_each_other(services):
    def address(name):
        return f"{name}:{services[name]['ports'][0]['target']}"

    [job] = yaml.safe_load((RULES / "prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address("tokometer")]}]
    assert data_source(services)["url"] == f"http://{address('prometheus')}"
    assert address("tokometer").endswith(f":{services['tokometer']['environment']['TOKOMETER_PORT']}")


def test_the_data_sources_differ_only_in_that_exemplars_link_to_the_published_port(stacks):
    sources = []
    for services in stacks.values():
        text = json.dumps(data_source(services))
        link = f"localhost:{services['tokometer']['ports'][0]['published']}/v1/requests"
        assert link in text
        sources.append(text.replace(link, ""))
    assert len(set(sources)) == 1


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("more", [[], ["llm.example"]])
def test_the_host_check_is_on_and_lets_prometheus_in(stack, more):
    server = resolve(**STACKS[stack], TOKOMETER_ALLOW_HOST=",".join(more))["tokometer"]
    names = server["environment"]["TOKOMETER_ALLOW_HOST"]
    access = Access(AccessSettings(allow_host=tuple(names.split(","))), on_loopback=False)
    for host in ("tokometer:8000", "localhost:8000", *more):
        access.check_browser(Headers({"host": host}))
    with pytest.raises(RequestError):
        access.check_browser(Headers({"host": "rebound.example"}))


def test_the_override_gives_the_server_a_gpu_and_a_cuda_build(stacks):
    server = resolve(COMPOSE_FILE="compose.yaml:compose.gpu.yaml")["tokometer"]
    [device] = server["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    [(argument, backend)] = server["build"]["args"].items()
    assert (f"ARG {argument}=cpu" in DOCKERFILE, backend[:2]) == (True, "cu")
    assert server["environment"].items() > stacks["serve"]["tokometer"]["environment"].items()
    assert Path(server["environment"]["TRITON_CACHE_DIR"]).is_relative_to(volumes_of(server)["models"])


def test_the_image_copies_what_exists_and_all_that_the_wheel_needs():
    copied = copied_by(DOCKERFILE)
    assert all((ROOT / path).exists() for path in copied)
    assert copied == let_in_by(".dockerignore")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    build = project["tool"]["scikit-build"]
    for needed in (project["project"]["readme"], build["cmake"]["source-dir"], *build["wheel"]["packages"]):
        assert any(Path(needed).is_relative_to(path) for path in copied), needed


@pytest.mark.parametrize(
    ("stack", "kept"),
    [("serve", {"models": "HF_HOME", "history": "XDG_STATE_HOME"}), ("watch", {"history": "XDG_STATE_HOME"})],
)
def test_the_image_is_not_root_and_keeps_its_files_in_volumes_that_it_owns(stacks, stack, kept):
    server = stacks[stack]["tokometer"]
    dockerfile = Path(server["build"]["context"], server["build"]["dockerfile"]).read_text()
    volumes = volumes_of(server)
    assert volumes == {
        name: re.search(rf"{variable}=(\S+)", dockerfile)[1] for name, variable in kept.items()
    }
    user = re.search(r"^USER (\d+)$", dockerfile, re.M)[1]
    assert int(user) > 0
    owned = re.search(rf"useradd --uid {user} .*?(\w+) && install --directory --owner \1 (.+)", dockerfile)[2]
    declared = re.search(r"^VOLUME (.+)$", dockerfile, re.M)[1]
    assert set(owned.split()) == set(declared.split()) == set(volumes.values())


def test_traces_are_off_until_the_env_file_asks_for_them(tmp_path):
    def otel_variables():
        environment = resolve(tmp_path)["tokometer"]["environment"]
        return {name: value for name, value in environment.items() if name.startswith("OTEL_")}

    shutil.copy(ROOT / "compose.yaml", tmp_path)
    assert otel_variables() == {}
    wanted = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318", "OTEL_RESOURCE_ATTRIBUTES": "a=b,c=d"}
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in wanted.items()))
    assert otel_variables() == wanted


def test_the_watchers_image_copies_the_exporter_and_nothing_of_the_server():
    copied = copied_by(WATCHER_DOCKERFILE)
    assert copied == {"constraints.txt", "exporter/pyproject.toml", "exporter/tokometer_exporter"}
    assert copied == let_in_by("exporter/Dockerfile.dockerignore")
    project = tomllib.loads((ROOT / "exporter/pyproject.toml").read_text())["project"]
    assert not project.keys() & {"readme", "license-files"}, "the image must copy these too"
    [program] = json.loads(re.search(r"^ENTRYPOINT (.+)$", WATCHER_DOCKERFILE, re.M)[1])
    assert program in project["scripts"]


def test_the_watcher_takes_its_settings_from_the_env_file_and_asks_for_a_missing_url(tmp_path):
    def configure():
        command = [tool("docker-compose"), "config", "--format", "json"]
        environment = {"PATH": os.environ["PATH"], **WATCH_FILE}
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)

    for name in ("compose.yaml", "compose.watch.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    refused = configure()
    assert refused.returncode
    assert re.search(r"TOKOMETER_ENGINE_URL.* set it in \.env", refused.stderr)

    wanted = ENGINE_URL | {
        "TOKOMETER_PROXY": "1",
        "TOKOMETER_ENGINE_KEY": "secret",
        "TOKOMETER_SLO_TTFT": "9",
    }
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in wanted.items()))
    watcher = json.loads(configure().stdout)["services"]["tokometer"]
    assert watcher["environment"].items() > wanted.items()
    assert watcher["extra_hosts"] == ["host.docker.internal=host-gateway"]


def test_the_watchers_container_is_healthy_while_the_watcher_runs_though_its_engine_is_down(stacks):
    _, *arguments = json.loads(re.search(r"^ +CMD (.+)$", WATCHER_DOCKERFILE, re.M)[1])

    def is_healthy(port):
        command = [sys.executable, *arguments]
        return not subprocess.run(command, env={"TOKOMETER_PORT": str(port)}, capture_output=True).returncode

    settings = {name: value for name, value in stacks["watch"]["tokometer"]["environment"].items() if value}
    with FreeToken(new=True) as engine:
        here = {"TOKOMETER_ENGINE_URL": engine.url, "TOKOMETER_HOST": "127.0.0.1", "TOKOMETER_PORT": "0"}
        with watching(env=settings | here | {"TOKOMETER_PROXY": "1"}) as watcher:
            assert watcher.stats()["watch"].items() > {"way": "proxy", "up": True}.items()
            assert is_healthy(watcher.port)
            engine.stop()
            watcher.sees_engine(up=False)
            assert is_healthy(watcher.port)
    assert not is_healthy(watcher.port)
