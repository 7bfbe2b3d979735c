"""Turns a chat into a prompt, through the model's template."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import QUOTED_CHARACTERS, Incapable, RequestError
from ..generation import Chat, Image, ImageSource, Message, Tool
from . import harmony
from .formats import HARMONY, reasoning_format_of, reply_ends, tool_format_of
from .length import check_rough_length
from .rendering.calls import render_with_text_beside_calls
from .rendering.control import ControlTokens, new_mark
from .rendering.deadline import Overdue
from .rendering.history import recast
from .rendering.images import ImageMarks, has_images
from .rendering.inputs import Inputs
from .rendering.renderer import TemplateFailure, render
from .rendering.traits import TOOL, Prober, Traits, needs_tool_list, takes_tools


class ChatTemplate:
    """Turns a chat into a prompt's tokens, through the model's Jinja template.

    It first renders sample chats to learn the template's `Traits`. Each real chat then has its control
    tokens neutralised, is recast to fit those traits, and is rendered once. It is not safe to use from
    two threads. A prompt starts with `opening`, whether the template writes that or not.
    """

    def __init__(self, tokenizer: Any, opening: str = "") -> None:
        self._tokenizer = tokenizer
        self._opening = opening
        self.source: str = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.tool_format = tool_format_of(self.source)
        self.reasoning_format = reasoning_format_of(self.source)
        self.takes_tools = takes_tools(tokenizer)
        self._control = ControlTokens(tokenizer, self.source, self._reply_markup())
        self._reserved_variables = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }

        self._no_tools: list[Tool] | None = [] if needs_tool_list(tokenizer) else None
        prober = Prober(tokenizer, self._no_tools)
        self._traits = self._traits_of(prober)
        self._traits_with_tools = self._traits_of(Prober(tokenizer, [TOOL]))
        self.end_tokens = self._end_tokens(prober.after_reply())  # those that end the assistant's turn

    def encode(self, chat: Chat, field: str, ctx: int) -> list[int]:
        """The prompt's tokens. A chat that cannot be rendered raises a RequestError, which may name `field`.

        Only a text that is far longer than `ctx` is refused here. The caller checks the exact length.
        """
        tokens, _ = self.encode_with_images(chat, field, ctx)
        return tokens

    def encode_with_images(self, chat: Chat, field: str, ctx: int) -> tuple[list[int], list[Image]]:
        """Also the images that the prompt shows, in its order. One that has not been read is left out."""
        self._check_supported(chat, field)
        marks = ImageMarks()
        try:
            text = marks.expanded(self._render(chat, marks))
        except TemplateFailure as failure:
            cause = self._control.plain(str(failure))[:QUOTED_CHARACTERS]
            message = f"{field}: the model's chat template fails on this request: {cause}"
            if isinstance(failure.__cause__, Overdue):
                advice = "Send fewer messages or tools"
                raise RequestError(f"{message}. {advice}", field, "limit_exceeded") from failure
            raise RequestError(message, field) from failure
        if not text.lstrip().startswith(self._opening):
            text = self._opening + text
        check_rough_length(self._tokenizer, self._control.plain(text), ctx, field)
        return self._control.encode(text), marks.shown

    def _traits_of(self, prober: Prober) -> Traits:
        traits = prober.traits()
        if self.reasoning_format is HARMONY:  # its template shows these, but not as the model knows them
            return replace(traits, efforts=harmony.EFFORTS, text_beside_calls=False)
        return traits

    def _reply_markup(self) -> set[str]:
        if self.reasoning_format is HARMONY:  # its tags are those of every message, so they could forge one
            return set()
        return {
            tag for format in (self.tool_format, self.reasoning_format) if format for tag in format.markers
        }

    def _end_tokens(self, after_reply: str) -> frozenset[int]:
        ids = self._control.ids
        endings = [text for text in ids.keys() - self._reply_markup() if after_reply.startswith(text)]
        ends, inner = reply_ends(self.source)
        tags = ends | {max(endings, key=len)} if endings else ends
        return frozenset(ids[tag] for tag in tags - inner if tag in ids)

    def _check_supported(self, chat: Chat, field: str) -> None:
        if not self.source:
            message = "This model has no chat template; use /v1/completions, or serve it with --chat-template"
            raise RequestError(message, field, "unsupported_value")
        last = chat.messages[-1] if chat.messages else None
        if last and last.role == "user" and last.left_out:
            raise RequestError(
                f"{field}: the last message holds {last.left_out}, which the model cannot read; "
                "send text in its place",
                field,
                "unsupported_value",
            )
        if last and last.role == "user" and any(isinstance(part, ImageSource) for part in last.parts):
            message = f"{field}: the model is text-only, and the last message holds an image"
            raise Incapable(f"{message}; send text in its place", field, "vision")
        if last and last.tool_calls and chat.continue_last:
            message = f"{field}: a message with tool calls cannot be continued; send their results"
            raise RequestError(message, field)
        if last and has_images(last) and chat.continue_last:
            raise RequestError(
                f"{field}: a message with an image cannot be continued; add one after it", field
            )
        if reserved := self._reserved_variables.intersection(chat.template_variables):
            raise RequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")

    def _shown_tools(self, chat: Chat) -> list[Tool]:
        """tool_choice none bans a call's opening token. A bare call has none, so its tools are hidden."""
        if not (self.takes_tools and self.tool_format):
            return []
        if chat.tool_choice == "none" and self.tool_format.bare:
            return []
        return chat.tools

    def _render(self, chat: Chat, marks: ImageMarks) -> str:
        shown_tools = self._shown_tools(chat)
        traits = self._traits_with_tools if shown_tools else self._traits
        inputs = Inputs(self._control, self.reasoning_format, self.tool_format, traits)
        tools = [inputs.tool(tool) for tool in shown_tools] or self._no_tools
        variables = inputs.variables(chat)

        def text_of(messages: list[Message], open_reply: bool) -> str:
            run = partial(render, self._tokenizer, tools=tools, open_reply=open_reply, variables=variables)
            messages = recast(messages, traits, self.tool_format, continued=not open_reply)
            messages = marks.placed(messages, traits.parts)
            if self.tool_format and not traits.text_beside_calls:
                return render_with_text_beside_calls(run, messages, self.tool_format)
            return run(messages)

        messages = inputs.messages(replace(chat, messages=[*map(marks.marked, chat.messages)]))
        if not (chat.continue_last and messages):
            return text_of(messages, open_reply=True)
        # A template would close the last message, and may trim or split it. So it gets a mark in its place.
        *earlier, last = messages
        stand_in = replace(last, content=new_mark())
        start, found, _ = text_of([*earlier, stand_in], open_reply=False).partition(stand_in.content)
        if not found:
            raise TemplateFailure("it does not show the last message, so that cannot be continued")
        return self._continued(start, last.content)

    def _continued(self, start: str, content: str) -> str:
        """Content that opens its own reasoning takes the place of the empty one that a template writes."""
        tags = self.reasoning_format
        if tags is HARMONY:
            return self._continued_message(start, content)
        if tags and content.lstrip().startswith(tags.open):
            before, tag, after = start.rpartition(tags.open)
            if tag and re.fullmatch(rf"{tags.label}\s*({re.escape(tags.close)}\s*)?", after):
                return before + content
        return start + content

    def _continued_message(self, start: str, content: str) -> str:
        """Content that starts with the header of Harmony's reasoning goes on in that channel."""
        text = self._control.plain(content).lstrip()
        if not text.startswith(HARMONY.open):
            return start + content
        thought, close, answer = text.removeprefix(HARMONY.open).partition(HARMONY.close)
        neutralise: Callable[[str], str] = self._control.neutralise
        start = start.removesuffix(harmony.header(harmony.FINAL))
        return start + HARMONY.open + neutralise(thought) + close + neutralise(answer)
