import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.templates import ALTERNATING, STRICT
from tests.templates.matrix import Subject, cells


@pytest.mark.parametrize("source", STRICT.values(), ids=STRICT)
def test_each_strict_template_passes_the_matrix(source):
    for kind, name, check in cells(Subject(source)):
        try:
            check()
        except Exception as error:
            error.add_note(f"{kind}: {name}")
            raise


def test_the_script_names_a_template_that_loses_text(tmp_path):
    (tmp_path / "good.jinja").write_text(ALTERNATING)
    (tmp_path / "forgetful.jinja").write_text("{{ messages[-1].content }}")
    command = [sys.executable, "-m", "tests.templates", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    forgetful, _, good = done.stdout.partition("\ngood ")
    assert done.returncode == 1
    assert "histories, two rounds: AssertionError('lost or doubled text" in forgetful
    assert "Error" not in good
