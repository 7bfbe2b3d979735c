"""The system programs that these tests need. A missing one is a failure, never a skip."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = ROOT / "exporter/prometheus"
INSTALL = {
    "prometheus": "apt install prometheus",
    "promtool": "apt install prometheus",
    "chromium": "apt install chromium",
    "chromedriver": "apt install chromium-driver",
    "docker-compose": "micromamba install -c conda-forge docker-compose",
    "otel-tui": "micromamba install -c conda-forge otel-tui",
    "tmux": "apt install tmux",
}


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH: {INSTALL[name]}", pytrace=False)


def run(name, *arguments, **options):
    """All that the program printed, once it has succeeded."""
    result = subprocess.run([tool(name), *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr
