"""The spans as they go over the wire, to a receiver in this process that decodes OTLP over HTTP."""

import json
import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry import trace as global_api
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.server import wait_for
from tokometer_exporter import traces as sdk_traces
from tokometer_exporter.causes import CAUSES
from tokometer_exporter.clients import Client
from tokometer_exporter.ledger import NO_MODEL, Ledger
from tokometer_exporter.records import Done, Refusal, Trace, Work
from tokometer_exporter.trace_spans import attributes_of, phases_of
from tokometer_exporter.trace_warnings import QUIET_SECONDS, TraceWarnings
from tokometer_exporter.tracing import open_traces

SECRET = "hunter2"
CLIENTS_TRACE = Trace("5e1f" * 8, "ab" * 8)
WORK = Work(1000, 200, 6, 5, queue_seconds=0.5, prefill_seconds=2.0, decode_seconds=1.0)
DONE = Done("chatcmpl-1", "m", "editor", "stop", WORK, 8192, 3.75, 2.5, ended_at=1003.75)
REFUSAL = Refusal("cmpl-2", "m", None, 400, "invalid_value", seconds=0.25, ended_at=1000.25)
SEND_REFUSALS = """
from tokometer_exporter.records import Refusal
traces = open_traces("1")
for _ in range({count}):
    traces(Refusal("chatcmpl-1", "m", None, 400, "invalid_json"))
traces.close()
"""


def plain(value):
    if value.HasField("array_value"):
        return [plain(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def attributes(message):
    return {each.key: plain(each.value) for each in message.attributes}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        seen = self.server.seen
        body = self.rfile.read(int(self.headers["Content-Length"]))
        seen.posts.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            seen.resource = attributes(batch.resource)
            seen.spans += [span for scope in batch.scope_spans for span in scope.spans]
        self.send_response(seen.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def otel(monkeypatch, caplog):
    """Sets OTEL_* variables, given without that prefix, in an environment that has no others."""
    caplog.set_level(logging.INFO, "tokometer.traces")
    for name in [name for name in os.environ if name.startswith("OTEL_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)

    return set_variables


@pytest.fixture
def receiver(otel):
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.seen = SimpleNamespace(url=url, status=200, posts=[], spans=[])
        otel(EXPORTER_OTLP_ENDPOINT=url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.seen
        server.shutdown()


@contextmanager
def sending():
    traces = open_traces("1.2")
    yield traces
    traces.close()


def send(*requests):
    with sending() as traces:
        for request in requests:
            traces(request)


def warnings(caplog):
    assert SECRET not in caplog.text
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_request_is_a_span_with_its_phases_under_the_clients_span(receiver, caplog):
    send(replace(DONE, trace=CLIENTS_TRACE))
    *phases, request = receiver.spans
    assert [
        (span.name, span.start_time_unix_nano / 1e9, span.end_time_unix_nano / 1e9) for span in receiver.spans
    ] == [
        ("queue", 1000.0, 1000.5),
        ("prefill", 1000.5, 1002.5),
        ("decode", 1002.5, 1003.5),
        ("chat m", 1000.0, 1003.75),
    ]
    assert {span.trace_id.hex() for span in receiver.spans} == {CLIENTS_TRACE.trace_id}
    assert (request.parent_span_id.hex(), request.kind) == (CLIENTS_TRACE.parent_id, Span.SPAN_KIND_SERVER)
    assert {span.parent_span_id for span in phases} == {request.span_id}
    assert {name: value for name, value in attributes(request).items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.response.id": "chatcmpl-1",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 6,
        "gen_ai.usage.cache_read.input_tokens": 200,
        "gen_ai.latency.time_in_queue": 0.5,
        "gen_ai.latency.time_to_first_token": 2.5,
        "gen_ai.latency.time_in_model_prefill": 2.0,
        "gen_ai.latency.time_in_model_decode": 1.0,
        "gen_ai.latency.e2e": 3.75,
    }
    assert (receiver.resource["service.name"], receiver.resource["service.version"]) == ("tokometer", "1.2")
    assert caplog.messages == [f"Sending traces to {receiver.url}"]
    assert isinstance(global_api.get_tracer_provider(), global_api.ProxyTracerProvider)


def test_a_ledgers_request_has_every_cause_and_they_sum_to_the_span(receiver):
    with sending() as traces:
        ledger = Ledger(["m"], sinks=[traces])
        account = ledger.open("cmpl-1", "m", 10.0)
        account.admit(11.0)
        account.prefill(13.0, 10)
        account.output(13.0, 1)
        account.output(14.0, 3)
        ledger.close(account, 14.0, "stop")
    request = receiver.spans[-1]
    assert (request.name, request.parent_span_id) == ("text_completion m", b"")
    causes = sum(attributes(request)[f"tokometer.cause.{cause}"] for cause in CAUSES)
    assert causes == pytest.approx((request.end_time_unix_nano - request.start_time_unix_nano) / 1e9)


@pytest.mark.parametrize(
    ("work", "first_output", "expected"),
    [
        (Work(), None, {"queue": (0, 4)}),  # its replica left before it had reported anything
        (Work(queue_seconds=4), None, {"queue": (0, 4)}),
        (Work(queue_seconds=1, prefill_seconds=2), None, {"queue": (0, 1), "prefill": (1, 4)}),
        (Work(queue_seconds=1, prefill_seconds=2), 3, {"queue": (0, 1), "prefill": (1, 3)}),
        (
            Work(decode_tokens=8, queue_seconds=1, prefill_seconds=1, decode_seconds=8),  # four choices
            2,
            {"queue": (0, 1), "prefill": (1, 2), "decode": (2, 4)},
        ),
    ],
)
def test_a_request_has_the_phases_that_it_reached_and_none_outlasts_it(work, first_output, expected):
    assert phases_of(replace(DONE, work=work, seconds=4, time_to_first_token=first_output)) == expected


@pytest.mark.parametrize(
    ("ended", "outcome", "error"),
    [
        (DONE, "completed", None),
        (replace(DONE, finish="aborted"), "aborted", None),
        (replace(DONE, finish="failed"), "failed", "failed"),
        (REFUSAL, "refused", None),
        (replace(REFUSAL, status=429, code="queue_full"), "refused", "queue_full"),
        (replace(REFUSAL, status=503, code="unavailable"), "refused", "unavailable"),
    ],
)
def test_only_the_servers_doing_is_an_error(receiver, ended, outcome, error):
    send(ended)
    span = receiver.spans[-1]
    assert span.status.code == (Status.STATUS_CODE_ERROR if error else Status.STATUS_CODE_UNSET)
    assert (attributes(span)["tokometer.outcome"], attributes(span).get("error.type")) == (outcome, error)


def test_a_refusal_is_one_span_that_says_why(receiver):
    send(replace(REFUSAL, model=NO_MODEL, trace=CLIENTS_TRACE))
    [span] = receiver.spans
    assert (span.name, span.trace_id.hex()) == ("text_completion", CLIENTS_TRACE.trace_id)
    assert attributes(span) == {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.response.id": "cmpl-2",
        "gen_ai.latency.e2e": 0.25,
        "http.response.status_code": 400,
        "tokometer.outcome": "refused",
        "tokometer.refusal.reason": "invalid_value",
        "tokometer.client": "unknown",
        "tokometer.cause.preparing": 0.25,
    }


def test_the_clients_own_text_is_in_no_attribute():
    for request in (DONE, REFUSAL):
        assert SECRET not in repr(attributes_of(replace(request, client=Client("other", SECRET))))


@pytest.mark.parametrize(
    ("sampler", "trace", "spans"),
    [
        ({}, replace(CLIENTS_TRACE, sampled=False), 0),
        ({}, Trace("5e1f" * 8, None, sampled=False), 4),  # not a valid parent
        ({"TRACES_SAMPLER": "always_on"}, replace(CLIENTS_TRACE, sampled=False), 4),
        ({"TRACES_SAMPLER": "parentbased_traceidratio", "TRACES_SAMPLER_ARG": "0"}, None, 0),
        ({"TRACES_SAMPLER": "parentbased_traceidratio", "TRACES_SAMPLER_ARG": "0"}, CLIENTS_TRACE, 4),
    ],
)
def test_the_sampler_decides_with_the_clients_flag(receiver, otel, sampler, trace, spans):
    otel(**sampler)
    send(replace(DONE, trace=trace))
    assert len(receiver.spans) == spans


def test_the_endpoints_headers_and_resource_come_from_the_environment(receiver, otel, caplog):
    otel(EXPORTER_OTLP_HEADERS=f"authorization=Bearer%20{SECRET}", RESOURCE_ATTRIBUTES="service.name=a,b=c")
    send(DONE)
    assert (receiver.resource["service.name"], receiver.resource["b"]) == ("a", "c")
    otel(EXPORTER_OTLP_TRACES_ENDPOINT=f"{receiver.url}/own", SERVICE_NAME="llm")
    send(DONE)
    assert receiver.resource["service.name"] == "llm"
    assert [post.path for post in receiver.posts] == ["/v1/traces", "/own"]
    assert receiver.posts[0].headers["authorization"] == f"Bearer {SECRET}"
    assert SECRET.encode() not in receiver.posts[0].body
    assert warnings(caplog) == []


def run_python(program):
    start = "import sys\nfrom tokometer_exporter.tracing import open_traces\n"
    command = [sys.executable, "-c", start + program]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SERVICE_NAME": "llm", "EXPORTER_OTLP_ENDPOINT": "", "EXPORTER_OTLP_METRICS_ENDPOINT": "x"},
        {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "SDK_DISABLED": "True"},
        {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1", "TRACES_EXPORTER": "none"},
    ],
)
def test_unless_asked_for_nothing_is_imported_or_said(otel, variables):
    otel(**variables)
    result = run_python("print(open_traces('1'), [name for name in sys.modules if 'opentelemetry' in name])")
    assert (result.stdout, result.stderr) == ("None []\n", "")


def test_the_console_exporter_prints_and_can_join_otlp(receiver, otel):
    otel(TRACES_EXPORTER="console, otlp")
    result = run_python(SEND_REFUSALS.format(count=1))
    assert [json.loads(result.stdout)["name"]] == [span.name for span in receiver.spans] == ["chat m"]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER must be otlp, console or none"),
        ({"EXPORTER_OTLP_PROTOCOL": "http/json"}, "OTLP_PROTOCOL must be http/protobuf or grpc"),
        ({"EXPORTER_OTLP_ENDPOINT": "localhost:4318"}, "OTLP_ENDPOINT must be a URL"),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": f"http://localhost:{SECRET}"}, "TRACES_ENDPOINT must be a URL"),
        ({"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_HEADERS": f"a=b%0A{SECRET}"}, "gRPC cannot send"),
        ({"BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size must be a positive integer"),
        ({"SPAN_ATTRIBUTE_COUNT_LIMIT": "many"}, "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"),
    ],
)
def test_a_value_that_cannot_work_turns_traces_off_with_one_warning(receiver, otel, caplog, variables, said):
    otel(**variables)
    assert open_traces("1") is None
    [warning] = warnings(caplog)
    assert warning.startswith("Traces are off: ")
    assert said in warning


def test_grpc_without_its_extra_says_what_to_install(receiver, otel, caplog, monkeypatch):
    otel(EXPORTER_OTLP_PROTOCOL="grpc")
    monkeypatch.setattr(sdk_traces, "entry_points", lambda **_: [])
    assert open_traces("1") is None
    [warning] = warnings(caplog)
    assert "[grpc]" in warning


def test_values_that_the_sdk_passes_over_make_one_warning_that_does_not_quote_them(receiver, otel, caplog):
    otel(EXPORTER_OTLP_HEADERS=f"Authorization: {SECRET}", TRACES_SAMPLER="some", BSP_SCHEDULE_DELAY="soon")
    send(DONE)
    [warning] = warnings(caplog)
    assert all(words in warning for words in ("Header format", "sampler", "OTEL_BSP_SCHEDULE_DELAY"))
    assert len(receiver.spans) == 4


def test_a_header_that_cannot_be_sent_is_not_quoted(receiver, otel, caplog):
    otel(EXPORTER_OTLP_HEADERS=f"authorization=a%0A{SECRET}")
    send(DONE)
    [warning] = warnings(caplog)
    assert "(InvalidHeader)" in warning


@pytest.mark.parametrize(
    ("protocol", "listening", "reason"),
    [
        ("http/protobuf", False, "Connection refused"),
        ("http/protobuf", True, "no answer"),
        ("grpc", False, "gRPC status UNAVAILABLE"),
    ],
)
def test_a_dead_collector_holds_up_nothing_and_gives_one_warning(otel, protocol, listening, reason):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listening:
            dead.listen()
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        user = "" if protocol == "grpc" else f"me:{SECRET}@"
        otel(EXPORTER_OTLP_ENDPOINT=f"http://{user}{address}?key={SECRET}", EXPORTER_OTLP_PROTOCOL=protocol)
        otel(EXPORTER_OTLP_TIMEOUT="3600", BSP_MAX_EXPORT_BATCH_SIZE="1")  # an hour, if anything waited
        log = run_python(SEND_REFUSALS.format(count=5)).stderr
    assert (
        log == f"Cannot send traces to http://{address} ({reason}). Spans are dropped until it takes them.\n"
    )


def test_a_collector_that_refuses_is_reported_once_and_so_is_its_return(receiver, otel, caplog):
    otel(BSP_MAX_EXPORT_BATCH_SIZE="1")
    receiver.status = 401
    with sending() as traces:
        traces(DONE)
        wait_for(lambda: len(receiver.posts) == 4)
        receiver.status = 200
        traces(DONE)
    [warning] = warnings(caplog)
    assert "(HTTP status 401)" in warning
    assert caplog.messages[-1] == f"Traces reach {receiver.url} again"


def test_a_collector_that_comes_and_goes_does_not_flood_the_log(caplog):
    now = 0.0
    watcher = TraceWarnings(lambda: now)
    for second in range(0, 2 * QUIET_SECONDS, 10):
        now = second
        watcher.failed("there")
        watcher.sent("there")
    assert len(warnings(caplog)) == 2


def test_what_the_sdk_says_of_every_span_is_said_once(receiver, otel, caplog):
    otel(SPAN_ATTRIBUTE_COUNT_LIMIT="2")
    send(*[DONE] * 5)
    [warning] = warnings(caplog)
    assert warning.startswith("Traces are incomplete")
