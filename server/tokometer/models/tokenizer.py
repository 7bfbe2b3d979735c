"""Reads a checkpoint's tokenizer, and tries its chat template."""

import logging
import traceback
from itertools import product
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from ..chat.rendering.renderer import TemplateFailure, render
from ..chat.rendering.traits import PROBE, TOOL
from ..errors import QUOTED_CHARACTERS, StartupError
from ..generation import Message, Tool
from . import rules
from .config import BadValue
from .files import read_text, read_values, unusable

log = logging.getLogger(__name__)

VOCABULARY_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
USED_TEMPLATES = ("default", "tool_use")  # transformers picks one of these for a chat
BYTE_ORDER_MARK = "\ufeff"  # an editor may put one at a file's start, and it would open every prompt


def read_tokenizer(folder: Path, config: Any) -> Any:
    """A fast tokenizer, whose chat template works or is None. Raises StartupError."""
    read_values(folder / "tokenizer_config.json", rules.TOKENIZER)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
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
    tokenizer.chat_template = working_templates(folder, tokenizer)
    return tokenizer


def working_templates(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """The template, or the named ones that chats use, once each has rendered a chat."""
    given = tokenizer.chat_template
    holder = folder / "tokenizer_config.json"
    if not given:  # a multimodal checkpoint may keep it with its processor
        holder = folder / "chat_template.json"
        given = read_values(holder, rules.TEMPLATE).get("chat_template")
    if not given:
        return None
    named = given if isinstance(given, dict) else {"default": given}
    used = {name: named[name].removeprefix(BYTE_ORDER_MARK) for name in USED_TEMPLATES if name in named}
    if not used:
        if (folder / "additional_chat_templates").is_dir():
            raise StartupError(f"{folder} has additional_chat_templates, but no chat_template.jinja; add one")
        raise unusable(holder, BadValue("chat_template", list(named), "should have one named default"))

    origins = {name: origin(holder, name) for name in used}
    prompts = [simplest_prompts(tokenizer, source, origins[name]) for name, source in used.items()]
    if not any(PROBE in text for text in prompts):
        log.warning(
            "%s leaves the user's text out of the prompt, so chats are refused; completions are served",
            " and ".join(origins.values()),
        )
        return None
    return used if isinstance(given, dict) else used["default"]


def origin(holder: Path, name: str) -> str:
    """Where a template is written. A file of its own overrules the key in `holder`."""
    is_default = name == "default"
    path = holder.parent / (
        "chat_template.jinja" if is_default else f"additional_chat_templates/{name}.jinja"
    )
    if path.exists() and holder.name == "tokenizer_config.json":
        return str(path)
    return f"{holder}: chat_template" if is_default else f"{holder}: chat_template {name}"


def simplest_prompts(tokenizer: Any, source: str, where: str) -> str:
    """The prompts for one question, with and without a system message and tools. At least one must render."""
    question = Message("user", PROBE)
    chats = ([question], [Message("system", "Be brief."), question])
    tool_lists: tuple[list[Tool] | None, ...] = (None, [], [TOOL])
    prompts = []
    failures = []
    for messages, tools in product(chats, tool_lists):
        try:
            prompts.append(render(tokenizer, messages, tools, True, {"chat_template": source}))
        except TemplateFailure as failure:
            failures.append(failure)
    if not prompts:
        raise StartupError(
            f"{where} {describe(failures[0])}. Correct the template, or remove it to serve completions only"
        ) from failures[0]
    return "".join(prompts)


def describe(failure: TemplateFailure) -> str:
    cause = failure.__cause__
    if isinstance(cause, TemplateSyntaxError):
        return f"has a syntax error in line {cause.lineno}: {str(cause.message).rstrip('.')}"
    frames = traceback.extract_tb(cause.__traceback__ if cause else None)
    lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
    place = f" in line {lines[-1]}" if lines else ""
    return f"fails{place} on a chat of one question: {str(failure)[:QUOTED_CHARACTERS].rstrip('.')}"
