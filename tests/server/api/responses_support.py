"""Drives the Responses adapter with no model behind it."""

import asyncio
import secrets
from types import SimpleNamespace

import pytest

from tests.support.server import stream_payloads
from tokometer.api.openai_responses import OpenAiResponse
from tokometer.api.store import Shelf
from tokometer.errors import RequestError
from tokometer.generation import End
from tokometer.sampling import SamplingParams
from tokometer_exporter.records import Work

MEGABYTE = 1 << 20


def start(shelf=None, room=MEGABYTE, **body):
    adapter = OpenAiResponse(body, f"resp_{secrets.token_hex(12)}")
    adapter.model = "m"
    adapter.recalled = asyncio.run(adapter.recall(shelf or Shelf(MEGABYTE), room))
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
    return adapter.whole([(0, event) for event in (*events, End(finish))])


def streamed(adapter, *events, finish="stop"):
    opening = adapter.opening()
    return stream_payloads(
        opening + adapter.stream([(0, event) for event in (*events, End(finish))], last=True)
    )


def said(chat):
    return [(message.role, message.content) for message in chat.messages]
