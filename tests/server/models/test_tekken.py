"""Mistral's tokenizers give the same ids, whichever files a folder has and whatever is installed."""

import base64
import json

import pytest
from tokenizers import Tokenizer
from transformers import MistralConfig
from transformers.integrations.mistral import tokenizer as mistral_integration
from transformers.models.auto import tokenization_auto

from tokometer.errors import StartupError
from tokometer.models.gguf.byte_level import TEKKEN, THREE_DIGITS, words
from tokometer.models.tekken import splitter
from tokometer.models.tokenizer import read_tokenizer

SPECIAL = 1000
TOKENS = [*(bytes([byte]) for byte in range(256)), b"aB", b"12", b"xy", b"xyz", b"unused"]
FILE = {
    "config": {
        "pattern": TEKKEN.patterns[0],
        "default_num_special_tokens": SPECIAL,
        "default_vocab_size": SPECIAL + len(TOKENS) - 1,
    },
    "vocab": [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(TOKENS)
    ],
}
TEXT = "[INST]aB12 xyzé"
# A capital starts a word and a digit is one, so only the last letters merge.
IDS = [
    1,
    3,
    *(SPECIAL + byte for byte in b"aB12 "),
    SPECIAL + 259,
    *(SPECIAL + byte for byte in "é".encode()),
]
OTHER_PATTERN = words(THREE_DIGITS)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps(FILE))
    return tmp_path


def read(folder):
    return read_tokenizer(folder, MistralConfig())


def convert(folder, pattern, **settings):
    tokenizer = read(folder)
    tokenizer.backend_tokenizer.pre_tokenizer = splitter(pattern)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_tekken_json_alone_is_enough(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token + messages[0].content + eos_token }}")
    tokenizer = read(folder)
    assert tokenizer.encode(TEXT) == IDS
    assert len(tokenizer) == FILE["config"]["default_vocab_size"]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "<s>a</s>"


def test_a_later_file_names_its_special_tokens(folder):
    names = ["<unk>", "<s>", "</s>", "[THINK]"]
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    (folder / "tekken.json").write_text(json.dumps(FILE | {"special_tokens": listed[::-1]}))
    assert read(folder).encode("[THINK]<SPECIAL_4>") == [1, 3, 4]


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "TokenizersBackend", "MistralCommonBackend", None])
def test_mistral_common_is_not_used_where_it_is_installed(folder, monkeypatch, named):
    convert(folder, TEKKEN.patterns[0], tokenizer_class=named)
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    assert read(folder).encode(TEXT) == IDS


def test_a_conversion_with_another_familys_pattern_is_mended(folder):
    convert(folder, OTHER_PATTERN)
    (folder / "tekken.json").unlink()
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids != IDS
    assert read(folder).encode(TEXT) == IDS


def test_another_vocabulary_keeps_its_pattern(folder):
    (folder / "tekken.json").write_text(
        json.dumps(FILE | {"config": FILE["config"] | {"default_num_special_tokens": 20}})
    )
    convert(folder, OTHER_PATTERN)
    assert read(folder).tokenize("aB12") == ["aB", "12"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [({"vocab": []}, "it lacks 'config'"), (FILE | {"vocab": 3}, "it is no Tekken vocabulary")],
)
def test_a_damaged_file_is_named(folder, file, cause):
    (folder / "tekken.json").write_text(json.dumps(file))
    with pytest.raises(StartupError, match=f"tekken.json: {cause}"):
        read(folder)
