"""Whatever happens to the file, the sink takes requests, warns once, and overwrites nothing."""

import logging
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.history import Past, entries_of, past, select
from tests.support.server import wait_for
from tokometer_exporter.history import keeper, schema
from tokometer_exporter.history.backlog import MOST_WAITING
from tokometer_exporter.history.database import HistoryError
from tokometer_exporter.history.recorder import History
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector

PAGE = 4096


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "history.db"
    with past(path) as server:
        server.serve(streams=500)
    return path


@pytest.fixture
def open_folder():
    """Other users can reach it, which they cannot pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def metrics(history):
    page, _ = LedgerCollector(Sources(Ledger(["m"]), "1", history=history)).render()
    return [line for line in page.decode().splitlines() if line.startswith("tokometer_history")]


def garble(path):
    data = bytearray(path.read_bytes())
    data[-5 * PAGE : -4 * PAGE] = b"\xa5" * PAGE
    path.write_bytes(data)


def make_foreign(path):
    path.unlink()
    execute(path, "CREATE TABLE notes (text)")


UNFIT = {
    "text": (lambda path: path.write_text("my notes\n" * 99), "it is damaged, or is no history"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[: 9 * PAGE]), "it is damaged"),
    "garbled": (garble, "it is damaged"),
    "foreign": (make_foreign, "it is another program's database"),
    "newer": (lambda path: execute(path, "PRAGMA user_version = 99"), "its format is version 99"),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_an_unfit_file_is_left_as_it_is_until_it_is_moved_away(path, caplog, kind):
    spoil, reason = UNFIT[kind]
    spoil(path)
    before = path.read_bytes()
    [request] = Past(path).serve()
    with closing(History(path)) as history:
        history(request)
        wait_for(lambda: not history.up)
        assert metrics(history) == [
            "tokometer_history_up 0.0",
            "tokometer_history_dropped_requests_total 0.0",
        ]
        moved = path.rename(path.with_suffix(".bad"))
        wait_for(lambda: history.up)
    assert moved.read_bytes() == before
    [warning] = warnings(caplog)
    assert f"Cannot keep the history in {path}: {reason}" in warning
    assert [entry["id"] for entry in entries_of(path)] == [request.id]


def test_a_newer_file_that_a_crash_left_with_its_log_is_not_touched(path, tmp_path):
    crashed = tmp_path / "crashed"
    crashed.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as newer:
        newer.execute("PRAGMA user_version = 99")
        files = [Path(shutil.copy(f"{path}{suffix}", crashed)) for suffix in ("", "-wal")]
    before = [file.read_bytes() for file in files]
    server = Past(files[0])
    assert not server.keeper.save(server.backlog)
    assert "version 99" in server.keeper.fault
    assert [file.read_bytes() for file in files] == before


def test_a_file_that_is_mended_in_place_is_written_again(path):
    good = path.read_bytes()
    path.write_text("my notes\n" * 99)
    server = Past(path)
    with closing(server.keeper):
        assert not server.keeper.save(server.backlog)
        path.write_bytes(good)
        server.serve()
        server.save()
    assert len(entries_of(path)) == 501


def test_a_file_that_is_moved_away_is_whole_and_so_is_one_that_is_moved_in(path, tmp_path):
    live = tmp_path / "live.db"
    with past(live) as first, past(live) as second:
        for server in (first, second):
            server.serve(streams=4)
            server.save()
        old = live.rename(tmp_path / "old.db")
        path.rename(live)
        for server in (first, second, first):
            server.serve()
            server.save()
    assert (len(entries_of(old)), len(entries_of(live))) == (8, 503)
    assert select(live, "PRAGMA integrity_check") == select(old, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize(("quiet_seconds", "logged"), [(0, 2), (600, 1)])
def test_each_outage_is_logged_once_unless_it_follows_another(
    path, caplog, monkeypatch, quiet_seconds, logged
):
    monkeypatch.setattr(keeper, "QUIET_SECONDS", quiet_seconds)
    faults = keeper.Faults(path)
    for _ in range(2):
        for _ in range(3):
            faults.begin(HistoryError("the disk is full"))
        faults.end()
    assert len(warnings(caplog)) == logged


def test_a_file_that_a_newer_server_migrates_is_written_no_more(path, caplog):
    server = Past(path)
    server.save()
    execute(path, "PRAGMA user_version = 99")
    server.serve()
    assert not any(server.keeper.save(server.backlog) for _ in range(3))
    assert len(warnings(caplog)) == 1
    execute(path, f"PRAGMA user_version = {len(schema.MIGRATIONS)}")
    assert select(path, "SELECT count(*) FROM requests") == [(500,)]


def test_a_locked_file_gets_its_requests_once_it_is_free(path, caplog):
    with closing(sqlite3.connect(path)) as other, closing(History(path)) as history:
        other.execute("BEGIN IMMEDIATE")
        history(*Past(path).serve())
        wait_for(lambda: not history.up)
        assert len(entries_of(path)) == 500
        other.rollback()
        wait_for(lambda: history.up)
    assert len(entries_of(path)) == 501
    [warning] = warnings(caplog)
    assert "another program has locked it" in warning


def test_the_backlog_is_bounded_and_counts_what_it_loses(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    (tmp_path / "file").touch()
    server = Past(tmp_path)
    [request] = server.serve()
    server.refuse()
    with closing(History(tmp_path / "file" / "history.db")) as history:
        for each in [request] * (MOST_WAITING + 7) + [server.backlog.refusals[0]] * (2 * MOST_WAITING):
            history(each)
        wait_for(lambda: not history.up)
    assert metrics(history) == ["tokometer_history_up 0.0", "tokometer_history_dropped_requests_total 7.0"]
    assert len(warnings(caplog)) == 1
    wait_for(lambda: f"{MOST_WAITING + 7} of this server's requests are missing" in caplog.text)


def test_a_deleted_file_is_made_again_with_its_setup(path):
    with past(path) as server:
        path.unlink()
        [request] = server.serve()
    assert [entry["id"] for entry in entries_of(path)] == [request.id]
    assert select(path, "SELECT id FROM setups") == [(request.setup,)]


# These need a process of their own: one has a limit on its files' size, and the other gives up root.
ALONE = """
import logging, os, resource, signal, sys
from pathlib import Path
from tests.support.history import Past, entries_of

logging.basicConfig(format="%(message)s")
os.chdir(sys.argv[1])
path = Path("history.db")
server = Past(path)
server.serve(streams=2000)
{trouble}
print([server.keeper.save(server.backlog) for _ in range(3)], len(entries_of(path)))
{relief}
print(server.keeper.save(server.backlog), len(entries_of(path, limit=600)))
"""
FULL_DISK = {
    "trouble": "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, -1))",
    "relief": "resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))",
}
READ_ONLY = {
    "trouble": "os.chmod(path, 0o444); os.chmod('.', 0o555)\nif not os.geteuid(): os.setresuid(1, 1, 0)",
    "relief": "if os.getresuid()[2] == 0: os.setresuid(0, 0, 0)\nos.chmod('.', 0o700); os.chmod(path, 0o600)",
}


@pytest.mark.parametrize(("kind", "reason"), [(FULL_DISK, "the disk is full"), (READ_ONLY, "read-only")])
def test_a_full_disk_or_a_read_only_folder_loses_nothing(open_folder, kind, reason):
    with past(open_folder / "history.db") as server:
        server.serve(streams=500)
    program = [sys.executable, "-c", ALONE.format(**kind), open_folder]
    result = subprocess.run(program, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[False, False, False] 500", "True 600"], result.stderr
    [warning] = result.stderr.splitlines()
    assert reason in warning


def test_a_migration_runs_once_and_whole_or_not_at_all(path, monkeypatch):
    before = path.read_bytes()
    entries = entries_of(path)
    added = "ALTER TABLE requests ADD COLUMN images INTEGER DEFAULT 3"

    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, (added,)))
    assert select(path, "SELECT DISTINCT images FROM requests") == [(3,)]
    assert path.read_bytes() == before  # a reader migrates a copy

    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS[:-1], (added, "NONSENSE")))
    server = Past(path)
    with closing(server.keeper):
        assert not server.keeper.save(server.backlog)
    assert path.read_bytes() == before

    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS[:-1], (added,)))
    for _ in range(2):
        with past(path):
            assert entries_of(path) == entries
    monkeypatch.undo()
    with pytest.raises(HistoryError, match="this release reads up to"):
        entries_of(path)
