"""Mistral's Tekken tokenizer, which transformers reads in three ways, by what is installed and saved."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, processors
from transformers import TokenizersBackend

from ..chat.vocabulary import byte_level_alphabet
from .files import read_values, unusable
from .gguf.byte_level import TEKKEN, splitter

TEKKEN_FILE = "tekken.json"
UNKNOWN, BOS, EOS = "<unk>", "<s>", "</s>"
# Files before version 7 do not list their special tokens.
EARLY_SPECIAL_TOKENS = (
    *(UNKNOWN, BOS, EOS, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
# The ids by which its vocabulary is known: the bytes, from 0 on, follow a thousand special tokens.
LANDMARKS = ((BOS, 1), (EOS, 2), ("\u0100", 1000), ("a", 1097))
CAPITALS = r"\p{Lu}"


def mend_pattern(backend: Tokenizer) -> None:
    """Many a tokenizer.json was converted with another family's pattern, which splits words elsewhere.

    transformers' `fix_mistral_regex` goes by the config, so it misses a model that was saved again, and
    would spoil one of Mistral's architecture with another vocabulary.
    """
    if not backend.pre_tokenizer or any(backend.token_to_id(token) != number for token, number in LANDMARKS):
        return
    saved = json.loads(backend.pre_tokenizer.__getstate__())
    patterns = [step.get("pattern", {}).get("Regex", "") for step in saved.get("pretokenizers", [saved])]
    if not any(CAPITALS in pattern for pattern in patterns):
        backend.pre_tokenizer = splitter(*TEKKEN.patterns)


def special_tokens(file: dict[str, Any]) -> list[str]:
    listed = sorted(file.get("special_tokens") or (), key=lambda token: token["rank"])
    named = [token["token_str"] for token in listed] or list(EARLY_SPECIAL_TOKENS)
    count = file["config"]["default_num_special_tokens"]
    return named + [f"<SPECIAL_{number}>" for number in range(len(named), count)]


def merges_of(ids: dict[str, int]) -> list[tuple[str, str]]:
    """The file holds none. Any two tokens that make a third may merge, and the lowest third goes first."""
    merges = []
    for token in ids:
        halves = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        known = [(left, right) for left, right in halves if left in ids and right in ids]
        merges += sorted(known, key=lambda pair: (ids[pair[0]], ids[pair[1]]))
    return merges


def converted(file: dict[str, Any]) -> Tokenizer:
    special = special_tokens(file)
    characters = {byte: character for character, byte in byte_level_alphabet().items()}
    used = file["vocab"][: file["config"]["default_vocab_size"] - len(special)]  # it holds more
    ids = {
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(characters): number
        for number, token in enumerate(used, len(special))
    }
    special_ids = {token: number for number, token in enumerate(special)}
    backend = Tokenizer(models.BPE(ids | special_ids, merges_of(ids), ignore_merges=True))
    backend.pre_tokenizer = splitter(file["config"]["pattern"])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS} $B", special_tokens=[(BOS, special_ids[BOS])]
    )
    return backend


def read_tekken(path: Path) -> Any:
    """A tokenizer without a chat template. Raises StartupError."""
    file = read_values(path, {})
    try:
        backend = converted(file)
    except KeyError as error:
        raise unusable(path, f"it lacks {error}") from error
    except Exception as error:  # tokenizers raises plain Exceptions
        raise unusable(path, f"it is no Tekken vocabulary: {error}") from error
    return TokenizersBackend(tokenizer_object=backend, unk_token=UNKNOWN, bos_token=BOS, eos_token=EOS)
