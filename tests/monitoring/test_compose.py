"""What can be known of compose.yaml and the Dockerfile without a Docker engine."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml
from starlette.datastructures import Headers

from tests.monitoring.tools import ROOT, RULES, run
from tokometer.errors import RequestError
from tokometer.settings import AccessSettings
from tokometer_exporter.access import Access

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def resolve(folder=ROOT, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    arguments = ("--env-file", os.devnull, "config", "--format", "json")
    return json.loads(run("docker-compose", *arguments, cwd=folder, env=environment))["services"]


@pytest.fixture(scope="module")
def services():
    return resolve()


def on_the_host(service, path):
    """The file that a container sees at this path."""
    [mount] = [
        m for m in service["volumes"] if m["type"] == "bind" and Path(path).is_relative_to(m["target"])
    ]
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def volumes_of(service):
    return {mount["source"]: mount["target"] for mount in service["volumes"] if mount["type"] == "volume"}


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
    provisioned = on_the_host(services["grafana"], "/etc/grafana/provisioning/datasources/prometheus.yml")
    assert (
        yaml.safe_load(provisioned.read_text())["datasources"][0]["url"] == f"http://{address('prometheus')}"
    )


@pytest.mark.parametrize("more", [[], ["llm.example"]])
def test_the_host_check_is_on_and_lets_prometheus_in(more):
    names = resolve(TOKOMETER_ALLOW_HOST=",".join(more))["tokometer"]["environment"]["TOKOMETER_ALLOW_HOST"]
    access = Access(AccessSettings(allow_host=tuple(names.split(","))), on_loopback=False)
    for host in ("tokometer:8000", "localhost:8000", *more):
        access.check_browser(Headers({"host": host}))
    with pytest.raises(RequestError):
        access.check_browser(Headers({"host": "rebound.example"}))


def test_the_override_gives_the_server_a_gpu_and_a_cuda_build(services):
    server = resolve(COMPOSE_FILE="compose.yaml:compose.gpu.yaml")["tokometer"]
    [device] = server["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    [(argument, backend)] = server["build"]["args"].items()
    assert (f"ARG {argument}=cpu" in DOCKERFILE, backend[:2]) == (True, "cu")
    assert server["environment"].items() > services["tokometer"]["environment"].items()
    assert Path(server["environment"]["TRITON_CACHE_DIR"]).is_relative_to(volumes_of(server)["models"])


def test_the_image_copies_what_exists_and_all_that_the_wheel_needs():
    copied = {
        path for line in re.findall(r"^COPY (?!--)(.+) \S+$", DOCKERFILE, re.M) for path in line.split()
    }
    assert all((ROOT / path).exists() for path in copied)
    assert copied == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M))

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    build = project["tool"]["scikit-build"]
    for needed in (project["project"]["readme"], build["cmake"]["source-dir"], *build["wheel"]["packages"]):
        assert any(Path(needed).is_relative_to(path) for path in copied), needed


def test_the_image_is_not_root_and_keeps_models_and_history_in_volumes_that_it_owns(services):
    volumes = volumes_of(services["tokometer"])
    assert volumes == {
        "models": re.search(r"HF_HOME=(\S+)", DOCKERFILE)[1],
        "history": re.search(r"XDG_STATE_HOME=(\S+)", DOCKERFILE)[1],
    }
    user = re.search(r"^USER (\d+)$", DOCKERFILE, re.M)[1]
    assert int(user) > 0
    owned = re.search(rf"useradd --uid {user} .*?(\w+) && install --directory --owner \1 (.+)", DOCKERFILE)[2]
    declared = re.search(r"^VOLUME (.+)$", DOCKERFILE, re.M)[1]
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
