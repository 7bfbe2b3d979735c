"""Tells whether a model's files are still the ones that were read."""

from pathlib import Path

from .gguf.header import split_parts

READ_SUFFIXES = (".json", ".jinja", ".model", ".safetensors")


def size_and_date(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def files_of(path: Path) -> list[Path]:
    in_folder = [file for suffix in READ_SUFFIXES for file in path.glob(f"*{suffix}")]
    return in_folder or split_parts(path)


class Stamp:
    """The size and date of each file of some folders or GGUF models, as they were when it was made."""

    def __init__(self, *paths: Path) -> None:
        self._files = {file: size_and_date(file) for path in paths for file in files_of(path)}

    def is_stale(self) -> bool:
        """It opens nothing, so it works without a free descriptor."""
        return any(size_and_date(file) != stamped for file, stamped in self._files.items())
