"""What a template is given in place of a client's schemas, and how long it may run."""

import asyncio
import json
import threading
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.checkpoints import byte_tokenizer
from tests.support.templates import CHANNELS, OPEN_TURNS, THINKING_PARTS
from tests.templates.histories import TOOLS, assistant, call, result, user
from tests.templates.matrix import Subject
from tokometer.chat.rendering import deadline
from tokometer.chat.rendering.renderer import render
from tokometer.chat.rendering.schemas import MAX_INLINED_CHARACTERS, SchemaInliner
from tokometer.errors import RequestError
from tokometer.generation import Chat, Tool
from tokometer.workers import Abandoned, Worker

ENDLESS = (
    "{% if messages[0].content == 'slow' %}{% for i in range(99999) %}{% for j in range(99999) %}"
    "{% if messages[0].name %}{% endif %}{% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}"
)
STRING = {"type": "string"}


def test_a_template_that_takes_too_long_is_refused(monkeypatch):
    subject = Subject(ENDLESS)
    with monkeypatch.context() as patch:
        patch.setattr(deadline, "MAX_RENDER_SECONDS", 0.05)
        with pytest.raises(RequestError, match=r"over 0\.05 s of processor time\. Send fewer") as refusal:
            subject.encode(Chat([user("slow")]))
    assert refusal.value.code == "limit_exceeded"
    assert subject.prompt(Chat([user("quick")])) == "quick"


def test_a_template_stops_when_its_client_has_left():
    tokenizer = byte_tokenizer(ENDLESS)
    started = threading.Event()
    left = threading.Event()
    endings = []

    def work():
        started.set()
        left.wait()
        try:
            render(tokenizer, [user("slow")], None, True, {})
        except Exception as error:
            endings.append(type(error))

    async def leave():
        worker = Worker("test")
        request = asyncio.create_task(worker.run(0, work))
        await asyncio.to_thread(started.wait)
        request.cancel()
        left.set()
        await worker.run(0, list)

    asyncio.run(leave())
    assert endings == [Abandoned]


def test_gemmas_scans_end_with_what_they_seek_and_its_filter_spares_parameters():
    template = """{# <|tool_response> #}{% set next_nt = namespace() %}{% set standard_keys = ['type'] %}
    {%- for m in messages %}{{ m.content }}{%- set next_nt.found = true -%}{% endfor %}
    {%- for key, value in given %}{%- if key not in standard_keys -%} {{ value }}{% endif %}{% endfor %}"""
    variables = {"given": [["type", {}], ["type", "object"]]}
    assert render(byte_tokenizer(template), [user("a"), user("b")], None, True, variables) == "a{}"


def test_reasoning_is_a_part_of_the_content_where_the_template_looks_for_one():
    history = [user("Q"), assistant("So.", call("A"), reasoning="Hm."), result("1")]
    assert "[THINK]Hm.[/THINK]So.[TOOL_CALLS]" in Subject(THINKING_PARTS).prompt(Chat(history, TOOLS))


class Address(BaseModel):
    street: str


class Parcel(BaseModel):
    to: list[Address] | None
    unit: Literal["g", "kg"] | None
    inner: "Parcel | None"


def test_pydantics_references_and_nulls_are_spelled_out():
    shown = SchemaInliner().spelled_out(Parcel.model_json_schema())["properties"]
    assert shown == {
        "to": {"type": "array", "items": Address.model_json_schema(), "nullable": True, "title": "To"},
        "unit": {"type": "string", "enum": ["g", "kg"], "nullable": True, "title": "Unit"},
        "inner": {"type": "object", "nullable": True},
    }


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"type": ["string", "null"], "enum": ["a", None]}, STRING | {"enum": ["a"], "nullable": True}),
        ({"allOf": [{"$ref": "#/$defs/s"}], "description": "d"}, STRING | {"description": "d"}),
        *((same, same) for same in ({"$ref": "#/none"}, {"$ref": 1}, {"type": ["string", "integer"]}, True)),
    ],
)
def test_other_forms_of_a_parameter(given, shown):
    schema = {"properties": {"$ref": given}, "$defs": {"s": STRING}}
    assert SchemaInliner().spelled_out(schema)["properties"] == {"$ref": shown}


@pytest.mark.parametrize("width", [1, 10])
def test_references_cannot_multiply_a_schema_without_end(width):
    levels = {
        str(level): {"properties": {str(key): {"$ref": f"#/$defs/{level + 1}"} for key in range(width)}}
        for level in range(1000)
    }
    shown = SchemaInliner().spelled_out({"$ref": "#/$defs/0", "$defs": levels})["properties"]
    assert "properties" in shown["0"]
    assert len(json.dumps(shown)) < MAX_INLINED_CHARACTERS


@pytest.mark.parametrize("source", [CHANNELS, OPEN_TURNS], ids=["harmony", "gemma"])
def test_templates_with_a_notation_of_their_own_get_the_spelled_out_schema(source):
    tool = Tool("f", None, {"properties": {"a": {"type": ["string", "null"]}}})
    assert "nullable" in Subject(source).prompt(Chat([user("Q")], [tool]))
