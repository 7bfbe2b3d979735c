"""Makes a virtual environment of the Python that runs this, unless the folder already is one.

The file `.python` in it is for make: its time changes only when all else must be installed again.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from .machine import check_machine

# An upgrade of the system can put a new Python behind an environment, which then has no packages folder.
WHERE_FROM = """
import os, sysconfig
if os.path.isdir(sysconfig.get_path("purelib")):
    print(sysconfig.get_path("stdlib"))
"""


def library_behind(folder: Path) -> Path | None:
    """The standard library of the environment's Python, which identifies it. None if it does not work."""
    try:
        answer = subprocess.run([folder / "bin/python", "-c", WHERE_FROM], capture_output=True, text=True)
    except OSError:
        return None
    return Path(answer.stdout.strip()).resolve() if answer.stdout else None


def is_disposable(folder: Path) -> bool:
    """venv makes its folders first, and then pyvenv.cfg."""
    return (folder / "pyvenv.cfg").exists() or not any(path.is_file() for path in folder.rglob("*"))


def create(folder: Path, stale: list[Path]) -> None:
    if not is_disposable(folder):
        sys.exit(f"{folder} holds files but is no virtual environment, so it is left alone. Move it away.")
    print(f"Making a new {folder} with Python {platform.python_version()}.", flush=True)
    for build in stale:
        shutil.rmtree(build, ignore_errors=True)
    venv.create(folder.resolve(), clear=True, symlinks=True)


def add_pip(folder: Path) -> None:
    python = folder / "bin/python"
    if subprocess.run([python, "-c", "import pip"], capture_output=True).returncode:
        subprocess.run([python, "-m", "ensurepip", "--default-pip"], stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compiler", default="c++")
    parser.add_argument(
        "--stale", type=Path, nargs="*", default=[], help="builds that go with the old Python"
    )
    parser.add_argument("--keep-finished", action="store_true", help="even if it is another Python's")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    stamp = folder / ".python"

    library = library_behind(folder)
    fits = library == Path(sysconfig.get_path("stdlib")).resolve()
    if library and not fits and arguments.keep_finished and (folder / ".installed").exists():
        print(f"Keeping {folder}, which is another Python's.")
        print(f"To replace it: make install PYTHON={sys.executable}")
        fits = True
    if fits and stamp.exists():
        return
    if not fits or not (folder / ".installed").exists():
        check_machine(arguments.compiler)
    if not fits:
        create(folder, arguments.stale)
    add_pip(folder)
    stamp.touch()


if __name__ == "__main__":
    main()
