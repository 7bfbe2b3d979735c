"""What the entry point and a replica say to each other."""

from dataclasses import dataclass, field
from typing import Any

from starlette.types import Message

from tokometer_exporter.ledger import Entry
from tokometer_exporter.records import Done
from tokometer_exporter.summary import Summary

from ..api.store import Record

Cursors = dict[str, int]  # for each replica, the last of its ledger's entries that the entry point has seen


@dataclass(frozen=True, slots=True)
class Call:
    """One HTTP request."""

    scope: dict[str, Any]
    body: bytes
    cursors: Cursors
    streams: int  # how many responses the entry point has open
    lent: dict[str, Record]  # the stored responses that the request refers to


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A replica's ledger at one moment."""

    replica: str
    serial: int  # snapshots travel on separate streams, so they can overtake each other
    address: str  # of its own monitoring routes
    ready: bool
    summaries: list[Summary]
    refused_without_model: int
    entries: list[Entry]  # those that the entry point has not seen
    in_flight: dict[str, Done]  # by request id, each as far as it has come


@dataclass(frozen=True, slots=True)
class Part:
    """A piece of a response. The last brings a snapshot, so what a client has received is always counted."""

    replica: str
    messages: list[Message]
    snapshot: Snapshot | None = None
    records: dict[str, Record] = field(default_factory=dict)  # for the store, in the last part
