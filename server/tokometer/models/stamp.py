"""Tells whether a model's files are still the ones that were read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .gguf.header import split_parts

READ_SUFFIXES = (".json", ".jinja", ".model", ".safetensors")


@dataclass(frozen=True)
class Stamp:
    """The size and date of each file of a folder or a GGUF model. A file that is missing has none."""

    path: Path
    files: frozenset[tuple[str, int, int]]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        in_folder = [file for suffix in READ_SUFFIXES for file in path.glob(f"*{suffix}")]
        files = set()
        for file in in_folder or split_parts(path):
            with suppress(OSError):
                status = file.stat()
                files.add((file.name, status.st_size, status.st_mtime_ns))
        return cls(path, frozenset(files))

    def is_stale(self) -> bool:
        return self != Stamp.of(self.path)
