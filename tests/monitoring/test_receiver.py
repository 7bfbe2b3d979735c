"""A real OTLP receiver, which asks for a token, takes the spans over both protocols."""

import logging
import re

import pytest

from tests.monitoring.receiver import receiving
from tests.support.server import wait_for
from tokometer_exporter.records import Done, Trace, Work
from tokometer_exporter.tracing import open_traces

TRACE = Trace("5e1f" * 8, "ab" * 8)
WORK = Work(1000, 200, 6, 5, queue_seconds=0.5, prefill_seconds=2.0, decode_seconds=1.0)


@pytest.mark.parametrize(
    ("protocol", "refusal"), [("http/protobuf", "HTTP status 401"), ("grpc", "gRPC status UNAUTHENTICATED")]
)
def test_the_receiver_shows_a_request_and_its_phases(protocol, refusal, monkeypatch, caplog):
    def send(request_id, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        traces = open_traces("1.2")
        traces(Done(request_id, "smol", None, "stop", WORK, 8192, 3.75, 2.5, trace=TRACE))
        traces.close()

    with receiving() as receiver:
        send("chatcmpl-1", receiver.variables(protocol))
        wait_for(lambda: re.search(r"tokometer +3.75s .* chat smol", receiver.screen()))
        receiver.tmux("send-keys", "Enter")
        wait_for(lambda: "Timeline" in receiver.screen() and "chatcmpl-1" in receiver.screen())
        timeline = receiver.screen()
        send("chatcmpl-2", {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20wrong"})

    for span, length in (("queue", "500ms"), ("prefill", "2s"), ("decode", "1s")):
        assert re.search(rf"{span} .*\b{length}\b", timeline), timeline
    assert TRACE.trace_id in timeline
    assert TRACE.parent_id in timeline
    [warning] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert refusal in warning
