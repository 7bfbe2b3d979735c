import json
import re

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.support.checkpoints import random_model, save
from tests.support.engines import load
from tokometer.errors import StartupError
from tokometer.models.safetensors_weights import SafetensorsWeights


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's count of bytes read")
def test_a_part_is_read_without_the_rest(tmp_path):
    experts = torch.randn(64, 256, 256)
    save_file({"experts": experts}, tmp_path / "model.safetensors")
    weights, before = SafetensorsWeights(tmp_path), psutil.Process().io_counters().read_chars
    parts = [weights.read("experts", *experts.shape, part=index) for index in range(64)]
    assert psutil.Process().io_counters().read_chars - before < 2 * experts.nbytes
    assert torch.equal(torch.stack(parts), experts)


@pytest.mark.parametrize(("model_type", "layers"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_layers_that_the_config_leaves_out_get_a_warning(tmp_path, caplog, model_type, layers):
    path = save(random_model(model_type), tmp_path) / "config.json"
    load(tmp_path)
    assert "unused" not in caplog.text
    path.write_text(json.dumps(json.loads(path.read_text()) | {layers: 1}))
    load(tmp_path)
    assert re.search(r"leaves \d+ of the checkpoint's tensors unused, such as \w+\.\w+\.1\.", caplog.text)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_an_mtp_head_is_apart_from_the_model(tmp_path, prefix):
    tensors = {"model.norm.weight": torch.ones(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="holds no MTP head"):
        SafetensorsWeights(tmp_path, mtp=True)
    save_file(tensors | {f"{prefix}mtp.norm.weight": torch.ones(5)}, tmp_path / "model.safetensors")
    assert list(SafetensorsWeights(tmp_path).tensors) == ["model.norm.weight"]
    assert list(SafetensorsWeights(tmp_path, mtp=True).tensors) == ["mtp.norm.weight"]
