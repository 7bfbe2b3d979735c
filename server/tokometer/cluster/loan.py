"""Lends stored responses to a replica for one request.

The entry point has the only store, so a conversation goes on wherever the router sends it, and outlives
its replica. A request travels with the records that it refers to, and its last part brings the new ones.
"""

from ..api.store import Record, Records


class Loan:
    """The entry point's end: `Records` that note which of them a request has read."""

    def __init__(self, records: Records) -> None:
        self.lent: dict[str, Record] = {}
        self._records = records

    def get(self, name: str) -> Record | None:
        record = self._records.get(name)
        if record:
            self.lent[name] = record
        return record

    def put(self, name: str, record: Record) -> None:
        self._records.put(name, record)


class Borrowed:
    """A replica's end: `Records` in which the same request finds just what it found at the entry point."""

    def __init__(self, lent: dict[str, Record]) -> None:
        self.added: dict[str, Record] = {}
        self._lent = lent

    def get(self, name: str) -> Record | None:
        return self._lent.get(name)

    def put(self, name: str, record: Record) -> None:
        self.added[name] = record
