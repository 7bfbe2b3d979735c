"""Fills history files through a real ledger, on a clock that the test moves."""

import time
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

from tokometer_exporter.clients import Client
from tokometer_exporter.history.backlog import Backlog
from tokometer_exporter.history.database import reading
from tokometer_exporter.history.entries import EntriesQuery, list_entries
from tokometer_exporter.history.keeper import Keeper
from tokometer_exporter.history.report import ReportQuery, report
from tokometer_exporter.history.retention import Retention
from tokometer_exporter.history.sampler import Sampler
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.records import ModelFacts, ModelStatus, Refusal, Step

FACTS = ModelFacts(
    ctx=8192,
    total_pages=4096,
    page_size=16,
    version="1.0",
    weights="Q8_0",
    device="cpu",
    threads=2,
    max_batch=32,
    prefill_chunk=256,
)


class PastLedger(Ledger):
    unix_offset = 0.0  # its clock is Unix time


class Past:
    """One server's life, from the Unix time `now` on. `save` samples it, and writes what has happened."""

    def __init__(self, path, now=None, models=("m",), keys=(), retention=None, objectives=None, **facts):
        self.now = now or time.time() - 3600
        self.backlog = Backlog()
        self.ledger = PastLedger(models, keys, objectives, lambda: self.now, sinks=[self._add])
        for model in models:
            self.ledger.publish(model, ModelStatus(replace(FACTS, **facts), ready=True, loaded=True))
        self.keeper = Keeper(path, retention or Retention(), self.ledger.objectives)
        self._sampler = Sampler(self.ledger, self.ledger.summaries)
        self._ids = (f"r{self.now:.0f}-{number}" for number in count())

    def _add(self, request):
        assert not self.backlog.add(request)

    def serve(
        self,
        prompt=100,
        output=9,
        streams=1,
        token_seconds=0.001,
        step_seconds=0.02,
        model="m",
        finish="stop",
        chunk=None,
        **fields,
    ):
        """So many requests arrive together, and are prefilled and decode side by side."""
        ledger = self.ledger
        accounts = [ledger.open(next(self._ids), model, self.now, **fields) for _ in range(streams)]
        for account in accounts:
            account.admit(self.now)
        chunk = chunk or prompt
        for start in range(0, prompt, chunk):
            tokens = min(chunk, prompt - start)
            rows = streams * tokens
            step = Step(
                rows * token_seconds, prefill_tokens=rows, sequences=streams, depth=start + tokens // 2
            )
            self._book(model, step)
            for account in accounts:
                account.join_step(step, tokens, decoding=False)
                account.prefill(self.now, tokens)
        for account in accounts:
            account.output(self.now, 1)
        decode = Step(step_seconds, decode_tokens=streams, sequences=streams, decoding_sequences=streams)
        for made in range(1, output):
            step = replace(decode, depth=prompt + made)
            self._book(model, step)
            for account in accounts:
                account.join_step(step, 1, decoding=True)
                account.output(self.now, 1)
        return [ledger.close(account, self.now, finish) for account in accounts]

    def _book(self, model, step):
        self.now += step.seconds
        self.ledger.book_step(model, self.now, step)

    def refuse(self, model="m", client=None, **fields):
        self.ledger.refuse(
            Refusal(
                next(self._ids),
                model,
                None,
                429,
                "queue_full",
                seconds=0.001,
                ended_at=self.now,
                client=client or Client(),
                **fields,
            )
        )

    def sample(self):
        self.backlog.extend(self._sampler.take(self.now, last=True))

    def save(self):
        self.sample()
        while self.backlog or self.keeper.trimming:
            assert self.keeper.save(self.backlog), self.keeper.fault
            self.backlog = Backlog()


@contextmanager
def past(path, **options):
    server = Past(path, **options)
    with closing(server.keeper):
        server.save()
        yield server
        server.save()


def entries_of(path, **query):
    with reading(path) as connection:
        return list_entries(connection, EntriesQuery(**{"limit": 1000} | query))["entries"]


def report_of(path, **query):
    with reading(path) as connection:
        return report(connection, ReportQuery(**query), time.time())


def select(path, statement):
    with reading(path) as connection:
        return [tuple(row) for row in connection.execute(statement)]
