"""Reads a folder's tokenizer, and finds its chat templates."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from ..errors import BadValue, StartupError
from . import rules
from .files import Values, read_text, read_values, unusable
from .tekken import TEKKEN_FILE, mend_pattern, read_tekken
from .templates import USED_TEMPLATES, Template

VOCABULARY_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
BYTE_ORDER_MARK = "\ufeff"  # an editor may put one at a file's start, and it would open every prompt


def read_tokenizer(folder: Path, config: Any) -> Any:
    """A fast tokenizer, whose chat template is untried. Raises StartupError."""
    settings = read_values(folder / "tokenizer_config.json", rules.TOKENIZER)
    if (folder / TEKKEN_FILE).exists() and not (folder / "tokenizer.json").exists():
        tokenizer = read_tekken(folder / TEKKEN_FILE)
        tokenizer.chat_template = saved_template(folder, settings)
        return tokenizer
    try:
        tokenizer = load(folder, config, settings)
    except Exception as error:  # transformers raises many kinds, and names no file
        for name in VOCABULARY_FILES:
            read_values(folder / name, {})
        for path in folder.glob("**/*.jinja"):
            read_text(path)
        raise StartupError(
            f"cannot build a tokenizer from tokenizer.json and tokenizer_config.json in {folder}: {error}"
        ) from error
    has_vocabulary = len(tokenizer) > len(tokenizer.added_tokens_decoder)
    if not has_vocabulary or not tokenizer.is_fast:
        raise StartupError(f"{folder} has no tokenizer.json")
    mend_pattern(tokenizer.backend_tokenizer)
    if config.model_type.startswith("gemma4") and tokenizer.bos_token:
        tokenizer.add_bos_token = True  # its chat models' files add none, and without one it repeats itself
    return tokenizer


def load(folder: Path, config: Any, settings: Values) -> Any:
    """Never through mistral-common, if that is installed: its backend has no template and no added tokens."""
    options: Values = {"trust_remote_code": False, "fix_mistral_regex": False}  # mend_pattern does that
    if settings.get("tokenizer_class") == "MistralCommonBackend":
        return TokenizersBackend.from_pretrained(folder, **options)
    return AutoTokenizer.from_pretrained(folder, config=config, mistral_format=False, **options)


def saved_template(folder: Path, settings: Values) -> str | dict[str, str] | None:
    """The chat template that transformers would have given the tokenizer."""
    path = folder / "chat_template.jinja"
    given = read_text(path) if path.exists() else settings.get("chat_template")
    return {each["name"]: each["template"] for each in given} if isinstance(given, list) else given


def folder_templates(folder: Path, tokenizer: Any) -> dict[str, Template]:
    """Those that chats use, by name."""
    given = tokenizer.chat_template
    holder = folder / "tokenizer_config.json"
    if not given:  # a multimodal checkpoint may keep it with its processor
        holder = folder / "chat_template.json"
        given = read_values(holder, rules.TEMPLATE).get("chat_template")
    if not given:
        return {}
    named = given if isinstance(given, dict) else {"default": given}
    used = {name: named[name].removeprefix(BYTE_ORDER_MARK) for name in USED_TEMPLATES if name in named}
    if not used:
        if (folder / "additional_chat_templates").is_dir():
            raise StartupError(f"{folder} has additional_chat_templates, but no chat_template.jinja; add one")
        raise unusable(holder, BadValue("chat_template", list(named), "should have one named default"))
    return {name: Template(source, origin(holder, name)) for name, source in used.items()}


def origin(holder: Path, name: str) -> str:
    """Where a template is written. A file of its own overrules the key in `holder`."""
    is_default = name == "default"
    path = holder.parent / (
        "chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"
    )
    if path.exists() and holder.name == "tokenizer_config.json":
        return str(path)
    return f"{holder}: chat_template" if is_default else f"{holder}: chat_template {name}"
