"""--draft and --speculate mtp, from the options to the books."""

import pytest

from tests.support.checkpoints import HYBRID, SMOL, byte_tokenizer, random_model, save
from tests.support.devices import ON_CPU
from tests.support.gguf import as_gguf
from tests.support.server import serving
from tokometer.engine.startup import start_engine
from tokometer.errors import StartupError
from tokometer.serving.model import ModelReader
from tokometer.settings import EngineSettings, ModelSettings, Settings
from tokometer_kernels.cpu import CpuKernels

TOKENS = 1024


def read(folder, draft=None, **engine):
    name = str(folder)
    own = ModelSettings(draft=draft and str(draft))
    engine = EngineSettings(device="cpu", context=TOKENS, **{"kv_cache_tokens": TOKENS} | engine)
    reader = ModelReader(Settings(models=(name,), per_model={name: own}, engine=engine))
    return reader.read(name, *reader.download(name, lambda _: None))


def facts_of(model):
    return start_engine(model.engine_config, lambda _: None, lambda _: None)[1]


def test_a_drafters_weights_and_cache_are_budgeted(tiny_folder, tmp_path):
    draft = random_model(num_hidden_layers=1)
    plain = facts_of(read(tiny_folder))
    drafting = facts_of(read(tiny_folder, save(draft, tmp_path)))
    weights = drafting.weight_bytes - plain.weight_bytes
    assert weights >= 4 * sum(each.numel() for each in draft.parameters() if each.ndim == 2)
    assert drafting.reserved_bytes - plain.reserved_bytes > weights
    larger = facts_of(read(tiny_folder, tmp_path, kv_cache_tokens=2 * TOKENS))
    layer_bytes = 2 * 2 * (12 * 2 + CpuKernels.cache_step_bytes)  # a key and a value, of two heads
    assert larger.reserved_bytes - drafting.reserved_bytes == TOKENS * (2 + 1) * layer_bytes
    assert (plain.speculate, drafting.speculate) == ("ngram", "draft")


def test_a_draft_model_may_be_a_gguf_file_with_other_control_tokens(tiny_folder, tmp_path):
    file = as_gguf(random_model(), byte_tokenizer(words=["<other>"])).save(tmp_path / "draft.gguf")
    assert read(tiny_folder, file).engine_config.draft.config.depth == 2


def test_a_change_of_the_draft_models_files_is_noticed(tiny_folder, tmp_path):
    model = read(tiny_folder, save(random_model(), tmp_path))
    assert not model.stamp.is_stale()
    save(random_model(num_hidden_layers=1), tmp_path)
    assert model.stamp.is_stale()


def test_speculate_off_leaves_the_draft_model_unread(tiny_folder):
    assert read(tiny_folder, "./no-such-model", speculate="off").engine_config.draft is None


def test_what_cannot_draft_is_refused_with_the_cause(tiny_folder, tmp_path):
    slow = save(random_model("gpt_neox"), tmp_path / "slow")
    hybrid = random_model("qwen3_5_text", **HYBRID)
    headless = save(hybrid, tmp_path / "headless")
    gguf = as_gguf(hybrid).save(tmp_path / "hybrid.gguf")
    refusals = {
        "another vocabulary": lambda: read(tiny_folder, SMOL),
        "cannot draft: .* no forward pass of its own for gpt_neox": lambda: read(tiny_folder, slow),
        "cannot be served with --draft": lambda: read(slow, tiny_folder),
        "exclude each other": lambda: read(headless, tiny_folder, speculate="mtp"),
        "needs Qwen3.5's architecture, and .* is llama": lambda: read(tiny_folder, speculate="mtp"),
        "holds no MTP head": lambda: facts_of(read(headless, speculate="mtp")),
        "needs safetensors": lambda: read(gguf, speculate="mtp"),
    }
    for message, start in refusals.items():
        with pytest.raises(StartupError, match=message):
            start()


def test_a_server_takes_its_draft_model_from_a_config_file(tmp_path):
    large = save(random_model(num_hidden_layers=4), tmp_path / "large")
    small = save(random_model(num_hidden_layers=1), tmp_path / "small")
    (tmp_path / "config.toml").write_text('[[models]]\nname = "./large"\ndraft = "./small"\n')
    with serving("--config", tmp_path / "config.toml", env=ON_CPU) as server:
        assert server.complete(max_tokens=40, ignore_eos=True).json()["usage"]["completion_tokens"] == 40
        both = sum(facts_of(read(each)).weight_bytes for each in (large, small))
        assert server.metrics()["tokometer_model_weight_bytes",] == both
