"""Models that are named by a path."""

import os

import pytest

from tests.server.models.stores.machine import checkpoint_files, gguf_files, write_files
from tokometer.errors import StartupError
from tokometer.models.hub import locate


def test_a_folder_means_its_checkpoint_or_else_its_one_gguf_model(machine):
    parts = ("a-00001-of-00002.gguf", "a-00002-of-00002.gguf")
    folder = write_files(machine.home / "model", gguf_files(*parts, "mmproj-F16.gguf"))
    assert locate("~/model") == folder / parts[0]
    write_files(folder, gguf_files("b.gguf"))
    with pytest.raises(StartupError, match=f"several GGUF models; give the path of one: {parts[0]}, b.gguf"):
        locate("~/model")
    write_files(folder, checkpoint_files())
    assert locate("~/model") == folder


@pytest.mark.parametrize("name", ["my model", "wide\u3000space", os.fsdecode(b"caf\xe9"), "a:b"])
def test_any_path_will_do(machine, name):
    folder = write_files(machine.home / name, checkpoint_files())
    assert locate(str(folder)) == folder


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("", "'' is no name for a model"),
        ("o/r:a\nb", r"'o/r:a\nb' is no name for a model"),
        ("nul\0", r"'nul\x00' is no name for a model"),
        ("./gone.gguf", "there is no file ./gone.gguf"),
        ("./gone", "./gone is neither a folder nor a Hub name"),
        ("~no-such-user/model", "~no-such-user/model is neither a folder nor a Hub name"),
        ("pipe", "pipe is neither a folder nor a plain file"),
    ],
)
def test_a_name_of_no_model(machine, name, said):
    os.mkfifo(machine.home / "pipe")
    with pytest.raises(StartupError) as refusal:
        locate(name)
    assert str(refusal.value).startswith(said)
