"""Following a file through partial lines and rotations."""

import random
from contextlib import closing

import pytest

from tokometer_exporter.watch.log_source import LONGEST_LINE, Lines, LogFile


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "engine.log"
    path.write_text("old\npart")
    return path


@pytest.fixture(params=[True, False], ids=["held open", "opened for each read"])
def file(path, request):
    with closing(LogFile(path, stays_open=request.param)) as file:
        assert file.backlog() == ["old"]
        yield file


def news(file):
    return [line for lines in iter(file.read, None) for line in lines]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_line_waits_for_its_end(path, file):
    append(path, "ial")
    assert news(file) == []
    append(path, "\nnext\n")
    assert news(file) == ["partial", "next"]


def test_a_file_that_is_replaced_is_read_from_its_start(path, file):
    append(path, "\n")
    assert news(file) == ["part"]
    path.rename(path.with_suffix(".1"))
    assert news(file) == []
    path.write_text("a first line, longer than the old file\n")
    assert news(file) == ["a first line, longer than the old file"]


def test_a_renamed_file_is_read_until_its_writer_moves_on(path):
    with closing(LogFile(path)) as file:
        file.backlog()
        old = path.rename(path.with_suffix(".1"))
        path.touch()
        assert news(file) == []
        append(old, "ial\n")
        append(path, "new\n")
        assert news(file) == ["partial", "new"]


@pytest.mark.parametrize(
    "content",
    ["a\n", "a" + " " * 50 + "\n", "\0" * 3 * LONGEST_LINE + "a\n"],
    ids=["shorter", "longer", "a hole"],
)
def test_a_truncation_is_noticed_however_far_the_file_has_grown_again(path, file, content):
    path.write_text(content)
    assert news(file) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_come_out_the_same_wherever_the_bytes_are_cut(encoding):
    data = f"é\u2028😀\r\n{'x' * 2 * LONGEST_LINE}\n\x1b[31mred\x1b[0m\nlast".encode(encoding)
    chance = random.Random(1)
    for _ in range(20):
        cuts = sorted({*chance.sample(range(2, 16), 4), *chance.sample(range(16, len(data)), 4)})
        lines = Lines()
        found = [
            line for a, b in zip([0, *cuts], [*cuts, None], strict=True) for line in lines.add(data[a:b])
        ]
        assert found + lines.end() == ["é\u2028😀", "red", "last"]
