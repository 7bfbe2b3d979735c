import re
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.support.server import Server, serving, wait_for
from tokometer_exporter.books import Step
from tokometer_exporter.commands.stats import stats
from tokometer_exporter.commands.stats_table import Poll, Table
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.stats import stats as stats_view

TOKEN = "watching"
MONITOR = {"TOKOMETER_MONITORING_TOKEN": TOKEN}


@pytest.fixture(scope="module")
def server(scripted_folder):
    with serving(scripted_folder, env=MONITOR) as running:
        yield running


def invoke(*arguments, **variables):
    unset = dict.fromkeys(("TOKOMETER_URL", "TOKOMETER_WATCH", "TOKOMETER_MONITORING_TOKEN"))
    return CliRunner().invoke(stats, ["--interval", "0.05", *arguments], env=unset | variables)


def test_a_row_is_the_difference_between_two_polls():
    ledger, table = Ledger(["m"]), Table()

    def last_row(at):
        return list(table.lines(Poll.read(stats_view(ledger), at)))[-1].split()[-11:]

    account = ledger.open("id", "m", arrival=99.5)
    account.admit(100, cached_tokens=200)
    assert last_row(100) == ["-", "-", "-", "-", "0%", "1", "0", "0", "0%", "0", "0"]
    account.count_choices(running=1, waiting=7)
    account.prefill(102, 800)
    account.output(102, 1)
    account.books.book_step(102, Step(1, prefill_tokens=800))
    assert last_row(102) == ["400.0", "-", "800.0", "-", "50%", "1", "0", "7", "0%", "0", "0"]
    account.output(103, 5)
    account.books.book_step(103, Step(0.25, decode_tokens=5))
    ledger.close(account, 103, "stop")
    assert last_row(103) == ["-", "5.0", "-", "20.0", "25%", "0", "0", "0", "0%", "1", "0"]


def test_late_prompt_tokens_count_for_the_machines_speed_only():
    ledger = Ledger(["m"])
    account = ledger.open("id", "m", arrival=0)
    account.admit(0)
    account.prefill(1, 100)
    account.output(1, 1)
    account.prefill(2, 300)
    ledger.book_step("m", 2, Step(2, prefill_tokens=400))
    *_, since_start = Table().lines(Poll.read(stats_view(ledger), 2))
    assert since_start.split()[2:6] == ["100.0", "-", "200.0", "-"]


def test_speeds_since_the_start_are_those_of_the_log_line(server):
    done = server.done(server.chat().headers["x-request-id"])
    result = invoke(TOKOMETER_URL=f"127.0.0.1:{server.port}/v1/", **MONITOR)
    assert result.exit_code == 0, result.output
    *_, since_start, now = (line.split() for line in result.output.splitlines())
    expected = pytest.approx([done["prefill_tps"], done["decode_tps"]], rel=0.01, abs=0.06)
    assert [float(figure) for figure in since_start[2:4]] == expected
    assert now[1:6] == ["-", "-", "-", "-", "0%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{url}", "--watch"], "give the right --monitoring-token"),
        (["{url}/elsewhere"], "404"),
        (["{url}/health?"], "does not answer with Tokometer's statistics"),
        (["{url}", "--monitoring-token", "naïve"], "printable ASCII"),
        (["ftp://127.0.0.1"], "expected an address"),
        (["127.0.0.1:port"], "expected an address"),
        (["127.0.0.1:99999"], "expected an address"),
    ],
)
def test_a_mistake_gets_a_message(server, arguments, message):
    result = invoke(*(argument.format(url=server.url) for argument in arguments))
    assert result.exit_code != 0
    assert message in result.stderr


def test_an_unreachable_server_is_an_error_without_watch():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = invoke(f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.exit_code == 1
    assert "Cannot reach" in result.stderr


def test_watch_outlives_a_restart(scripted_folder, tmp_path):
    log = tmp_path / "log"
    with serving(scripted_folder) as first, log.open("w") as output:
        first.chat().raise_for_status()
        command = [sys.executable, "-m", "tokometer", "stats", first.url, "--watch", "--interval", "0.1"]
        with subprocess.Popen(command, stdout=output, stderr=output) as watcher:
            try:
                wait_for(lambda: "since start" in log.read_text())
                first.process.kill()
                wait_for(lambda: "Still trying" in log.read_text())
                with Server(scripted_folder, "--port", first.port):
                    wait_for(
                        lambda: re.search(r"The server restarted.*\d\d:\d\d:\d\d", log.read_text(), re.S)
                    )
                    watcher.send_signal(signal.SIGINT)
                    assert watcher.wait(60) == 0
            finally:
                watcher.kill()
    assert log.read_text().count("since start") == 2
    assert not re.search(r" -\d", log.read_text())


def test_the_command_imports_no_http_client_until_it_runs():
    check = "import sys, tokometer_exporter.commands.stats; print('httpx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"
