"""Builds the tokenizer that a GGUF file describes.

transformers can do that too, but it splits words as GPT-2 does for every dialect that it does not know.
"""

from typing import Any

from gguf import TokenType
from pydantic import StrictBool, StrictStr
from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from ..templates import USED_TEMPLATES, Template
from .byte_level import byte_level_tokenizer, read_dialect
from .header import Header, damage, refusal
from .metadata import Metadata
from .sentencepiece import sentencepiece_tokenizer
from .token_table import PREFIX, TokenTable, is_unicode, shown

TEMPLATE_KEY = "tokenizer.chat_template"
ROLE_NAMES = (("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token"))
UNSUPPORTED_SWITCHES = ("normalizer.lowercase", "normalizer.strip_accents")
END_ROLES = ("eos", "eot", "eom")
# A file names one end token, where generation_config.json has a list. These are the others of our families.
END_MARKS = (
    *("<|im_end|>", "<|endoftext|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>"),
    *("<turn|>", "<|tool_response>"),  # Gemma 4 opens the response to its own call
    *("<|end|>", "<|return|>", "<|call|>"),
)
PHI3_MARKS = frozenset(("<|end|>", "<|user|>", "<|assistant|>"))
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def bare_tokenizer(header: Header, table: TokenTable, kind: str) -> tuple[Tokenizer, bool]:
    """It has no added tokens yet. With it comes whether its kind starts a text with the BOS token."""
    keys = Metadata(header, PREFIX)
    for key in UNSUPPORTED_SWITCHES:
        if keys.get(key, StrictBool):
            raise keys.bad(key, "only false is supported")
    if kind == "gpt2":
        dialect = read_dialect(header, table)
        return byte_level_tokenizer(header, table, dialect), dialect.adds_bos
    if kind in ("llama", "gemma4"):
        return sentencepiece_tokenizer(header, table, lists_merges=kind == "gemma4"), True
    cause = f"its kind of tokenizer, {shown(kind)}, is not supported; serve the model's safetensors"
    raise refusal(header.path, cause)


def added_tokens(table: TokenTable, kind: str) -> list[AddedToken]:
    """Phi-3's swallow the white space after them, such as its template's newlines. No key says so."""
    is_phi3 = kind == "llama" and table.ids.keys() >= PHI3_MARKS
    controls = table.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    others = table.of_type(TokenType.USER_DEFINED)
    return [
        AddedToken(text, normalized=False, special=special, rstrip=is_phi3 and text not in PHI3_UNSTRIPPED)
        for texts, special in ((controls, True), (others, False))
        for text in texts
    ]


def build_tokenizer(header: Header, table: TokenTable) -> Any:
    """A fast tokenizer of transformers', with no chat template. Raises StartupError."""
    keys = Metadata(header, PREFIX)
    kind = keys.require("model", StrictStr)
    backend, adds_bos = bare_tokenizer(header, table, kind)
    tokens = added_tokens(table, kind)
    backend.add_tokens(tokens)
    # Gemma 4 always needs it, so llama.cpp too overrules a file that says otherwise.
    adds_bos = kind == "gemma4" or keys.get("add_bos_token", StrictBool, adds_bos)

    # transformers makes a special token of whatever has a role, and a stale id may name a word.
    added = {token.content for token in tokens}
    texts = {name: table.texts[table.roles[role]] for role, name in ROLE_NAMES if role in table.roles}
    named = {name: text for name, text in texts.items() if text in added}
    return TokenizersBackend(
        tokenizer_object=backend,
        add_bos_token=adds_bos and "bos_token" in named,
        add_eos_token=keys.get("add_eos_token", StrictBool, False) and "eos_token" in named,
        **named,
    )


def end_tokens(table: TokenTable) -> frozenset[int]:
    named = {table.roles[role] for role in END_ROLES if role in table.roles}
    marks = set(table.of_type(TokenType.CONTROL)).intersection(END_MARKS)
    return frozenset(named | {table.ids[mark] for mark in marks})


def embedded_templates(header: Header) -> dict[str, Template]:
    """Those that chats use, by transformers' names for them."""
    templates = {}
    for name in USED_TEMPLATES:
        key = TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}"
        if source := Metadata(header).get(key, Any):
            if not isinstance(source, str) or not is_unicode(source):
                raise damage(header.path, f"{key} is not UTF-8 text")
            templates[name] = Template(source, f"{header.path}: {key}")
    return templates
