"""Finds out what a chat template accepts. None declares it, and many silently drop the rest."""

from dataclasses import dataclass, replace
from typing import Any

from ...generation import ImageSource, Message, Tool, ToolCall
from .renderer import TemplateFailure, render

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PROBE = "tokometer_probe"  # text that no template writes by itself
USER = Message("user", "the question")
REPLY = Message("assistant", "the reply")
CALL = ToolCall("123456789", "probe_function", "{}")  # Mistral's templates insist on nine characters
TOOL = Tool("probe_tool")
CALLING = Message("assistant", tool_calls=[CALL])
RESULT = Message("tool", "the result", tool_call_id=CALL.id, name=CALL.name)


@dataclass(frozen=True)
class Traits:
    """What a template shows in the prompt, without failing."""

    system: bool  # a system message at the start
    system_in_tool_loop: bool  # also when the last message is not the user's
    late_system: bool
    no_user: bool  # a chat need not hold a user's message
    any_start: bool  # the first turn need not be the user's
    any_order: bool  # user and assistant need not alternate
    two_replies: bool  # in a row, without running them together
    empty_reply: bool
    reasoning: bool  # from a field of its own
    reasoning_before_answer: bool  # an earlier answer that comes with its reasoning is still an answer
    calls: bool
    several_calls: bool  # in one turn
    text_beside_calls: bool  # and ahead of them
    any_call_id: bool
    text_arguments: bool  # that are no JSON object
    results: bool
    stray_results: bool  # that answer no call
    type_lists: bool  # in a tool's schema, such as ["string", "null"]
    parts: bool  # a content that is a list of texts and images
    efforts: tuple[str, ...]


class Prober:
    """Renders sample chats, either with tools or without: a model may have one template for each."""

    def __init__(self, tokenizer: Any, tools: list[Tool] | None) -> None:
        self._tokenizer = tokenizer
        self._tools = tools

    def text(self, *messages: Message, **variables: Any) -> str:
        """Empty if the template refuses the sample."""
        try:
            return render(self._tokenizer, list(messages), self._tools, False, variables)
        except TemplateFailure:
            return ""

    def shows(self, *messages: Message) -> bool:
        return PROBE in self.text(*messages)

    def traits(self) -> Traits:
        system = Message("system", PROBE)
        user = Message("user", PROBE)
        reply = Message("assistant", PROBE)
        result = replace(RESULT, content=PROBE)
        calls = self._shows_call(replace(CALL, name=PROBE))
        second_call = ToolCall("987654321", PROBE, "{}")
        return Traits(
            system=self.shows(system, USER),
            system_in_tool_loop=self.shows(system, USER, REPLY),
            late_system=self._keeps_late_system(system),
            no_user=self._takes_lone_system(),
            # Llama 3 takes the first turn for the user's, whoever's it is.
            any_start=self.text(reply, USER) not in ("", self.text(user, USER)),
            any_order=self.shows(USER, user) and self.shows(USER, REPLY, reply, USER),
            two_replies=self._keeps_replies_apart(calls),
            empty_reply=self.shows(USER, Message("assistant"), user),
            reasoning=self.shows(USER, replace(REPLY, reasoning=PROBE)),
            reasoning_before_answer=self._keeps_answer_after_reasoning(),
            calls=calls,
            several_calls=self.shows(USER, replace(CALLING, tool_calls=[CALL, second_call])),
            text_beside_calls=PROBE
            in self.text(USER, replace(CALLING, content=PROBE)).rpartition(CALL.name)[0],
            any_call_id=self._shows_call(replace(CALL, name=PROBE, id="call_1")),
            text_arguments=self._shows_call(replace(CALL, arguments=f'"{PROBE}"')),
            results=self.shows(USER, CALLING if calls else REPLY, result),
            stray_results=self.shows(USER, REPLY, result) and self.shows(USER, result),
            type_lists=self._takes_type_lists(),
            parts=self._takes_parts(),
            efforts=tuple(effort for effort in EFFORTS if self._takes_effort(effort)),
        )

    def after_reply(self) -> str:
        """The text that follows an assistant's turn."""
        reply = Message("assistant", PROBE)
        at_end = self.text(USER, reply).partition(PROBE)[2].strip()
        return at_end or self.text(USER, reply, USER).partition(PROBE)[2].strip()

    def _shows_call(self, call: ToolCall) -> bool:
        return self.shows(USER, replace(CALLING, tool_calls=[call]))

    def _keeps_late_system(self, system: Message) -> bool:
        """Those that mistral-common writes move it ahead of the last question."""
        is_shown = PROBE in self.text(USER, REPLY, system, USER).partition(REPLY.content)[2]
        return is_shown and PROBE not in self.text(USER, system).partition(USER.content)[0]

    def _keeps_replies_apart(self, shows_calls: bool) -> bool:
        """One that joins a reply to the call after it may then refuse the two."""
        if shows_calls and not self.text(USER, REPLY, CALLING):
            return False
        return REPLY.content + PROBE not in self.text(USER, REPLY, Message("assistant", PROBE), USER)

    def _keeps_answer_after_reasoning(self) -> bool:
        """Unsloth's template for gpt-oss would show the answer as the reasoning."""
        text = self.text(USER, replace(REPLY, reasoning=PROBE), USER)
        return PROBE in text or text == self.text(USER, REPLY, USER)

    def _takes_lone_system(self) -> bool:
        """Mistral's templates show the tools only beside a user's message."""
        text = self.text(Message("system", PROBE))
        shows_tools = all(tool.name in text for tool in self._tools or ())
        return PROBE in text and shows_tools and text != self.text(Message("user", PROBE))

    def _takes_parts(self) -> bool:
        """A template that does not would show the list as Python writes it, or nothing of the image."""
        text = self.text(Message("user", parts=(PROBE,)))
        with_image = self.text(Message("user", parts=(PROBE, ImageSource(""))))
        return PROBE in with_image and f"'{PROBE}'" not in with_image and text != with_image

    def _takes_type_lists(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": ["string", "null"], "description": ""}}}
        return bool(Prober(self._tokenizer, [Tool("f", parameters=parameters)]).text(USER))

    def _takes_effort(self, effort: str) -> bool:
        return bool(self.text(USER, reasoning_effort=effort, enable_thinking=effort != "none"))


def takes_tools(tokenizer: Any) -> bool:
    return Prober(tokenizer, [Tool(PROBE)]).shows(USER)


def needs_tool_list(tokenizer: Any) -> bool:
    """Some templates loop over the tools even when there are none."""
    return not Prober(tokenizer, None).text(USER)
