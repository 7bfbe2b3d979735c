"""`tokometer chat` and `tokometer bench`."""

import json
import re
import subprocess
import sys

from click.testing import CliRunner

from tests.support.checkpoints import random_model, save
from tokometer.cli import main


def test_chat_keeps_the_conversation_and_prints_timings(smol):
    lines = "What is the capital of France? Be brief.\nAnd of Italy?\n" + " a" * 9000 + "\n"
    result = CliRunner().invoke(main, ["chat", smol.url, "--system", "Answer in one word."], input=lines)
    cached = re.findall(
        r"\[prompt \d+ tokens at [\d.]+ tok/s, (\d+) cached; reply \d+ tokens at [\d.]+ tok/s", result.stdout
    )
    assert (result.exit_code, len(cached)) == (0, 2)
    assert int(cached[1]) >= 16
    assert "maximum context length" in result.stderr


def test_bench_of_a_local_model_gives_its_share_of_the_limit(tmp_path):
    folder = save(random_model(max_position_embeddings=1024), tmp_path)
    result = CliRunner().invoke(main, ["bench", str(folder), "--rounds=1", "--json", "--quantize=int8"])
    rows = json.loads(result.stdout)["results"]
    assert [(row["phase"], row["streams"]) for row in rows] == [
        ("prefill", 1),
        ("decode", 1),
        ("decode", 4),
        ("decode", 16),
    ]
    assert all(
        row["tokens_per_second"] > 0 and {"bandwidth_share", "compute_share"} < row.keys() for row in rows
    )
    assert "int8 weights" in result.stderr


def test_bench_of_a_url_prints_a_table(smol):
    before = smol.idle()["requests"]["completion_tokens_total"]
    result = CliRunner().invoke(main, ["bench", "--url", f"{smol.url}/v1", "--rounds=1"])
    assert re.search(r"decode, 16 streams\W+16\W+64\W+[\d,.]+", result.stdout)
    assert smol.requests("completion_tokens_total") - before == 4 + 1 + 21 * 64


def test_bench_says_so_when_a_reply_comes_in_one_piece(tmp_path):
    model = random_model(max_position_embeddings=1024, tie_word_embeddings=False)
    model.model.embed_tokens.weight[:, 0] = 100
    model.lm_head.weight[290, 0] = 100  # a token that has no text
    result = CliRunner().invoke(main, ["bench", str(save(model, tmp_path)), "--rounds=1"])
    assert (result.exit_code, "in one piece" in result.stderr) == (1, True)


def test_a_bad_address_is_one_line():
    result = CliRunner().invoke(main, ["chat", "http://127.0.0.1:port"])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)


def test_the_command_line_starts_without_the_slow_libraries():
    code = "import sys, tokometer.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "transformers", "huggingface_hub", "gguf"}.isdisjoint(loaded.split())
