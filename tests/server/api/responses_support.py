"""Drives the Responses adapter with no model behind it."""

import asyncio
import json
import secrets
from types import SimpleNamespace

import pytest

from tests.support.server import stream_payloads
from tokometer.api.body import parse_json
from tokometer.api.json_pieces import json_text
from tokometer.api.openai_responses import OpenAiResponse
from tokometer.api.store import Shelf
from tokometer.errors import RequestError
from tokometer.generation import End
from tokometer.sampling import SamplingParams
from tokometer_exporter.records import Work

MEGABYTE = 1 << 20


class Reader:
    held = 0

    def hold(self, nbytes):
        self.held += nbytes

    async def parse(self, body, read):
        return read(parse_json(body))


async def inline(call):
    return call()


def start(shelf=None, room=MEGABYTE, **body):
    adapter = OpenAiResponse(body, f"resp_{secrets.token_hex(12)}")
    adapter.model = "m"
    reader = Reader()
    asyncio.run(adapter.recall(shelf or Shelf(MEGABYTE), room, reader))
    adapter.recalled = reader.held
    adapter.job = SimpleNamespace(
        prepared=SimpleNamespace(sampling=SamplingParams(**adapter.generation.sampling)),
        account=SimpleNamespace(work=Work()),
        reasoning_tokens=0,
    )
    return adapter


def chat_of(shelf=None, **body):
    return start(shelf, **body).generation.source


def refusal(shelf=None, **body):
    with pytest.raises(RequestError) as caught:
        start(shelf, **body)
    return caught.value


def whole(adapter, *events, finish="stop"):
    response = adapter.whole([(0, event) for event in (*events, End(finish))])
    asyncio.run(adapter.store(inline))
    return json.loads(json_text(response))


def streamed(adapter, *events, finish="stop"):
    opening = adapter.opening()
    rest = adapter.stream([(0, event) for event in (*events, End(finish))], last=True)
    asyncio.run(adapter.store(inline))
    return stream_payloads("".join([*opening, *rest]))


def said(chat):
    return [(message.role, message.content) for message in chat.messages]
