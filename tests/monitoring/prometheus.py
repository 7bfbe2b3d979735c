"""Runs a real Prometheus on the committed configuration, changed only in its target, pace and token."""

import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import httpx
import yaml

from tests.monitoring.tools import ROOT, RULES, tool
from tests.support.server import wait_for


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, path, **parameters):
        response = self._http.get(f"/api/v1/{path}", params=parameters)
        assert response.is_success, response.text
        return response.json()["data"]

    def query(self, expression, **parameters):
        return self.get("query", query=expression, **parameters)["result"]

    def value(self, expression):
        [series] = self.query(expression)
        return float(series["value"][1])

    def scraped(self):
        """Returns once a scrape of each target that began after this call is stored."""
        now = time.time()
        wait_for(lambda: self.query(f"min(timestamp(up)) > {now} and min(up) == 1"))


def configure(folder, port, token, name, more_ports):
    shutil.copytree(RULES, folder, dirs_exist_ok=True)
    (folder / "monitoring-token").write_text(f"{token}\n")
    text = (folder / name).read_text()
    config = yaml.safe_load(re.sub(r"# (authorization:|  type:|  credentials_file:)", r"\1", text))
    config["global"] |= {"scrape_interval": "250ms", "evaluation_interval": "500ms"}
    [job] = config["scrape_configs"]
    for static in job.get("static_configs", []):
        static["targets"] = [f"127.0.0.1:{each}" for each in (port, *more_ports)]
    for discovery in job.get("http_sd_configs", []):
        discovery["url"] = discovery["url"].replace("localhost:8000", f"127.0.0.1:{port}")
        discovery["refresh_interval"] = "1s"
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))


@contextmanager
def scraping(folder, port, token, name="prometheus.yml", more_ports=()):
    configure(folder, port, token, name, more_ports)
    flags = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["prometheus"]["command"]
    command = [
        tool("prometheus"),
        *(flag for flag in flags if "=/" not in flag),
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = folder / "log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_for(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            address = wait_for(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))[1]
            with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as http:
                yield Prometheus(http)
        finally:
            process.kill()
