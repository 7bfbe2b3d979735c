import logging

from tokometer.models.stores.progress import DownloadLog, reporting_bar


def test_the_log_has_the_start_the_end_and_a_line_every_few_seconds(caplog):
    caplog.set_level(logging.INFO, "tokometer")
    report = DownloadLog("o/r:100%s", iter([0, 1, 4, 5, 6]).__next__)
    for megabytes in (0, 100, 500, 900, 2000):
        report(megabytes * 10**6, 2 * 10**9)
    assert caplog.messages == [
        "Downloading o/r:100%s: 0.0 kB of 2.0 GB (0%)",
        "Downloading o/r:100%s: 500.0 MB of 2.0 GB (25%), 125.0 MB/s",
        "Downloading o/r:100%s: 2.0 GB of 2.0 GB (100%)",
    ]


def test_two_bars_of_one_file_make_one_count_that_only_grows():
    counts = []
    bar = reporting_bar(counts.append, 100)
    with bar() as received, bar() as written:
        received.update(40)
        written.update(30)
        written.update(30)
        received.update(-40)  # a server that cannot resume starts again
        received.update(120)
        written.update(40)
    assert counts == [40, 60, 100]
