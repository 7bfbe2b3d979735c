"""Writes rows with exactly the figures that a test names to a history. Each time is in seconds before now."""

import time
import uuid

from tokometer_exporter.history.backlog import Backlog
from tokometer_exporter.history.keeper import Keeper
from tokometer_exporter.history.retention import Retention
from tokometer_exporter.history.sampler import reading_of, sample_of
from tokometer_exporter.ledger import Objectives
from tokometer_exporter.records import Done, Work


class HistoryRows:
    def __init__(self, path):
        self.now = time.time()
        self._keeper = Keeper(path, Retention(), Objectives())
        self._save(Backlog())  # this makes the file

    def close(self):
        self._keeper.close()

    def server(self, started, seen, instance_id=None, model="alpha"):
        row = {
            "instance_id": instance_id or str(uuid.uuid4()),
            "model": model,
            "started_at": self.now - started,
            "seen_at": self.now - seen,
        }
        self._save(Backlog(servers={model: row}))

    def decoding(self, ago, speed, model="alpha"):
        """One second in which one request decoded."""
        work = {"decode_tokens": speed, "decode_seconds": 1.0, "engine_decode_seconds": 1.0}
        backlog = Backlog()
        idle = reading_of([])
        sample = sample_of(idle.counters, idle.gauges, 0) | work | {"running_seconds": 1.0}
        backlog.samples.append({"time": int(self.now - ago), "model": model, **sample})
        self._save(backlog)

    def request(self, request_id, ago, causes, model="alpha", tokens=20, work=None, **fields):
        """It read 100 tokens in its `own_prefill`, and decoded `tokens` in its `own_decode`."""
        work = Work(
            prompt_tokens=100,
            completion_tokens=tokens + 1,
            decode_tokens=tokens,
            prefill_seconds=causes.get("own_prefill", 0.0),
            decode_seconds=causes.get("own_decode", 0.0),
            **work or {},
        )
        seconds = sum(causes.values())
        done = Done(
            request_id,
            model,
            None,
            "stop",
            work,
            ctx=4096,
            seconds=seconds,
            time_to_first_token=seconds - work.decode_seconds,
            ended_at=self.now - ago,
            causes=causes,
            **fields,
        )
        backlog = Backlog()
        backlog.add(done)
        self._save(backlog)

    def _save(self, backlog):
        assert self._keeper.save(backlog), self._keeper.fault
