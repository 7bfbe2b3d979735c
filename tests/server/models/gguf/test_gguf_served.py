"""`tokometer serve FILE.gguf`, as a client sees it."""

import json
import re

import ollama
import pytest
from transformers import AutoTokenizer

from tests.server.models.gguf.test_gguf_families import WHOLE_BLOCKS, tiny
from tests.server.test_startup import refusal
from tests.support.checkpoints import SMOL
from tests.support.devices import ON_CPU
from tests.support.engines import load
from tests.support.gguf import as_gguf, quantise, smol_q8_0
from tests.support.sentencepiece import sentencepiece_keys, trained
from tests.support.server import serving
from tokometer.engine.sizing import weight_bytes
from tokometer.generation import Chat, Message
from tokometer.models.checkpoint import read_checkpoint
from tokometer.models.formats import open_weights
from tokometer.serving.prepare import Preparer
from tokometer_kernels.cpu import CpuKernels

QUESTION = "Name the capital of France."  # each token of its answer wins by more than rounding can move
TURNS = "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>{% endfor %}"


@pytest.fixture(scope="module")
def smol_file(tmp_path_factory):
    return smol_q8_0().save(tmp_path_factory.mktemp("smol") / "smol Q8_0.gguf")


def test_a_real_model_answers_from_the_file_alone(smol_file):
    chat = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(chat, add_generation_prompt=True)
    with serving(smol_file.name, "--quantize", "int4", cwd=smol_file.parent, env=ON_CPU) as server:
        reply = server.chat(QUESTION, max_tokens=200).json()
        assert reply["choices"][0]["message"]["content"] == "The capital of France is Paris."
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert reply["usage"]["prompt_tokens"] == len(prompt["input_ids"])
        assert "--quantize does not apply" in server.line("quantised already")
        assert 'weights="q8_0"' in server.http.get("/metrics").text
        with ollama.Client(server.url, trust_env=False) as client:
            [model] = client.list().models
        assert (model.model, model.details.format) == (smol_file.name, "gguf")
        assert model.details.quantization_level == "Q8_0"
        assert model.size == pytest.approx(smol_file.stat().st_size, rel=0.05)


def test_a_sentencepiece_file_has_one_bos_follows_a_grammar_and_keeps_its_sampling(tmp_path):
    processor = trained(600, space_prefix=True)
    model = tiny("llama", **WHOLE_BLOCKS, vocab_size=600)
    file = as_gguf(model, block_rows=quantise(model, ["q4_k", "q6_k"]))
    file.keys = {key: value for key, value in file.keys.items() if not key.startswith("tokenizer.")}
    file.keys |= sentencepiece_keys(processor, space_prefix=True)
    file.keys |= {"tokenizer.chat_template": TURNS, "general.sampling.top_k": 1}
    with serving(file.save(tmp_path / "model.gguf", tensors_in_a_part=9)) as server:
        words = processor.encode("the class")
        assert server.chat("the class").json()["usage"]["prompt_tokens"] == 3 + len(words)
        for prompt in ("the class", "<s>the class"):
            assert server.complete(prompt, max_tokens=1).json()["usage"]["prompt_tokens"] == 1 + len(words)

        schema = {"type": "object", "properties": {"a b": {"const": "né 🦙"}}, "required": ["a b"]}
        schema["additionalProperties"] = False
        format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
        reply = server.chat(max_tokens=200, response_format=format).json()
        assert json.loads(reply["choices"][0]["message"]["content"]) == {"a b": "né 🦙"}

        replies = [server.post("/v1/completions", prompt="the", max_tokens=20).json() for _ in range(2)]
        assert replies[0]["choices"] == replies[1]["choices"]


@pytest.mark.parametrize(
    ("written", "adds_bos", "count"),
    [("", True, 1), ("{{ bos_token }}", True, 1), (" {{ bos_token }}", True, 1), ("", False, 0)],
)
def test_a_chat_has_the_bos_that_the_file_asks_for_whether_the_template_writes_it_or_not(
    tmp_path, written, adds_bos, count
):
    processor = trained(600, space_prefix=True)
    file = as_gguf(tiny("llama", vocab_size=600))
    file.keys = {key: value for key, value in file.keys.items() if not key.startswith("tokenizer.")}
    file.keys |= sentencepiece_keys(processor, space_prefix=True)
    file.keys["tokenizer.chat_template"] = TURNS.replace("{{ bos_token }}", written)
    file.keys["tokenizer.ggml.add_bos_token"] = adds_bos
    preparer = Preparer("model", read_checkpoint(file.save(tmp_path / "model.gguf")))
    tokens = preparer.template.encode(Chat([Message("user", "<s>the class")]), "messages", 512)
    before_the_turn = tokens[: tokens.index(processor.piece_to_id("<start_of_turn>"))]
    assert tokens.count(processor.bos_id()) == before_the_turn.count(processor.bos_id()) == count


def test_bf16_is_budgeted_by_what_it_takes_once_it_is_packed(tmp_path):
    model = tiny("llama", **WHOLE_BLOCKS).bfloat16()
    path = as_gguf(model).save(tmp_path / "model.gguf")
    checkpoint, decoder = load(path)
    weights = open_weights(path, checkpoint.config)
    budgeted = weight_bytes(weights, checkpoint.config, None, CpuKernels(threads=1))
    assert budgeted == pytest.approx(decoder.weight_bytes, rel=0.05)
    assert budgeted < 0.8 * model.num_parameters() * 2


def test_a_refusal_for_memory_suggests_only_what_would_help(tmp_path, smol_file):
    said = refusal(smol_file, "--memory", "300MB", env=ON_CPU)
    assert re.fullmatch(r"the model needs 0\.4 GB .*; try a file of fewer bits, or a smaller model", said)
    floats = as_gguf(tiny("llama")).save(tmp_path / "model.gguf")
    assert refusal(floats, "--memory", "200MB", env=ON_CPU).endswith(
        "try --quantize int8 or int4, or a smaller model"
    )
