"""A tokenizer that is built from a GGUF file gives the tokens of the original."""

import json
import random
from pydoc_data.topics import topics

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer, TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from tests.support.checkpoints import GRANITE, SMOL, byte_tokenizer
from tests.support.gguf import Gguf
from tests.support.gguf_keys import byte_level_keys, vocabulary_keys
from tests.support.sentencepiece import sentencepiece_keys, trained
from tests.support.templates import CHANNELS, TOOLS_IN_SYSTEM
from tokometer.models.checkpoint import with_reply_ends
from tokometer.models.gguf.header import read_header
from tokometer.models.gguf.token_table import read_token_table
from tokometer.models.gguf.tokenizer import build_tokenizer, end_tokens

FRAGMENTS = [
    *(" ", "  ", "        ", "\t", "\n", "\n\n\n", "\r\n", " \n ", "\xa0", "\u3000", "\u200b", "\u2028"),
    *("Hello", " world", "I'm", "WE'LL", "don\u2019t", "'s", "camelCaseHTTPServer", "snake_case", "a/b//\n"),
    *("1", "1234567", " 3.14159", "1,000,000", "x86", "\u0663\u0664\u0665\u0666", "\xb2\xbd"),
    *("...", "?!", " -->", "();\n", '"""', "\\n", "$", "<b>", "<|", "|>", "\ufffd", "\x7f"),
    *("caf\xe9", "cafe\u0301", "\ufb01", "\u0130", "Straße", "Привет", "你好。", "こんにちは", "한국어"),
    *("नमस्ते", "สวัสดี", "مرحبا", "🦙", "👩\u200d👩\u200d👧", "🇳🇿", "\U00020000"),
]


def awkward_texts(*tokens):
    draw = random.Random(0)
    fragments = [*FRAGMENTS, *tokens]
    mixes = ["".join(draw.choices(fragments, k=draw.randrange(2, 12))) for _ in range(600)]
    return ["", *fragments, *mixes, topics["strings"]]


def from_file(keys, folder):
    header = read_header(Gguf({"general.architecture": "llama"} | keys, {}).save(folder / "vocabulary.gguf"))
    table = read_token_table(header)
    return build_tokenizer(header, table), end_tokens(table)


def assert_same(original, dialect, folder, architecture="llama"):
    ours, _ = from_file(byte_level_keys(original, dialect) | {"general.architecture": architecture}, folder)
    texts = awkward_texts(*list(original.get_added_vocab())[:6])
    expected = original(texts, verbose=False)["input_ids"]
    assert ours(texts)["input_ids"] == expected
    assert ours.batch_decode(expected) == original.batch_decode(expected)


@pytest.mark.parametrize(
    ("name", "dialect", "architecture"),
    [
        (SMOL, "smollm", "llama"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe", "smollm3"),
        (GRANITE, "dbrx", "granite"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact", "granitemoe"),
        ("openai-community/gpt2", "gpt-2", "llama"),
    ],
)
def test_published_tokenizers(tmp_path, name, dialect, architecture):
    # AutoTokenizer would put its own class's splitting in place of the file's.
    original = TokenizersBackend(tokenizer_file=hf_hub_download(name, "tokenizer.json"))
    assert_same(original, dialect, tmp_path, architecture)


@pytest.fixture(scope="module")
def greedy_bpe():
    """Its merges run across every boundary, so any difference in how words are split shows."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(awkward_texts()[:-1], trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


@pytest.mark.parametrize(("kind", "dialect"), [(Qwen2Tokenizer, "qwen2"), (Qwen3_5Tokenizer, "qwen35")])
def test_the_tokenizers_that_transformers_defines(tmp_path, greedy_bpe, kind, dialect):
    assert_same(kind(**greedy_bpe), dialect, tmp_path)


@pytest.mark.parametrize("dialect", ["llama-bpe", "smaug-bpe", "tekken", "gpt-4o"])
def test_tokenizers_that_were_made_for_tiktoken(tmp_path, greedy_bpe, dialect):
    backend = Tokenizer(models.BPE(**greedy_bpe, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[dialect]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = byte_tokenizer().backend_tokenizer.decoder
    assert_same(TokenizersBackend(tokenizer_object=backend), dialect, tmp_path)


@pytest.mark.parametrize(
    ("space_prefix", "user_defined"), [(True, ()), (False, ("\n", "\n\n", "<b>"))], ids=["llama", "gemma"]
)
def test_sentencepiece(tmp_path, space_prefix, user_defined):
    original = trained(2000, space_prefix, user_defined)
    ours, _ = from_file(sentencepiece_keys(original, space_prefix, user_defined), tmp_path)
    texts = awkward_texts()
    expected = original.encode(texts, add_bos=True)
    assert ours(texts)["input_ids"] == expected
    assert ours.batch_decode(expected, skip_special_tokens=True) == texts


def test_gemma_has_no_space_before_a_text_though_its_file_does_not_say_so(tmp_path):
    original = trained(600, space_prefix=False)
    keys = sentencepiece_keys(original, space_prefix=False) | {"general.architecture": "gemma3"}
    del keys["tokenizer.ggml.add_space_prefix"]
    ours, _ = from_file(keys, tmp_path)
    turn = [original.bos_id(), original.piece_to_id("<start_of_turn>"), *original.encode("the class")]
    assert ours.encode("<start_of_turn>the class") == turn


GEMMA4_MARKS = ["<|turn>", "<turn|>", "<|tool_call>", "<|tool_response>", '<|"|>']


@pytest.fixture(scope="module")
def gemma4():
    """A tokenizer and its keys. The ids do not give the order of its merges."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = GemmaTokenizer().backend_tokenizer.normalizer
    trainer = trainers.BpeTrainer(vocab_size=900, limit_alphabet=80, show_progress=False)
    backend.train_from_iterator(awkward_texts()[:-1], trainer)
    model = json.loads(backend.to_str())["model"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    texts = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *byte_tokens, *sorted(model["vocab"])]
    original = GemmaTokenizer(
        vocab={text: number for number, text in enumerate(texts)},
        merges=list(map(tuple, model["merges"])),
        extra_special_tokens=GEMMA4_MARKS,
        add_bos_token=True,
    )
    keys = vocabulary_keys(original, 0)
    for kind, members in ((TokenType.BYTE, byte_tokens), (TokenType.USER_DEFINED, GEMMA4_MARKS[2:])):
        for number in original.convert_tokens_to_ids(members):
            keys["tokenizer.ggml.token_type"][number] = int(kind)
    return original, keys | {
        "general.architecture": "gemma4",
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.add_space_prefix": False,
    }


@pytest.mark.parametrize("says_bos", [True, False])
def test_gemma_4(tmp_path, gemma4, says_bos):
    original, keys = gemma4
    ours, ends = from_file(keys | {"tokenizer.ggml.add_bos_token": says_bos}, tmp_path)
    texts = awkward_texts(*GEMMA4_MARKS)
    expected = original(texts)["input_ids"]
    assert ours(texts)["input_ids"] == expected
    shown = original.batch_decode(expected, skip_special_tokens=True)
    assert ours.batch_decode(expected, skip_special_tokens=True) == shown
    assert ends == set(original.convert_tokens_to_ids(["<eos>", "<turn|>", "<|tool_response>"]))


@pytest.mark.parametrize("eos", ["<|endoftext|>", "<|end|>"])
def test_phi_3_has_no_white_space_after_its_marks(tmp_path, eos):
    marks = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>"]
    original = trained(600, space_prefix=True, user_defined=marks)
    end_of_text, user, assistant, end = original.piece_to_id(marks)
    keys = sentencepiece_keys(original, space_prefix=True, user_defined=marks)
    ours, ends = from_file(keys | {"tokenizer.ggml.eos_token_id": original.piece_to_id(eos)}, tmp_path)
    turn = ours.encode("<|user|>\nthe class\n<|end|>\n<|assistant|>\n", add_special_tokens=False)
    assert turn == [user, *original.encode("the class\n"), end, assistant]
    assert ours.encode("<|endoftext|>\n", add_special_tokens=False) == [end_of_text, *original.encode("\n")]
    assert end in ends


def test_a_sentencepiece_file_whose_scores_are_all_the_same(tmp_path):
    original = trained(2000, space_prefix=True)
    keys = sentencepiece_keys(original, space_prefix=True) | {"tokenizer.ggml.scores": [-1000.0] * 2000}
    ours, _ = from_file(keys, tmp_path)
    text = " ".join(topics["strings"].split())
    assert ours.encode(text) == original.encode(text, add_bos=True)


def test_llama_3_is_known_by_its_vocabulary_in_a_file_that_names_no_pre_tokenizer(tmp_path):
    original = TokenizersBackend(tokenizer_file=hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json"))
    ours, _ = from_file(byte_level_keys(original, "default"), tmp_path)  # SmolLM3 has Llama 3's
    assert ours(awkward_texts())["input_ids"] == original(awkward_texts(), verbose=False)["input_ids"]


def test_one_space_follows_a_control_token_whether_the_template_writes_it_or_not(tmp_path):
    original = trained(600, space_prefix=True)
    ours, ends = from_file(sentencepiece_keys(original, space_prefix=True), tmp_path)
    for text in ("<s>[INST] Hi", "<s> [INST] Hi"):
        assert ours.encode(text, add_special_tokens=False) == original.encode("[INST] Hi", add_bos=True)
    assert ends == {original.eos_id(), original.piece_to_id("<end_of_turn>")}


def test_a_file_may_say_that_no_space_follows_a_control_token(tmp_path):
    keys = sentencepiece_keys(trained(600, space_prefix=True), space_prefix=True)
    ours, _ = from_file(keys | {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, tmp_path)
    assert ours.tokenize("the<s>1") == ["\u2581the", "<s>", "1"]


def test_a_chat_model_ends_at_each_of_its_end_marks(tmp_path):
    marks = ["<|im_end|>", "<|endoftext|>"]
    original = byte_tokenizer(special=[*marks, "<|im_start|>"])
    _, ends = from_file(byte_level_keys(original, "gpt-2", 300), tmp_path)
    assert ends == set(original.convert_tokens_to_ids(["<|end|>", *marks]))


@pytest.mark.parametrize(
    ("marks", "eos", "expected"),
    [
        (["<|user|>", "<|assistant|>"], "<|endoftext|>", ["<|end|>"]),
        (["<|return|>", "<|call|>"], "<|return|>", ["<|return|>", "<|call|>"]),
        (["<|return|>", "<|call|>"], "<|end|>", ["<|return|>", "<|call|>"]),
    ],
    ids=["phi-4-mini", "harmony", "harmony-misnamed"],
)
def test_the_end_mark_ends_a_reply_in_phi_but_not_in_harmony(tmp_path, marks, eos, expected):
    original = byte_tokenizer(special=["<|endoftext|>", *marks])
    keys = byte_level_keys(original, "gpt-4o", 300)
    ours, ends = from_file(keys | {"tokenizer.ggml.eos_token_id": original.get_vocab()[eos]}, tmp_path)
    ours.chat_template = CHANNELS if "<|call|>" in marks else TOOLS_IN_SYSTEM
    assert with_reply_ends(ends, ours) == set(original.convert_tokens_to_ids(["<|endoftext|>", *expected]))
    assert ours.encode("<|end|>\n") == original.encode("<|end|>\n")
