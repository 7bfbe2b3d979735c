"""Keeps what --quantize makes of a model, so that a later start only reads it.

A file is the matrices' bytes one after another, then an index in JSON, then the index's size and checksum.
It is only a copy of work: whatever is wrong with it, the matrices are made again from the checkpoint.
"""

import fcntl
import hashlib
import json
import logging
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO, NamedTuple, get_args

import torch
from torch import Tensor

from tokometer_kernels.interface import Gate, Kernels, Matrix, Quantization

from .config import DecoderConfig, EncoderConfig

CACHE_VERSION = 2
TRAILER = struct.Struct("<QI")  # the index's size and its CRC
SAMPLES = 64  # places in each source file that are hashed, since sizes and times can agree by accident
SAMPLE_BYTES = 4096
PROBE_SHAPE = (64, 128)

log = logging.getLogger("tokometer.engine")


class Entry(NamedTuple):
    """One matrix in a file."""

    offset: int
    nbytes: int
    crc: int
    format: Quantization
    outputs: int
    inputs: int


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def file_identity(path: Path) -> tuple[object, ...]:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        samples = [
            os.pread(file.fileno(), SAMPLE_BYTES, status.st_size * i // SAMPLES) for i in range(SAMPLES)
        ]
    return path.name, status.st_size, status.st_mtime_ns, digest(samples)


def quantiser_identity(kernels: Kernels) -> list[bytes]:
    """What the kernels make of one fixed matrix. It shows a change that no version number does."""
    probe = torch.randn(PROBE_SHAPE, generator=torch.Generator().manual_seed(0))
    matrices = [kernels.pack(probe, gate="silu", quantize=format) for format in get_args(Quantization)]
    return [kernels.export(matrix).numpy().tobytes() for matrix in matrices]


def shape_of(config: DecoderConfig | EncoderConfig) -> object:
    """The config, without what options change and the weights do not depend on."""
    if isinstance(config, EncoderConfig):
        return replace(config, positions=0)
    return replace(config, positions=0, cache_format="16-bit", vision=None)


def read_index(file: BinaryIO, stamp: str) -> dict[str, Entry]:
    """Raises ValueError if the file is damaged, or was made from something else."""
    end = os.fstat(file.fileno()).st_size - TRAILER.size
    if end < 0:
        raise ValueError("it is truncated")
    nbytes, crc = TRAILER.unpack(os.pread(file.fileno(), TRAILER.size, end))
    if nbytes > end or zlib.crc32(text := os.pread(file.fileno(), nbytes, end - nbytes)) != crc:
        raise ValueError("it is damaged")
    index = json.loads(text)
    if index.get("stamp") != stamp:
        raise ValueError("the checkpoint or Tokometer has changed")
    return {key: Entry(*fields) for key, fields in index["matrices"].items()}


class QuantizeCache:
    """Where a loader looks for a quantised matrix, and leaves those that it had to make. This one has none.

    A key names a matrix within one model. No method raises because of the cache's files.
    """

    def restore(self, key: str, bias: Tensor | None, gate: Gate | None) -> Matrix | None:
        return None

    def keep(self, key: str, matrix: Matrix) -> None:
        pass


class CacheReader(QuantizeCache):
    def __init__(self, path: Path, file: BinaryIO, stamp: str, kernels: Kernels) -> None:
        self._path = path
        self._file = file
        self._kernels = kernels
        self._entries = read_index(file, stamp)

    def restore(self, key: str, bias: Tensor | None, gate: Gate | None) -> Matrix | None:
        entry = self._entries.get(key)
        if not entry:
            return None
        try:
            return self._kernels.restore(
                self._read(entry), entry.format, entry.outputs, entry.inputs, bias, gate
            )
        except (OSError, ValueError) as error:
            log.warning("Quantising the rest again, and removing %s: %s", self._path, error)
            self._entries = {}
            with suppress(OSError):
                self._path.unlink()
            return None

    def _read(self, entry: Entry) -> Tensor:
        data = torch.empty(entry.nbytes, dtype=torch.uint8)
        memory = data.numpy().data
        self._file.seek(entry.offset)
        if self._file.readinto(memory) < entry.nbytes or zlib.crc32(memory) != entry.crc:  # type: ignore[attr-defined]
            raise ValueError("it is damaged")
        return data


class CacheWriter(QuantizeCache):
    """Writes beside the file's place, and moves it there once it is whole and on the disk."""

    def __init__(self, path: Path, stamp: str, kernels: Kernels) -> None:
        self._path = path
        self._partial = path.with_suffix(".partial")  # always the same, so killed starts leave one at most
        self._stamp = stamp
        self._kernels = kernels
        self._entries: dict[str, Entry] = {}
        self._file = self._partial.open("wb")

    def keep(self, key: str, matrix: Matrix) -> None:
        if self._file.closed:
            return
        data = self._kernels.export(matrix).numpy().data
        format: Quantization = "int4" if matrix.format == "int4" else "int8"
        with self._abandoned_on_failure():
            offset = self._file.tell()
            self._file.write(data)
            self._entries[key] = Entry(
                offset, len(data), zlib.crc32(data), format, matrix.outputs, matrix.inputs
            )

    def publish(self) -> None:
        if self._file.closed:
            return
        index = json.dumps({"stamp": self._stamp, "matrices": self._entries}).encode()
        with self._abandoned_on_failure():
            self._file.write(index + TRAILER.pack(len(index), zlib.crc32(index)))
            self._file.flush()
            os.fsync(self._file.fileno())
            self._partial.replace(self._path)
            log.info("Kept the quantised weights in %s (%.0f MB)", self._path, self._file.tell() / 1e6)

    def close(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush too
            self._file.close()
        with suppress(OSError):
            self._partial.unlink()

    @contextmanager
    def _abandoned_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_not_kept(self._path, error)
            self.close()


def warn_not_kept(path: Path, error: OSError) -> None:
    log.warning(
        "The quantised weights are not kept, so each start makes them: %s: %s", path.parent, error.strerror
    )


def open_reader(path: Path, stamp: str, kernels: Kernels, stack: ExitStack) -> CacheReader | None:
    try:
        reader = CacheReader(path, stack.enter_context(path.open("rb")), stamp, kernels)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.info("Quantising again, as %s cannot be used: %s", path, error)
        return None
    log.info("Reading the quantised weights from %s", path)
    return reader


def open_writer(path: Path, stamp: str, kernels: Kernels, stack: ExitStack) -> CacheWriter | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = stack.enter_context(path.with_suffix(".lock").open("wb"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        writer = CacheWriter(path, stamp, kernels)
    except BlockingIOError:  # another start is writing the same file
        return None
    except OSError as error:
        warn_not_kept(path, error)
        return None
    stack.callback(writer.close)
    return writer


@contextmanager
def quantize_cache(
    folder: Path | None,
    sources: list[Path],
    config: DecoderConfig | EncoderConfig,
    quantize: Quantization | None,
    kernels: Kernels,
) -> Iterator[QuantizeCache]:
    """The cache for one load of the model in these files. What it was given is kept if the load succeeds."""
    if not (folder and quantize and kernels.layout):
        yield QuantizeCache()
        return
    # A changed checkpoint or layout keeps its name here, so its new file replaces the old one.
    place = digest(sources[0].absolute(), kernels.instruction_set)[:16]
    path = folder / f"{config.architecture}-{quantize}-{place}.weights"
    stamp = digest(
        CACHE_VERSION,
        version("tokometer"),
        kernels.layout,
        quantiser_identity(kernels),
        [file_identity(source) for source in sources],
        shape_of(config),
    )
    with ExitStack() as stack:
        cache = open_reader(path, stamp, kernels, stack) or open_writer(path, stamp, kernels, stack)
        yield cache or QuantizeCache()
        if isinstance(cache, CacheWriter):
            cache.publish()
