import subprocess
import sys

# What a machine with only torch, triton and transformers lacks.
MISSING = [
    "gguf",
    "hypercorn",
    "kernels",
    "llguidance",
    "pydantic",
    "pytest",
    "starlette",
    "tokometer_kernels._native",
]
WITHOUT = f"import runpy, sys; sys.modules.update(dict.fromkeys({MISSING})); sys.argv.pop(0);"


def test_the_rehearsal_prints_every_row_without_the_http_packages_or_the_cpu_kernels(pytestconfig, tmp_path):
    program = WITHOUT + "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, pytestconfig.rootpath / "benchmarks/gpu.py", "--rehearse"]
    title, _, _, _, *lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert title.startswith("A rehearsal")
    assert rows.pop(1)[1] == "skipped: the gguf package is not installed"
    assert [row[3] for row in rows[:3]] == ["yes"] * 3
    targets = [row[2] for row in rows[3:] if len(row) > 2]
    assert targets == ["at least 75%", "at least 60%", "at least 3x", "at most 1.25x"]
    assert rows[-1][0] == "decode, one stream, int4"
