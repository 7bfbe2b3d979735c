"""Puts the calls and results of a history in a form that a template takes."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from ...generation import Message, ToolCall
from ..formats import ToolFormat
from ..harmony import write_preamble
from ..reply import CALL_ID_LENGTH
from .control import new_mark
from .traits import Traits

SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}")
BROKEN_ARGUMENTS = "unparsed_arguments"  # the one argument of a call whose own are no JSON object


def short_id(call_id: str) -> str:
    if SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]


def turns_of(messages: list[Message]) -> list[list[Message]]:
    """Each assistant's message with all that follows it, up to the next."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "assistant" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def match_results(calls: list[ToolCall], messages: list[Message]) -> dict[int, int]:
    """For each call that was answered, the place of its result in `messages`.

    Results are matched by id. Ollama's clients send none, so the rest go by name, and then by order.
    """
    results = {place: message for place, message in enumerate(messages) if message.role == "tool"}
    rounds: list[tuple[list[str], dict[int, str | None]]] = [
        ([call.id for call in calls], {place: result.tool_call_id for place, result in results.items()}),
        ([call.name for call in calls], {place: result.name for place, result in results.items()}),
        ([""] * len(calls), dict.fromkeys(results, "")),
    ]
    matched: dict[int, int] = {}
    for call_keys, result_keys in rounds:
        taken = set(matched.values())
        waiting = defaultdict[str | None, deque[int]](deque)
        for place, key in result_keys.items():
            if place not in taken:
                waiting[key].append(place)
        for index, key in enumerate(call_keys):
            if index not in matched and waiting[key]:
                matched[index] = waiting[key].popleft()
    return matched


def pair_results(messages: list[Message]) -> list[Message]:
    """Give each call an id, and put the results straight after the calls, in the calls' order.

    Most templates show no ids, so that order is all that tells the model which result is whose.
    """
    paired: list[Message] = []
    for first, *rest in turns_of(messages):
        matched = match_results(first.tool_calls, rest)
        calls = [
            replace(call, id=call.id or short_id(f"{len(paired)} {index}"))
            for index, call in enumerate(first.tool_calls)
        ]
        paired.append(replace(first, tool_calls=calls))
        for index, place in sorted(matched.items()):
            paired.append(replace(rest[place], tool_call_id=calls[index].id, name=calls[index].name))
        moved = set(matched.values())
        paired += [message for place, message in enumerate(rest) if place not in moved]
    return paired


def fit_calls(messages: list[Message], traits: Traits) -> list[Message]:
    """Ids and arguments as the template wants them."""

    def fit_id(call_id: str | None) -> str:
        return call_id if call_id and traits.any_call_id else short_id(call_id or "")

    def fit(call: ToolCall) -> ToolCall:
        arguments = call.arguments
        if not (arguments.startswith("{") or traits.text_arguments):
            arguments = f"{{{json.dumps(BROKEN_ARGUMENTS)}: {arguments}}}"
        return ToolCall(fit_id(call.id), call.name, arguments)

    return [
        replace(message, tool_call_id=fit_id(message.tool_call_id))
        if message.role == "tool"
        else replace(message, tool_calls=[fit(call) for call in message.tool_calls])
        for message in messages
    ]


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call of a turn becomes a turn of its own, followed by its result. The results must be paired."""
    recast = []
    for first, *others in turns_of(messages):
        rest = deque(others)
        if not first.tool_calls:
            recast.append(first)
        for index, call in enumerate(first.tool_calls):
            recast.append(replace(Message("assistant") if index else first, tool_calls=[call]))
            if rest and rest[0].tool_call_id == call.id:
                recast.append(rest.popleft())
        recast += rest
    return recast


def render_with_text_beside_calls(
    render: Callable[[list[Message]], str], messages: list[Message], format: ToolFormat
) -> str:
    """Some templates drop what the assistant said beside a call. Mistral's also refuse it as another turn.

    gpt-oss's shows it as reasoning, and Gemma 4's after the results. So a numbered mark on the call's name
    shows where to put that text back: before the tag that opens the call.
    """
    mark = new_mark()
    marked = []
    dropped = {}
    for number, message in enumerate(messages):
        if message.tool_calls and message.content:
            first, *others = message.tool_calls
            text = message.content
            dropped[str(number)] = write_preamble(text) if format.body == "harmony" else text + format.padding
            calls = [replace(first, name=f"{mark}{number}{mark}{first.name}"), *others]
            message = replace(message, content=text if format.bare else "", tool_calls=calls)
        marked.append(message)
    *pieces, end = render(marked).split(mark)
    restored = []
    for piece, label in zip(pieces[::2], pieces[1::2], strict=True):
        before, tag, after = piece.rpartition(format.open)
        text = dropped.pop(label, "") if tag else ""  # only once, since a result may repeat the name
        restored += [before, text, tag, after]
    return "".join([*restored, end])
