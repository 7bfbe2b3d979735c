"""`tokometer report` and `tokometer explain`, on files."""

import csv
import json
import socket
from typing import get_args

import pytest
from click.testing import CliRunner

from tests.support.exporter import exporter_alone
from tests.support.history import past
from tokometer.cli import main
from tokometer_exporter.commands.history_commands import GROUPINGS
from tokometer_exporter.commands.local import Local
from tokometer_exporter.history.opening import history_path
from tokometer_exporter.history.report import Grouping

HOSTILE = '=cmd|"x",\x1b[2J\n'


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder?#%20") / "speeds"
    for threads, step_seconds in ((2, 0.02), (1, 0.04)):
        with past(path, now=1_900_000_000 - threads * 1000, threads=threads) as server:
            for _ in range(10):
                server.serve(output=11, step_seconds=step_seconds)
    return path


def test_the_table_by_setup_tells_of_a_slowdown_and_of_the_users(path):
    text = " ".join(run("report", path, "--by", "setup").output.split())
    assert "10 0 0 110 1,000.0 25.0 25.0 1.0 100 ms 100% own_decode" in text
    assert "version 1.0, weights Q8_0, device cpu, threads 1" in text
    assert "(threads 2 -> 1), at the same depth and batch size:" in text
    assert "0%, which is within the noise of 5%, over 20 requests decode: 50% slower; the noise is 5%" in text
    assert "concurrent users meet the objectives (first token in 5 s, 0.2 s between tokens)" in text
    assert "This is extrapolated: the largest batch seen is 1." in text


@pytest.mark.parametrize("by", GROUPINGS)
def test_csv_and_json_hold_the_same_rows(path, by):
    rows = json.loads(run("report", path, "--by", by, "--json").output)["rows"]
    as_text = [{name: "" if value is None else str(value) for name, value in row.items()} for row in rows]
    assert list(csv.DictReader(run("report", path, "--by", by, "--csv").output.splitlines())) == as_text
    assert sum(row["requests"] for row in rows) == 20
    assert run("report", path, "--by", by).exit_code == 0
    assert get_args(Grouping) == GROUPINGS


def test_a_models_name_stays_text(tmp_path):
    with past(tmp_path / "h.db", models=[HOSTILE]) as server:
        [done] = server.serve(model=HOSTILE)
    escaped = r'=cmd|"x",\x1b[2J\n'
    [row] = csv.DictReader(run("report", tmp_path / "h.db", "--csv").output.splitlines())
    assert row["model"] == f"'{escaped}"
    assert run("report", tmp_path / "h.db").output.splitlines()[0] == escaped
    assert run("explain", done.id, tmp_path / "h.db").output.splitlines()[0] == f"{done.id}, on {escaped}"


def test_with_no_server_the_users_own_history_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with past(history_path()) as server:
        [done] = server.serve()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = CliRunner().invoke(main, ["explain", done.id], obj=Local(url))
        assert "Cannot reach" in run("explain", done.id, url).output
    assert f"so this reads {tmp_path}/tokometer/history.db" in result.stderr
    assert "It took 260 ms: 160 ms (62%) generating its reply" in result.stdout


def test_each_mistake_gets_its_own_message(path, tmp_path):
    (tmp_path / "notes.txt").write_text("notes\n" * 99)
    (tmp_path / "empty.db").touch()
    (tmp_path / "off.toml").write_text("history = false")
    with exporter_alone() as url:
        answers = {
            "missing.db: there is no such file": run("report", tmp_path / "missing.db"),
            "it is not a file": run("report", tmp_path),
            "it is damaged, or is no history": run("report", tmp_path / "notes.txt"),
            "no such model, but these: m": run("report", path, "--model", "M"),
            "give a file, or off in small letters": run("serve", "--history", "false"),
            "it must be at least 5MB": run("serve", "--history-size", "1MB"),
            'history: should be a path in quotes, or "off"': run("serve", "--config", tmp_path / "off.toml"),
            "has this id": run("explain", "nobody", path),
            "give --json or --csv, not both": run("report", path, "--json", "--csv"),
            "expected a file, or an address": run("report", "ftp://127.0.0.1"),
            "This server keeps no history": run("report", url),
            "None of the last 512 requests has this id": run("explain", "nobody?#", url),
        }
    for message, result in answers.items():
        assert (message in result.stderr, result.exit_code > 0, result.stdout) == (True, True, ""), message
    assert run("report", tmp_path / "empty.db").output == "The history has no such requests.\n"
    assert not (tmp_path / "missing.db").exists()
