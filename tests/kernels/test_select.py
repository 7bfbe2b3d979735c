import subprocess
import sys

import pytest

from tokometer_kernels.cpu import instruction_sets
from tokometer_kernels.select import select_kernels


def test_the_fastest_instruction_set_is_the_default():
    assert select_kernels(1).instruction_set == instruction_sets()[0]


@pytest.mark.parametrize("name", ["portable", "reference"])
def test_a_slow_path_is_a_warning(caplog, name):
    assert select_kernels(1, name).instruction_set == name
    assert [(r.levelname, "slower" in r.message) for r in caplog.records] == [("WARNING", True)]


def test_without_the_extension_the_reference_is_taken_with_a_warning():
    program = (
        "import sys; sys.modules['tokometer_kernels._native'] = None;"
        "from tokometer_kernels.select import select_kernels;"
        "print('imported', file=sys.stderr);"
        "print(select_kernels(1).instruction_set)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout == "reference\n"
    imported, not_loaded, slower = result.stderr.splitlines()
    assert imported == "imported"  # the warnings wait until the CPU is chosen
    assert not_loaded.startswith("The compiled kernels did not load (import of tokometer_kernels._native")
    assert slower.startswith("Using the PyTorch reference kernels")


def test_an_unknown_instruction_set_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'mmx'; it runs .*portable, reference"):
        select_kernels(1, "mmx")
