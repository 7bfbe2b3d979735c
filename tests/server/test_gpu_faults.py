"""A real server whose GPU fails as a model loads, in each way that is known."""

import re
import shutil

import pytest

from tests.support import gpu_faults
from tests.support.checkpoints import random_model, save
from tests.support.server import serving, starting
from tokometer.doctor.advice import advice_for

# What the server goes on with, the cause that it gives, and the doctor's advice on that.
FALLBACKS = {
    "old-driver": (
        "cpu",
        r"driver on your system is too old .* update your GPU driver\.$",
        "Update the driver",
    ),
    "cpu-build": ("cpu", "this PyTorch was built without it", "TORCH_BACKEND=cuda"),
    "no-libcuda": ("cpu", "libcuda.so cannot found! Please", "TRITON_LIBCUDA_PATH"),
    "busy-gpu": ("cpu", "busy or unavailable$", "one program at a time"),
    "small-gpu": ("cpu", "needs 1.1 GB of GPU memory and 0.1 GB is available", "other programs"),
    "out-of-memory": ("cpu", "the GPU ran out of memory", "other programs"),
    "compile-error": ("cpu", "CompilationError in attention of 6 heads .* Unsupported conversion", "report"),
    "wrong-kernel": ("cpu", "attention of 6 heads .* differs from the reference", "report"),
    "crash": ("cpu", "the engine process ended with status -6", "report"),
    "capture-error": ("no_graphs", "not permitted when stream is capturing", "--no-cuda-graphs"),
    "wrong-graph": ("no_graphs", r"the graph of \d+ rows differs from its kernels", "--no-cuda-graphs"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The same model, under the name of each fault."""
    folder = tmp_path_factory.mktemp("faults")
    sound = save(random_model(), folder / "sound")
    for fault in FALLBACKS:
        shutil.copytree(sound, folder / fault)
    return folder


@pytest.fixture(scope="module")
def server(models):
    options = {"prepare": gpu_faults.install, "env": {"TOKOMETER_DEVICE": "auto"}, "cwd": models}
    with serving("sound", *FALLBACKS, "--max-batch", 2, "--prefill-chunk", 16, **options) as server:
        yield server


def answer(server, model):
    """The model leaves the memory afterwards."""
    body = {"model": model, "prompt": "Hello", "raw": True, "stream": False, "keep_alive": 0}
    reply = server.post("/api/generate", **body, options={"num_predict": 4, "temperature": 0})
    return reply.raise_for_status().json()["response"]


@pytest.fixture(scope="module")
def sound_answer(server):
    return answer(server, "sound")


def fallbacks_of(server, model):
    return [to for to in ("cpu", "no_graphs") if server.by_model("gpu_fallback", to=to)[model]]


def test_a_sound_gpu_is_checked_and_kept(server, sound_answer):
    assert sound_answer
    assert "operations match the reference" in server.line("Checked the kernels of sound")
    assert "instruction set sm_90" in server.line("Loaded sound")
    assert not server.lines("sound runs")
    assert fallbacks_of(server, "sound") == []


@pytest.mark.parametrize("fault", FALLBACKS)
def test_a_fault_is_one_warning_and_the_server_answers(server, sound_answer, fault):
    fallback, cause, advice = FALLBACKS[fault]
    server.line("Unloading sound")
    first_line = len(server.log)
    assert answer(server, fault) == sound_answer

    assert ("instruction set sm_90" in server.line(f"Loaded {fault} ")) == (fallback == "no_graphs")
    usual = ("Loaded ", "Checked the kernels", "Request done", "Unloading ")
    [warning] = [line for line in server.log[first_line:] if not any(words in line for words in usual)]
    assert f"{fault} runs {'on the CPU' if fallback == 'cpu' else 'without CUDA graphs'}" in warning
    assert re.search(cause, warning)
    assert advice in advice_for(warning)
    assert fallbacks_of(server, fault) == [fallback]
    assert server.by_model("engine_restarts_total")[fault] == 0


def test_with_device_cuda_a_fault_is_an_error(models):
    with starting(models / "wrong-kernel", "--device", "cuda", prepare=gpu_faults.install) as server:
        assert server.wait() == 1
        assert re.search(
            "attention .* differs from the reference.*--device is cuda", server.line("Cannot start")
        )
        assert not server.lines("Traceback")
