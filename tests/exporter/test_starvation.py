import os
import resource
import shutil
from contextlib import contextmanager

import pytest

from tests.support.server import parse_metrics
from tokometer_exporter.ledger import Ledger
from tokometer_exporter.metrics import Sources
from tokometer_exporter.prometheus import LedgerCollector
from tokometer_exporter.starvation import EngineMeter, ThrottleMeter

WAIT = ("tokometer_engine_cpu_wait_seconds_total",)
CPU = ("tokometer_engine_cpu_seconds_total",)
THROTTLED = ("tokometer_cpu_throttled_seconds_total",)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def scraper(**sources):
    collector = LedgerCollector(Sources(Ledger(["m"]), "1", **sources))
    return lambda: parse_metrics(collector.render()[0].decode())


@contextmanager
def no_descriptor_free():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_waits_are_summed_over_threads_and_outlive_them_and_their_process(tmp_path):
    def waited(pid, thread, seconds):
        write(tmp_path / f"{pid}/task/{thread}/schedstat", f"5 {seconds * 10**9} 7\n")

    write(tmp_path / "self/schedstat", "0 0 0\n")
    pids = []
    scrape = scraper(engines={"m": EngineMeter(lambda: pids, tmp_path)})
    assert scrape()[WAIT] == 0
    pids[:] = [10]
    waited(10, 10, 1)
    waited(10, 11, 2)
    assert scrape()[WAIT] == 3

    (tmp_path / "10/task/10/schedstat").unlink()
    waited(10, 11, 4)
    assert scrape()[WAIT] == 5
    waited(10, 10, 2)
    shutil.rmtree(tmp_path / "10/task/11")
    assert scrape()[WAIT] == 6

    pids[:] = [20]
    waited(20, 20, 1)
    assert scrape()[WAIT] == 7


def test_what_the_system_does_not_tell_is_absent(tmp_path):
    write(tmp_path / "cpu.stat", "usage_usec 9\n")  # a group without the CPU controller
    engine = EngineMeter(lambda: [os.getpid()], tmp_path)
    found = scraper(engines={"m": engine}, throttling=ThrottleMeter([tmp_path, tmp_path / "gone"]))()
    assert found[CPU] > 0
    assert not {WAIT, THROTTLED, ("tokometer_log_lines_dropped_total",)} & found.keys()


@pytest.mark.parametrize("line", ["throttled_usec 1500000", "throttled_time 1500000000"])
def test_throttling_is_that_of_the_group_and_of_those_above_it(tmp_path, line):
    groups = [tmp_path / "pod/container", tmp_path / "pod"]
    for group in groups:
        write(group / "cpu.stat", f"nr_throttled 4\n{line}\n")
    assert scraper(throttling=ThrottleMeter(groups))()[THROTTLED] == 3


def test_scrapes_without_a_descriptor_succeed_log_once_and_count_nothing_twice(tmp_path, caplog):
    write(tmp_path / "self/schedstat", "0 0 0\n")
    write(tmp_path / f"{os.getpid()}/task/1/schedstat", "5 2000000000 7\n")
    scrape = scraper(engines={"m": EngineMeter(lambda: [os.getpid()], tmp_path)})
    before = scrape()
    with no_descriptor_free():
        during = scrape()
        logged = len(caplog.records)
        scrape()
    after = scrape()
    assert len(caplog.records) == logged
    assert before[WAIT] == during[WAIT] == after[WAIT] == 2
    assert 0 < before[CPU] == during[CPU] <= after[CPU] <= sum(os.times()[:2]) + 1e-6
