"""What --quantize keeps for the next start."""

import fcntl
import logging
import os
import resource
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support.checkpoints import GEMMA4_SHARED, HYBRID_EXPERTS, random_model, save
from tests.support.engines import Bench, order
from tests.support.gguf import as_gguf
from tests.support.server import serving
from tokometer.engine.startup import load_model
from tokometer.errors import StartupError
from tokometer.models import quantize_cache
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.settings import EngineSettings
from tokometer_kernels.cpu import CpuKernels


class Counting(CpuKernels):
    restored = 0

    def restore(self, *arguments):
        self.restored += 1
        return super().restore(*arguments)


def start(path, cache, quantize="int4", kv_cache="16-bit"):
    """The model's log-probabilities, and the number of matrices that came from the cache."""
    config = replace(read_checkpoint(path).config, cache_format=kv_cache)
    kernels = Counting(threads=1)
    settings = EngineSettings(quantize=quantize, quantize_cache=str(cache))
    model = load_model(path, config, settings, open_weights(path, config), kernels)
    [steps] = Bench(model).run(order(0, range(20), 4, logprobs=5))
    return [score for step in steps for score in step.scores], kernels.restored


@pytest.fixture
def folder(tmp_path):
    return save(random_model(attention_bias=True), tmp_path / "model")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def kept(cache):
    return sorted(path for path in cache.iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_second_start_reads_exactly_what_the_first_made(tmp_path, cache, caplog, kind, quantize):
    model = random_model("qwen3_5_moe_text", **HYBRID_EXPERTS)
    path = save(model, tmp_path / "model") if kind == "folder" else as_gguf(model).save(tmp_path / "m.gguf")
    expected, _ = start(path, "off", quantize)
    assert start(path, cache, quantize) == (expected, 0)
    # The embedding and the head; and in each layer, two for its mixer and two for each of eight experts.
    assert start(path, cache, quantize) == (expected, 2 + 3 * (2 + 2 * 8))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_embeddings_of_each_layer_are_kept_too(tmp_path, cache):
    path = save(random_model("gemma4_text", **GEMMA4_SHARED), tmp_path / "model")
    expected, _ = start(path, cache)
    # The embedding; and in each layer, two for attention, two for the MLP and four for its own embedding.
    assert start(path, cache) == (expected, 1 + 5 * (2 + 2 + 4))


def test_each_quantisation_has_its_own_file(folder, cache):
    results = [start(folder, cache, quantize)[0] for quantize in ("int4", "int8")]
    assert results[0] != results[1]
    assert [start(folder, cache, quantize) for quantize in ("int4", "int8")] == [
        (each, 10) for each in results
    ]


def test_another_kv_cache_reads_the_same_file(folder, cache):
    start(folder, cache)
    _, restored = start(folder, cache, kv_cache="int8")
    assert restored == 10


def test_other_weights_of_the_same_size_and_date_replace_the_old_ones(folder, cache):
    before, _ = start(folder, cache)
    stamp = (folder / "model.safetensors").stat()
    model = random_model(attention_bias=True)
    model.lm_head.weight.neg_()
    os.utime(save(model, folder) / "model.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    after, restored = start(folder, cache)
    assert (after, restored, len(kept(cache))) == (start(folder, "off")[0], 0, 1)
    assert after != before


def test_another_version_does_not_read_it(folder, cache, monkeypatch):
    expected, _ = start(folder, cache)
    monkeypatch.setattr(quantize_cache, "version", lambda _: "99")
    assert start(folder, cache) == (expected, 0)


@pytest.mark.parametrize("place", [0, 0.5, -40, -5, -1])
@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_a_damaged_file_is_made_again(folder, cache, harm, place):
    expected, _ = start(folder, cache)
    [path] = kept(cache)
    data = bytearray(path.read_bytes())
    index = int(place * len(data)) if isinstance(place, float) else place
    data[index] ^= 0x10
    path.write_bytes(data if harm == "flipped" else data[:index])
    results, counts = zip(*(start(folder, cache) for _ in range(3)), strict=True)
    assert list(results) == [expected] * 3
    assert counts[0] < counts[2] == 10


def test_a_failed_load_leaves_nothing(folder, cache):
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    with pytest.raises(StartupError, match="has no tensor"):
        start(folder, cache)
    assert kept(cache) == []


@contextmanager
def files_limited_to(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder, cache, caplog):
    expected, _ = start(folder, "off")
    with files_limited_to(50_000):
        assert start(folder, cache) == (expected, 0)
    assert kept(cache) == []
    assert start(folder, folder / "config.json") == (expected, 0)
    assert ["are not kept" in message for message in caplog.messages] == [True, True]


def test_of_two_starts_at_once_only_one_writes(folder, cache):
    expected, _ = start(folder, cache)
    [path] = kept(cache)
    path.unlink()
    with path.with_suffix(".lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert start(folder, cache) == (expected, 0)
    assert kept(cache) == []


def test_a_server_keeps_it_beside_the_downloads(folder, tmp_path):
    for said in ("Kept the quantised weights in", "Reading the quantised weights from"):
        with serving(
            folder, "--quantize", "int4", env={"HF_ASSETS_CACHE": str(tmp_path / "assets")}
        ) as server:
            assert f"{said} {tmp_path}/assets/tokometer/llama-int4-" in server.line(said)
