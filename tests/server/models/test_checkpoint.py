"""A checkpoint's configs and template: harmless spellings work, and slips are named with their file."""

import json
import math
import shutil
from contextlib import suppress

import pytest
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support import templates
from tests.support.checkpoints import END, HYBRID, TEMPLATE, random_model, save
from tests.support.engines import Bench, load
from tokometer.errors import StartupError
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.files import checked
from tokometer.models.source import read_whole_config, rules_for
from tokometer.sampling import SamplingParams

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer_config.json"
JINJA = "chat_template.jinja"
BROKEN = "{{ messages }}\n{% if %}"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def change(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def refusal(folder):
    with pytest.raises(StartupError) as raised:
        read_checkpoint(folder)
    return str(raised.value).removeprefix(f"{folder}/")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"top_k": 50.0, "temperature": 2}, {"top_k": 50, "temperature": 2.0}),
        ({"top_k": -1, "top_p": None, "eos_token_id": None, "pad_token_id": -1}, {}),
        ({"do_sample": True, "temperature": 0}, {"temperature": 0.0}),
        ({"do_sample": False, "temperature": 0.6, "num_beams": "unused"}, {"temperature": 0.0}),
    ],
)
def test_harmless_spellings_of_sampling(folder, written, meant):
    change(folder / GENERATION, **written)
    assert repr(read_checkpoint(folder).sampling) == repr(SamplingParams(**meant))


@pytest.mark.parametrize(
    "written",
    [
        {"hidden_size": 72.0, "max_position_embeddings": 65536.0, "head_dim": None, "rope_scaling": None},
        {"sliding_window": 0, "pad_token_id": -1, "position_embedding_type": "absolute"},
        {"sliding_window": None, "eos_token_id": [256.0]},
    ],
)
def test_harmless_spellings_of_a_shape(folder, written):
    clean = read_checkpoint(folder).config
    change(folder / CONFIG, **written)
    assert repr(read_checkpoint(folder).config) == repr(clean)


def test_harmless_spellings_work_on_transformers_forward_pass(tmp_path):
    reference = random_model("gpt2")
    change(save(reference, tmp_path) / CONFIG, n_positions=512.0)
    change(tmp_path / GENERATION, top_k=50.0, max_new_tokens=-1)
    assert Bench(load(tmp_path)[1]).divergence(reference, [[1, 2, 3]], 2) < 1e-5


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        *[(GENERATION, "temperature", value) for value in ("0.7", math.nan, -1, [1])],
        *[(GENERATION, "top_k", value) for value in (2**40, 1.5, -2, True, math.inf)],
        (GENERATION, "top_p", 7),
        (GENERATION, "min_p", -0.1),
        (GENERATION, "repetition_penalty", 0),
        (GENERATION, "do_sample", "false"),
        *[(file, "eos_token_id", value) for file in (GENERATION, CONFIG) for value in ("</s>", [1, "2"])],
        *[(CONFIG, "num_key_value_heads", value) for value in (0, 4)],
        *[(CONFIG, "rms_norm_eps", value) for value in (-1e-5, math.nan, "1e-5", None)],
        (CONFIG, "num_attention_heads", 0),
        (CONFIG, "num_hidden_layers", 2**40),
        (CONFIG, "head_dim", 13),
        (CONFIG, "sliding_window", -1),
        (CONFIG, "max_position_embeddings", -1),
        (CONFIG, "rope_theta", 0),
        (CONFIG, "rope_scaling", "linear"),
        (CONFIG, "hidden_act", "slu"),
        (CONFIG, "model_type", "lama"),
        (CONFIG, "tie_word_embeddings", "false"),
        (CONFIG, "layer_types", ["linear_attention"] * 2),
        (TOKENIZER, "eos_token", 2),
        (TOKENIZER, "model_max_length", "long"),
        (TOKENIZER, "split_special_tokens", "false"),
        (TOKENIZER, "chat_template", [{"name": "default"}]),
    ],
)
def test_a_bad_value_is_named_with_its_file(folder, file, key, value):
    change(folder / file, **{key: value})
    said = refusal(folder)
    assert said.startswith(f"{file}: ")
    assert key in said


@pytest.mark.parametrize(
    ("model_type", "values", "said"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 0}}, "rope_parameters.factor is 0"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "rope_type is 'spiral'"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "rope_theta is None"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": None}}, "RoPE's factor is None"),
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 3}, "num_experts_per_tok is 3"),
        ("qwen3_moe", {"num_experts_per_tok": 0}, "num_experts_per_tok is 0"),
        ("granite", {"attention_multiplier": None}, "attention_multiplier is None"),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 36}, "no_rope_layers is [1]"),
        ("qwen3_5_text", HYBRID | {"linear_num_key_heads": 3}, "linear_num_key_heads is 3"),
        ("gemma3", {"text_config": {"num_attention_heads": 0}}, "text_config.num_attention_heads is 0"),
        ("gpt2", {"n_head": 0}, "n_head is 0"),
    ],
)
def test_a_bad_value_of_a_family(tmp_path, model_type, values, said):
    change(tmp_path / CONFIG, model_type=model_type, **values)
    assert refusal(tmp_path).startswith(f"{CONFIG}: {said}, but ")


def test_the_default_config_of_every_causal_architecture_passes_the_rules():
    configs = []
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with suppress(Exception):  # a few have no defaults
            configs.append(json.loads(CONFIG_MAPPING[name]().to_json_string()))
    assert len(configs) > 100
    for values in configs:
        assert checked(values, rules_for(values)) == values


def test_a_mistral_with_layer_types_is_read_as_transformers_reads_it(folder):
    change(folder / CONFIG, model_type="mistral", layer_types=["full_attention"] * 2)
    assert read_whole_config(folder).to_dict() == AutoConfig.from_pretrained(folder).to_dict()


@pytest.mark.parametrize("stray", [-1, 300])
def test_an_end_token_outside_the_vocabulary_stops_the_start_only_if_there_is_no_other(folder, caplog, stray):
    change(folder / GENERATION, eos_token_id=stray)
    said = f"{GENERATION}: eos_token_id is {stray}, but the vocabulary has ids from 0 to 299"
    assert read_checkpoint(folder).stop_tokens == {END}
    assert said in caplog.text
    change(folder / CONFIG, eos_token_id=None)
    change(folder / TOKENIZER, eos_token=None)
    assert refusal(folder).startswith(said)


@pytest.mark.parametrize("file", [CONFIG, GENERATION, TOKENIZER, "tokenizer.json"])
@pytest.mark.parametrize(
    ("content", "said"),
    [(b'{"a": 1,\n}', "line 2"), (b"[]", "no JSON object"), ("{}".encode("utf-16"), "not UTF-8")],
)
def test_a_damaged_file_is_named(folder, file, content, said):
    (folder / file).write_bytes(content)
    assert refusal(folder).startswith(f"{file}: ")
    assert said in refusal(folder)


@pytest.mark.parametrize("file", [JINJA, "additional_chat_templates/tool_use.jinja"])
@pytest.mark.parametrize(
    ("content", "said"),
    [
        (BROKEN.encode(), " has a syntax error in line 2: "),
        (b"\n\n{{ raise_exception('never') }}", " fails in line 3 on a chat of one question: never. "),
        (b"{{ messages }}{{ a.b.c if add_generation_prompt }}", " fails in line 1 "),
        (b"\xff", ": it is not UTF-8"),
    ],
)
def test_a_broken_template_file_is_named(folder, file, content, said):
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_bytes(content)
    assert refusal(folder).startswith(file + said)


@pytest.mark.parametrize("file", [TOKENIZER, "chat_template.json"])
@pytest.mark.parametrize(
    ("template", "said"),
    [
        (BROKEN, "has a syntax error in line 2"),
        ([{"name": "tool_use", "template": BROKEN}], "tool_use has a syntax error in line 2"),
        ([{"name": "rag", "template": TEMPLATE}], "is ['rag'], but should have one named default"),
    ],
)
def test_a_broken_template_in_a_config_is_named(folder, file, template, said):
    (folder / JINJA).unlink()
    change(folder / file, chat_template=template)
    assert refusal(folder).startswith(f"{file}: chat_template {said}")


@pytest.mark.parametrize(
    "template",
    [
        *templates.STRICT.values(),
        "{{ raise_exception('no system') if messages[0].role != 'system' }}" + TEMPLATE,
        "{{ tools[0].function.name }}" + TEMPLATE,
    ],
    ids=[*templates.STRICT, "needs-system", "needs-tools"],
)
def test_a_strict_template_passes_and_loses_its_byte_order_mark(folder, template):
    (folder / JINJA).write_text(template, encoding="utf-8-sig")
    assert read_checkpoint(folder).tokenizer.chat_template == template


def test_a_template_that_no_chat_uses_may_be_broken(folder):
    change(folder / "chat_template.json", chat_template=BROKEN)
    change(folder / TOKENIZER, chat_template=BROKEN)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text(BROKEN)
    assert read_checkpoint(folder).tokenizer.get_chat_template() == TEMPLATE


def test_a_model_is_read_without_a_template_or_with_one_that_drops_the_question(folder, caplog):
    (folder / JINJA).write_text("{% for m in messages %}{{ m.text }}{% endfor %}")
    assert read_checkpoint(folder).tokenizer.chat_template is None
    assert f"{JINJA} leaves the user's text out" in caplog.text
    (folder / JINJA).unlink()
    assert read_checkpoint(folder).tokenizer.chat_template is None
