"""What crosses the socket between the front and an engine."""

from dataclasses import fields

from tokometer.engine.messages import Inbox, Progress, Report, encode


def test_each_field_of_a_progress_arrives_under_its_own_name():
    progress = Progress(**{field.name: field.name for field in fields(Progress)})
    report = Report(at=1.0, used_pages=2, cached_pages=3, progress=[progress])
    assert Inbox().feed(encode(report)) == [report]
