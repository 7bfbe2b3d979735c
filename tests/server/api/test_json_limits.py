"""Reading and writing JSON in pieces gives what one call would."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokometer.api.app  # noqa: F401 (defines every schema)
from tokometer.api import body, json_pieces
from tokometer.api.fields import Schema
from tokometer.errors import RequestError
from tokometer.json_size import JsonCounter
from tokometer_exporter.responses import to_json

TEXT = st.text('a,:[{"\\é🦙', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXT, inner, max_size=5),
)


def containers_in(value):
    if not isinstance(value, list | dict):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [value, *(inner for item in items for inner in containers_in(item))]


@given(VALUES, st.integers(1, 9))
def test_the_count_does_not_depend_on_where_the_text_is_cut(value, step):
    text = json.dumps(value)
    counter = JsonCounter()
    for start in range(0, len(text), step):
        counter.feed(text[start : start + step])
    containers = containers_in(value)
    assert counter.size.containers == len(containers)
    assert counter.size.values == sum(len(each) or 1 for each in containers)
    assert counter.size.keys == sum(len(each) for each in containers if isinstance(each, dict))


@given(VALUES, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.booleans())
def test_slices_and_either_scanner_read_the_same(value, step, encoding, in_python):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "SLICE_LENGTH", step)
        patch.setattr(body, "MANY_KEYS", 0 if in_python else 10**6)
        assert body.parse_json(json.dumps({"a": value}, ensure_ascii=False).encode(encoding)) == {"a": value}


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(("character", "width"), [("a", 1), ("é", 1), ("ā", 2), ("語", 2), ("🦙", 4)])
def test_the_widest_character_sets_the_memory_of_all(character, width, escaped):
    text = json.dumps(character + "a" * 100, ensure_ascii=escaped)
    counter = JsonCounter()
    for each in text:
        counter.feed(each)
    assert len(text) + counter.size.parsed_bytes == len(text) * width


@given(VALUES)
def test_pieces_join_to_the_whole(value):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PIECE_VALUES", "CHARACTERS_PER_VALUE", "PIECE_CHARACTERS", "BATCH_ITEMS"):
            patch.setattr(json_pieces, name, 2)
        assert json_pieces.json_text(value) == to_json(value)


def test_no_piece_is_large_and_a_mapped_array_is_made_as_it_is_written():
    made = []
    numbers = list(range(100_000))
    lazy = json_pieces.mapped(lambda number: made.append(number) or number, numbers)
    value = {"lazy": lazy, "text": "a" * 10**6, "nested": [[numbers]]}
    pieces = json_pieces.json_pieces(value)
    start = [next(pieces) for _ in range(5)]
    assert 0 < len(made) < 100
    whole = [*start, *pieces]
    assert max(map(len, whole)) <= json_pieces.PIECE_CHARACTERS
    assert "".join(whole) == to_json(value | {"lazy": numbers})


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("9" * 310, "too large"),
        (json.dumps({str(key): "" for key in range(65_537)}), "more than 65536 keys"),
        (json.dumps([[]] * 131_072), "more than 131072 arrays and objects"),
    ],
    ids=range(3),
)
def test_what_would_stop_other_threads_is_refused(value, said):
    with pytest.raises(RequestError, match=said):
        body.parse_json(f'{{"a": {value}}}'.encode())


def subclasses(parent):
    return [each for child in parent.__subclasses__() for each in (child, *subclasses(child))]


def list_schemas(node):
    """A plain validator does its own reading, and a serialiser does none."""
    if isinstance(node, list):
        return [found for item in node for found in list_schemas(item)]
    if not isinstance(node, dict) or node.get("type") == "function-plain":
        return []
    inner = [value for key, value in node.items() if key not in ("serialization", "metadata")]
    return [node] * (node.get("type") == "list") + list_schemas(inner)


def test_every_list_in_a_request_stops_at_its_first_wrong_item():
    lists = [
        (schema, each)
        for schema in subclasses(Schema)
        for each in list_schemas(schema.__pydantic_core_schema__)
    ]
    assert lists
    assert {schema.__name__ for schema, each in lists if not each.get("fail_fast")} == set()
