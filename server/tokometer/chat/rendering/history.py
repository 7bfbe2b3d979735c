"""Recasts a conversation into one that a template takes, and drops none of."""

import json
from dataclasses import replace
from itertools import takewhile

from ...generation import Message
from ..formats import ToolFormat, write_calls
from .calls import fit_calls, one_call_a_turn, pair_results
from .renderer import call_json
from .traits import Traits

# Stand-ins for a turn that a template insists on. Some templates refuse an empty reply.
FILLERS = {"user": Message("user"), "assistant": Message("assistant", "OK.")}


def recast(
    messages: list[Message], traits: Traits, format: ToolFormat | None, continued: bool = False
) -> list[Message]:
    """Each step changes only what the template would refuse or drop, and always in the same way, so that
    the next turn finds this one in the prefix cache. For a template that knows only users and assistants:

        given    system a, user b, assistant (a call), tool c, tool d
        recast   user a,   user b, assistant (the call as text), user c, user d
        joined   user a+b,         assistant (the call as text), user c+d
    """
    messages = fit_calls(pair_results(messages), traits)
    if not traits.empty_reply:
        messages = [message for message in messages if not is_empty_reply(message)]
    if not traits.calls:
        messages = [with_calls_as_text(message, format) for message in messages]
    messages = join_neighbours(messages, recast_roles(messages, traits), traits)
    if not traits.reasoning_before_answer:
        messages = without_old_reasoning(messages, continued)
    if not traits.several_calls:
        messages = one_call_a_turn(messages)
    # Where a tag opens a call, render_with_text_beside_calls keeps the text in its turn.
    if traits.any_order and not traits.text_beside_calls and (format is None or format.bare):
        messages = text_before_calls(messages)
    roles = {message.role for message in messages}
    lacks_user = "user" not in roles and not traits.no_user
    if lacks_user or (roles != {"system"} and not traits.any_start):
        messages = starting_with_user(messages)
    if not traits.any_order:
        messages = alternating(messages)
    if not traits.system_in_tool_loop:
        messages = system_in_last_question(messages)
    return messages


def is_empty_reply(message: Message) -> bool:
    return message.role == "assistant" and not (message.content or message.tool_calls)


def without_old_reasoning(messages: list[Message], continued: bool) -> list[Message]:
    """It stays before a call, and in a last message that is to be continued."""
    fitted = [message if message.tool_calls else replace(message, reasoning="") for message in messages]
    return fitted[:-1] + messages[-1:] if continued else fitted


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def with_calls_as_text(message: Message, format: ToolFormat | None) -> Message:
    if not message.tool_calls:
        return message
    if format:
        calls = write_calls(message.tool_calls, format)
    else:
        calls = "\n".join(
            json.dumps(call_json(call)["function"], ensure_ascii=False) for call in message.tool_calls
        )
    content = f"{message.content}\n{calls}" if message.content else calls
    return replace(message, content=content, tool_calls=[])


def recast_roles(messages: list[Message], traits: Traits) -> list[Message]:
    """A message of a role that the template has no form for, or none in that place, becomes the user's."""
    recast = []
    at_start = True  # only system messages have come so far
    call_ids: set[str] = set()  # of the assistant's last message
    for message in messages:
        if message.role == "assistant":
            call_ids = {call.id for call in message.tool_calls}
        shown = {
            "system": traits.system if at_start else traits.late_system,
            "tool": traits.results if message.tool_call_id in call_ids else traits.stray_results,
        }
        recast.append(message if shown.get(message.role, True) else Message("user", message.content))
        at_start = at_start and recast[-1].role == "system"
    return recast


def join_neighbours(originals: list[Message], recast: list[Message], traits: Traits) -> list[Message]:
    """Join the opening system messages, and neighbours that share a role only since they were recast.

    Other neighbours of one role are as the client sent them, and stay apart if the template lets them.
    """
    groups: list[list[Message]] = []
    previous_changed_role = False
    for original, message in zip(originals, recast, strict=True):
        changed_role = message.role != original.role
        same_role = bool(groups) and groups[-1][0].role == message.role != "tool"
        opening_system = len(groups) == 1 and message.role == "system"
        stay_apart = traits.any_order and (traits.two_replies or message.role != "assistant")
        if same_role and (changed_role or previous_changed_role or opening_system or not stay_apart):
            groups[-1].append(message)
        else:
            groups.append([message])
        previous_changed_role = changed_role
    return [
        replace(
            group[0],
            content=paragraphs(*(message.content for message in group)),
            reasoning=paragraphs(*(message.reasoning for message in group)),
            tool_calls=[call for message in group for call in message.tool_calls],
        )
        for group in groups
    ]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """What the assistant said beside its calls becomes a turn of its own."""
    recast = []
    for message in messages:
        if message.tool_calls and message.content:
            recast += [replace(message, tool_calls=[]), Message("assistant", tool_calls=message.tool_calls)]
        else:
            recast.append(message)
    return recast


def starting_with_user(messages: list[Message]) -> list[Message]:
    opening = list(takewhile(lambda message: message.role == "system", messages))
    turns = messages[len(opening) :]
    if not turns:
        return [Message("user", paragraphs(*(message.content for message in opening)))]
    return messages if turns[0].role == "user" else [*opening, FILLERS["user"], *turns]


def alternating(messages: list[Message]) -> list[Message]:
    """Calls and results count for neither side. So a user who speaks after a result needs a reply first."""
    recast = []
    due = "user"
    for message in messages:
        if message.role in FILLERS and not message.tool_calls:
            if message.role != due:
                recast.append(FILLERS[due])
            due = "assistant" if message.role == "user" else "user"
        recast.append(message)
    return recast


def system_in_last_question(messages: list[Message]) -> list[Message]:
    """Mistral's older templates put it there themselves, but only while that is the last message."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    if not questions or messages[0].role != "system" or messages[-1].role == "user":
        return messages
    last = questions[-1]
    question = Message("user", paragraphs(messages[0].content, messages[last].content))
    return [*messages[1:last], question, *messages[last + 1 :]]
