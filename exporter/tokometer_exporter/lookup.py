"""Finds one request, wherever it is: in flight, among the recent ones, or in the history."""

from collections.abc import Callable, Iterable
from typing import Any

from .clients import id_digest
from .explanation import explain
from .history.entries import find_entry
from .history.recorder import History
from .ledger import Ledger
from .logline import timed_fields
from .records import Done, Refusal
from .stats import entry_fields

ReadInFlight = Callable[[], Iterable[Done]]


def explained_fields(request: Done | Refusal) -> dict[str, Any]:
    return timed_fields(request) | {"explanation": explain(request)}


def in_flight_fields(request: Done) -> dict[str, Any]:
    unfinished = {"outcome": "in_flight", "finish": None, "explanation": explain(request, in_flight=True)}
    return timed_fields(request) | unfinished


async def look_up(
    any_id: str, ledger: Ledger, read_in_flight: ReadInFlight, history: History | None
) -> dict[str, Any] | None:
    """By our id, or else the newest by the client's own request id or its trace id. Raises HistoryError."""
    digest = id_digest(any_id.encode())

    def has_our_id(request: Done | Refusal) -> bool:
        return request.id == any_id

    def has_clients_id(request: Done | Refusal) -> bool:
        trace_id = request.trace.trace_id if request.trace else None
        return request.client.id_digest == digest or trace_id == any_id.lower()

    ended = {entry.request.id for entry in ledger.entries}  # a replica's snapshot may be a second old
    in_flight = [request for request in read_in_flight() if request.id not in ended]
    for matches in (has_our_id, has_clients_id):
        if running := [request for request in in_flight if matches(request)]:
            return in_flight_fields(max(running, key=lambda request: request.arrived_at))
        for entry in reversed(ledger.entries):
            if matches(entry.request):
                return entry_fields(ledger, entry) | {"explanation": explain(entry.request)}
    stored = await history.read(lambda connection: find_entry(connection, any_id)) if history else None
    return explained_fields(stored) if stored else None
