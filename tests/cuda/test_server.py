"""The whole server on a real GPU, with the real driver's readings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.server import serving, stream_payloads

REQUESTS = 12  # more than a batch, so that some wait
MAX_BATCH = 8
TOKENS = 40
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=[[], ["--quantize", "int4"]], ids=["bf16", "int4"])
def server(request, tiny_folder):
    with serving(tiny_folder, "--device", "cuda", "--max-batch", MAX_BATCH, *request.param) as server:
        yield server


def generated_tokens(server, prompt, **options):
    answer = server.complete(prompt, max_tokens=TOKENS, ignore_eos=True, logit_bias={299: -100}, **options)
    return answer.raise_for_status().json()["usage"]["completion_tokens"]


def test_requests_of_many_lengths_run_together(server):
    def ask(number):
        return generated_tokens(server, "a long tale " * (1 + number**2), temperature=number % 2, top_p=0.9)

    with ThreadPoolExecutor(REQUESTS) as pool:
        assert list(pool.map(ask, range(REQUESTS))) == [TOKENS] * REQUESTS
    server.idle()


def test_a_stream_has_the_text_of_the_whole_answer(server):
    prompt = "Hello"  # shorter than a page, so that no prefix hit changes the rounding
    [whole] = server.complete(prompt, max_tokens=TOKENS).raise_for_status().json()["choices"]
    events = stream_payloads(server.complete(prompt, max_tokens=TOKENS, stream=True).text)
    assert "".join(choice["text"] for event in events for choice in event["choices"]) == whole["text"]


def test_the_monitoring_shows_the_gpu(server):
    stats = server.stats()
    [gpu] = stats["gpus"]
    readings = {name: value for (name, *_), value in server.metrics().items()}
    assert gpu["name"] == torch.cuda.get_device_name()
    assert 0 < stats["vram_bytes"] < readings["tokometer_gpu_memory_used_bytes"]
    assert readings["tokometer_gpu_memory_used_bytes"] < readings["tokometer_gpu_memory_capacity_bytes"]
    assert 0 <= readings["tokometer_gpu_utilization_ratio"] <= 1
    assert readings["tokometer_gpu_energy_joules_total"] >= 0
