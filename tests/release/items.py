"""Turns responses, JSON and log lines into the items of a list, without what changes from run to run."""

import json
import re

from tests.support.server import stream_payloads

JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "float",
    bool: "boolean",
    type(None): "null",
}
# Clients compare these fields with fixed words, so an item holds the word.
WORD_FIELDS = (
    *(".type", ".object", ".role", ".status", ".code", ".outcome", ".level", ".attn"),
    *(".finish", ".finish_reason", ".stop_reason", ".done_reason", ".reason", ".capabilities[]"),
)
# The keys of these objects are data: the names of models, replicas and tokens.
MAPS = (".models", ".replicas", ".logprobs.top_logprobs[]")
HEADERS = (
    *("content-type", "cache-control", "x-accel-buffering", "x-content-type-options", "x-request-id"),
    *("retry-after", "www-authenticate", "access-control-allow-origin", "access-control-expose-headers"),
)
RANDOM_ID = r"[0-9a-f]{24}"
LOG_PLACEHOLDERS = (
    (r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", "TIME"),
    (r"http://[\d.]+:\d+", "URL"),
    (rf"[a-z]+[-_]{RANDOM_ID}", "ID"),
    (r"(instruction set|replica|Replica) \w+", r"\1 NAME"),
    (r"(?<=\.)\d+", lambda decimals: "N" * len(decimals[0])),
    (r"\b\d+(,\d{3})*\b", "N"),
)


def fields(subject, value, path=""):
    """An item for each path in a JSON value, with its type."""
    if isinstance(value, str) and path.endswith(WORD_FIELDS):
        yield f"{subject} {path} string {json.dumps(value)}"
    else:
        yield f"{subject} {path or '.'} {JSON_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, child in value.items():
            yield from fields(subject, child, f"{path}.{'*' if path.endswith(MAPS) else key}")
    elif isinstance(value, list):
        for child in value:
            kind = child.get("type", "") if isinstance(child, dict) else ""
            yield from fields(subject, child, f"{path}[{kind}]")


def response_fields(subject, response):
    content_type = response.headers.get("content-type", "")
    if content_type.startswith("application/json") and response.content:
        yield from fields(subject, response.json())
    elif content_type.startswith(("text/event-stream", "application/x-ndjson")):
        for event in stream_payloads(response.text):
            yield from fields(f"{subject} {event.get('type', 'chunk')}", event)


def response_envelope(subject, response):
    """The status, which `subject` ends with, then the headers and the framing of a stream."""
    yield subject
    for name in HEADERS:
        if value := response.headers.get(name):
            value = re.sub(RANDOM_ID, "ID", value.partition(";")[0])
            value = value.replace("application/javascript", "text/javascript")  # systems differ
            yield f"{subject} {name}: {value}"
    if "content-security-policy" in response.headers:
        yield f"{subject} content-security-policy"
    for line in re.findall(r"^event: .+|^data: \[DONE\]", response.text, re.MULTILINE):
        yield f"{subject} {line}"


def log_formats(lines):
    """Warnings are left out, since they depend on the machine."""
    for line in lines:
        if " INFO " in line:
            for pattern, placeholder in LOG_PLACEHOLDERS:
                line = re.sub(pattern, placeholder, line)
            yield line
