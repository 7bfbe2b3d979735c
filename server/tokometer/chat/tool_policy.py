"""Decides what becomes of tools that a model cannot call."""

import logging
from dataclasses import replace

from ..errors import RequestError
from ..generation import Chat
from .template import ChatTemplate

log = logging.getLogger("tokometer.chat")

BUILT_IN = "this server runs no built-in tools, such as web search"


class ToolPolicy:
    """Leaves such tools out, unless a call is required: some clients send their tools with every chat.

    The log gets one warning for each cause, the first time that it applies to this model.
    """

    def __init__(self, model: str, template: ChatTemplate) -> None:
        self._model = model
        self._warned: set[str] = set()
        self._obstacle = None  # why the model can call no tool at all
        if not template.takes_tools:
            self._obstacle = "the model's chat template does not support tools"
        elif not template.tool_format:
            self._obstacle = "the model's chat template asks for calls in a format that this server lacks"

    def apply(self, chat: Chat) -> Chat:
        """The chat with only such tools as the model can call. Raises a RequestError if it needs others."""
        if chat.tool_choice == "required":
            self._check_required(chat)
        if chat.has_built_in_tools:
            self._warn(BUILT_IN)
        if chat.tools and self._obstacle:
            self._warn(self._obstacle)
            return replace(chat, tools=[])
        if chat.tools and not chat.callable_tools:  # allowed_tools may leave none
            return replace(chat, tool_choice="none")
        return chat

    def _check_required(self, chat: Chat) -> None:
        if chat.tools and self._obstacle:
            message = f"tools: {self._obstacle}; serve another model, or set tool_choice to auto"
            raise RequestError(message, "tools", "unsupported_value")
        narrowed = chat.required_tool is not None or chat.allowed_tools is not None
        if chat.has_built_in_tools and not (narrowed and chat.callable_tools):
            message = f"tools: {BUILT_IN}; leave them out, or set tool_choice to auto"
            raise RequestError(message, "tools", "unsupported_value")
        if not chat.callable_tools:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            log.warning("Leaving tools out of requests for %s: %s. This is said once.", self._model, cause)
