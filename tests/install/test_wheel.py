"""The project as a wheel, as an image holds it."""

import os
import site
import subprocess
import sys
from pathlib import Path

from tests.install.support import ROOT
from tests.support.devices import ON_CPU
from tests.support.server import serving
from tokometer_kernels.cpu import instruction_sets

IN_KUBERNETES = {"TOKOMETER_PORT": "tcp://127.0.0.11:80"}  # beside a Service named tokometer


def test_a_wheel_serves_on_the_compiled_kernels_outside_the_checkout_and_in_a_pod(tmp_path, tiny_folder):
    pip, python = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "venv/bin/python"
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    build = ["--no-build-isolation", "--config-settings=build-dir=build/kernels"]  # the Makefile's objects
    subprocess.run(
        [*pip, "wheel", "--no-deps", *build, "--wheel-dir", tmp_path, ROOT],
        check=True,
        env=tools,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed. A path added this way brings no editable install with it.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    (tmp_path / "tokometer.toml").write_text("port = 0")
    how = {"command": [tmp_path / "venv/bin/tokometer"], "cwd": tmp_path, "env": ON_CPU | IN_KUBERNETES}
    with serving(tiny_folder, "--config", "tokometer.toml", **how) as server:
        assert f"instruction set {instruction_sets()[0]}," in server.line("Loaded")
        assert (
            server.chat().status_code
            == server.http.get("/", headers={"Accept": "text/html"}).status_code
            == 200
        )
        [library] = {area.path for area in server.engine.memory_maps() if "tokometer_kernels" in area.path}
        assert Path(library).is_relative_to(packages)
