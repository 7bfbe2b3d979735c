"""Tries chat templates before a model is served with them."""

import logging
import traceback
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateSyntaxError

from ..chat.rendering.renderer import TemplateFailure, render
from ..chat.rendering.traits import PROBE, TOOL
from ..errors import QUOTED_CHARACTERS, StartupError
from ..generation import Message, Tool

log = logging.getLogger(__name__)

USED_TEMPLATES = ("default", "tool_use")  # transformers picks one of these for a chat
STRINGS_AS_PARTS = (
    "{% set given = namespace(messages=[]) %}{% for m in messages %}"
    "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{% set given.messages = given.messages + [dict(m, content=parts)] %}"
    "{% endfor %}{% set messages = given.messages %}"
)


class Template(NamedTuple):
    source: str
    origin: str  # the file, or the file and the key


def working_templates(
    tokenizer: Any, templates: Mapping[str, Template], advice: str
) -> str | dict[str, str] | None:
    """A model's own templates as a tokenizer holds them, once each has rendered a chat."""
    if not templates:
        return None
    templates = {name: taking_strings(tokenizer, template) for name, template in templates.items()}
    prompts = [simplest_prompts(tokenizer, template, advice) for template in templates.values()]
    if not any(PROBE in text for text in prompts):
        log.warning(
            "%s leaves the user's text out of the prompt, so chats are refused; completions are served",
            " and ".join(template.origin for template in templates.values()),
        )
        return None
    sources = {name: template.source for name, template in templates.items()}
    if len(sources) == 1:
        return next(iter(sources.values()))
    return sources


def taking_strings(tokenizer: Any, template: Template) -> Template:
    """Some multimodal templates show a content only if it is a list of parts."""
    adapted = template._replace(source=STRINGS_AS_PARTS + template.source)
    for candidate in (template, adapted):
        with suppress(TemplateFailure):
            variables = {"chat_template": candidate.source}
            if PROBE in render(tokenizer, [Message("user", PROBE)], None, True, variables):
                return candidate
    return template


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"cannot read the chat template {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"the chat template {path} is not UTF-8 text; save it as that") from error


def chosen_template(tokenizer: Any, path: Path) -> str:
    """The template that the operator gave in place of the model's. Raises StartupError."""
    template = taking_strings(tokenizer, Template(read_template(path), str(path)))
    advice = "Give a Jinja template, such as the model's chat_template.jinja"
    if PROBE not in simplest_prompts(tokenizer, template, advice):
        raise StartupError(f"{path} leaves the user's text out of the prompt. {advice}")
    return template.source


def simplest_prompts(tokenizer: Any, template: Template, advice: str) -> str:
    """The prompts for one question, with and without a system message and tools. At least one must render."""
    question = Message("user", PROBE)
    chats = ([question], [Message("system", "Be brief."), question])
    tool_lists: tuple[list[Tool] | None, ...] = (None, [], [TOOL])
    prompts = []
    failures = []
    for messages, tools in product(chats, tool_lists):
        try:
            prompts.append(render(tokenizer, messages, tools, True, {"chat_template": template.source}))
        except TemplateFailure as failure:
            failures.append(failure)
    if not prompts:
        raise StartupError(f"{template.origin} {describe(failures[0])}. {advice}") from failures[0]
    return "".join(prompts)


def describe(failure: TemplateFailure) -> str:
    cause = failure.__cause__
    if isinstance(cause, TemplateSyntaxError):
        return f"has a syntax error in line {cause.lineno}: {str(cause.message).rstrip('.')}"
    frames = traceback.extract_tb(cause.__traceback__ if cause else None)
    lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
    place = f" in line {lines[-1]}" if lines else ""
    return f"fails{place} on a chat of one question: {str(failure)[:QUOTED_CHARACTERS].rstrip('.')}"
