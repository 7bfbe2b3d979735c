"""Stored responses: previous_response_id, item_reference, and the store's bounds."""

import pytest

from tests.server.api.responses_support import MEGABYTE, chat_of, refusal, said, start, streamed, whole
from tokometer.api.fields import MAX_MESSAGES
from tokometer.api.openai_responses.stored import find, forget
from tokometer.api.store import Record, Shelf, Store
from tokometer.generation import Reasoning, Text, ToolCall

CUSTOM = [{"type": "custom", "name": "say"}]


@pytest.fixture
def shelf():
    return Shelf(8 * MEGABYTE)


def chain(shelf, turns, text):
    ids = [None]
    for _ in range(turns):
        ids.append(whole(start(shelf, input=text, previous_response_id=ids[-1]), Text("Yes"))["id"])
    return ids[1:]


def test_a_chain_brings_every_turn_but_no_instructions(shelf):
    first = whole(start(shelf, input="One", instructions="Old"), Text("1"))
    second = streamed(start(shelf, input="Two", previous_response_id=first["id"]), Text("2"))[-1]["response"]
    assert second["previous_response_id"] == first["id"]
    turns = [("user", "One"), ("assistant", "1"), ("user", "Two"), ("assistant", "2")]
    assert said(chat_of(shelf, previous_response_id=second["id"])) == turns
    third = chat_of(shelf, previous_response_id=second["id"], input="Three", instructions="New")
    assert said(third) == [("system", "New"), *turns, ("user", "Three")]


@pytest.mark.parametrize("typed", [{"type": "item_reference"}, {"type": None}, {}])
def test_a_reference_reads_as_its_item_does(shelf, typed):
    events = [Reasoning("Hmm"), Text("Né"), ToolCall("1", "add", "{}"), ToolCall("2", "say", '{"input":"a"}')]
    output = whole(start(shelf, input="Hi", tools=CUSTOM), *events)["output"]
    references = [typed | {"id": item["id"]} for item in output]
    assert chat_of(shelf, input=references, store=False) == chat_of(input=output)


def test_a_turn_keeps_the_items_that_it_referred_to(shelf):
    first = whole(start(shelf, input="Hi"), Text("1"))
    second = whole(start(shelf, input=[{"id": first["output"][0]["id"]}, {"content": "Go on"}]), Text("2"))
    forget(shelf, first["id"])
    assert [text for _, text in said(chat_of(shelf, previous_response_id=second["id"]))] == [
        "1",
        "Go on",
        "2",
    ]


def test_half_a_surrogate_pair_in_a_call_does_not_end_the_conversation(shelf):
    first = whole(start(shelf, input="Hi", tools=CUSTOM), ToolCall("1", "say", '{"input": "\\ud83d"}'))
    [call] = chat_of(shelf, previous_response_id=first["id"]).messages[-1].tool_calls
    assert call.arguments == '{"input":"\\ufffd"}'


def test_nothing_is_kept_under_store_false(shelf):
    response = whole(start(shelf, input="Hi", store=False), Text("1"))
    assert (response["store"], shelf.size) == (False, 0)


@pytest.mark.parametrize("unknown", ["msg_1", "msg_abc_0", "x" * 10_000])
def test_an_unknown_id_says_to_send_the_whole_conversation(unknown):
    previous = refusal(input="Hi", previous_response_id=unknown)
    item = refusal(input=[{"content": "Hi"}, {"type": "item_reference", "id": unknown}])
    assert (previous.status, previous.code) == (400, "previous_response_not_found")
    assert (item.status, item.code, item.param) == (404, "item_not_found", "input[1].id")
    for error in (previous, item):
        assert "Send the whole conversation" in error.message
        assert len(error.message) < 500


def test_a_lost_link_is_an_error_and_no_shorter_history(shelf):
    first, _, last = chain(shelf, 3, "Hi")
    assert forget(shelf, first)
    error = refusal(shelf, input="Hi", previous_response_id=last)
    assert (error.code, "earlier turn" in error.message) == ("previous_response_not_found", True)


def test_a_chain_takes_memory_in_proportion_to_its_length():
    short, long = Shelf(MEGABYTE), Shelf(MEGABYTE)
    chain(short, 10, "a" * 2000)
    chain(long, 40, "a" * 2000)
    assert long.size == pytest.approx(4 * short.size, rel=0.01)


def test_a_client_that_sends_its_whole_history_keeps_its_items_in_little_memory():
    shelf = Shelf(100_000)
    history = []
    for _ in range(20):
        history.append({"content": "a" * 1000})
        [item] = whole(start(shelf, input=history), Text("Yes"))["output"]
        history.append({"id": item["id"]})
    assert len(chat_of(shelf, input=history).messages) == 40


def test_stored_turns_count_towards_the_size_and_the_number_of_items(shelf):
    *_, last = chain(shelf, 3, "a" * 40_000)
    assert 120_000 < start(shelf, input="Hi", previous_response_id=last).recalled < 121_000
    assert refusal(shelf, room=100_000, input="Hi", previous_response_id=last).code == "limit_exceeded"
    many = [{"content": "a"}] * (MAX_MESSAGES - 5)
    assert refusal(shelf, input=many, previous_response_id=last).code == "limit_exceeded"


def test_each_reference_to_one_item_counts(shelf):
    [item] = whole(start(shelf, input="Hi"), Text("a" * 100_000))["output"]
    assert refusal(shelf, input=[{"id": item["id"]}] * 11).code == "limit_exceeded"


def test_the_least_recently_used_goes_first_and_what_cannot_fit_displaces_nothing():
    record = Record((b"a" * 1000,))
    shelf = Shelf(2 * record.size)
    shelf.put("old", record)
    shelf.put("unused", record)
    shelf.get("old")
    shelf.put("new", record)
    shelf.put("huge", Record((b"a" * 10_000,)))
    assert [name for name in ("old", "unused", "new", "huge") if shelf.get(name)] == ["old", "new"]
    assert shelf.size == 2 * record.size


def test_a_key_can_neither_read_nor_push_out_anothers():
    store = Store(100_000, ["ann", "bob"])
    [anns] = chain(store.shelf("ann"), 1, "Hi")
    bobs = [chain(store.shelf("bob"), 1, "a" * 10_000)[0] for _ in range(20)]
    assert store.shelf("bob").size <= 50_000
    assert (find(store.shelf("bob"), bobs[0]), find(store.shelf("bob"), anns)) == (None, None)
    assert find(store.shelf("ann"), anns)
