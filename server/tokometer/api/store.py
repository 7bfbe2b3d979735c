"""Keeps what later requests may refer to, in bounded memory and apart for each API key."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Protocol

# Upper bounds on what Python takes beside the bytes themselves.
RECORD_OVERHEAD_BYTES = 512
DOCUMENT_OVERHEAD_BYTES = 64


@dataclass(frozen=True, slots=True)
class Record:
    """JSON documents, kept as bytes so that their size is known."""

    documents: tuple[bytes, ...]
    previous: str | None = None  # the id of the response that this one follows

    @property
    def size(self) -> int:
        return RECORD_OVERHEAD_BYTES + sum(len(each) + DOCUMENT_OVERHEAD_BYTES for each in self.documents)


class Records(Protocol):
    """The records of one API key. A record may be gone at any time after it was put."""

    def get(self, name: str) -> Record | None: ...

    def put(self, name: str, record: Record) -> None: ...


class Shelf:
    """`Records` within a number of bytes. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._records: OrderedDict[str, Record] = OrderedDict()

    def get(self, name: str) -> Record | None:
        if name in self._records:
            self._records.move_to_end(name)
        return self._records.get(name)

    def put(self, name: str, record: Record) -> None:
        self.remove(name)
        if record.size > self._capacity:  # it would push out all the others, and still not fit
            return
        self._records[name] = record
        self.size += record.size
        while self.size > self._capacity:
            self.remove(next(iter(self._records)))

    def remove(self, name: str) -> Record | None:
        record = self._records.pop(name, None)
        if record:
            self.size -= record.size
        return record


class Store:
    """A shelf for each API key, or one for everybody if there are no keys.

    Each has an equal, fixed share of the capacity, so that no key can push out another's records.
    Like the ledger, it belongs to the event loop's thread.
    """

    def __init__(self, capacity: int, key_names: list[str]) -> None:
        owners: list[str | None] = [*key_names] or [None]
        self._shelves = {owner: Shelf(capacity // len(owners)) for owner in owners}

    def shelf(self, key_name: str | None) -> Shelf:
        return self._shelves[key_name]
