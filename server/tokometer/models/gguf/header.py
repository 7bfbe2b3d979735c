"""Reads the metadata and the table of tensors at the start of a GGUF file.

The gguf package's reader trusts the sizes that it finds, and takes many seconds over a vocabulary.
"""

import math
import os
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from ...errors import StartupError
from .ollama import OWN_ARCHITECTURES, ollama_cause, ollama_signs

MAGIC = b"GGUF"
VERSIONS = (2, 3)
LFS_POINTER = b"version https://git-lfs"
SPLIT_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)

# Far above any model's: the largest vocabularies take 15 MB and a million values.
MAX_HEADER_BYTES = 128 << 20
MAX_VALUES = 1 << 23
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 17
MAX_NAME_BYTES = 256
MAX_DIMENSIONS = 4

NUMBER_CODES = MappingProxyType(  # as the struct module has them
    {
        GGUFValueType.UINT8: "B",
        GGUFValueType.INT8: "b",
        GGUFValueType.UINT16: "H",
        GGUFValueType.INT16: "h",
        GGUFValueType.UINT32: "I",
        GGUFValueType.INT32: "i",
        GGUFValueType.UINT64: "Q",
        GGUFValueType.INT64: "q",
        GGUFValueType.FLOAT32: "f",
        GGUFValueType.FLOAT64: "d",
        GGUFValueType.BOOL: "?",
    }
)


def refusal(path: Path, cause: object) -> StartupError:
    """For a sound file that holds something we cannot run."""
    return StartupError(f"{path}: {cause}")


def damage(path: Path, cause: object) -> StartupError:
    return StartupError(f"{path} is damaged: {cause}. Download it again")


@dataclass(frozen=True)
class GgufTensor:
    """Where a tensor's bytes are."""

    path: Path
    offset: int
    format: str  # GGML's name, in lower case
    shape: tuple[int, ...]  # in PyTorch's order, the reverse of the file's
    nbytes: int

    @property
    def row_bytes(self) -> int:
        return self.nbytes // math.prod(self.shape[:-1])

    def rows(self, first: int, count: int) -> "GgufTensor":
        """Some of a vector's values, or of the rows that all the dimensions but the last make."""
        is_vector = len(self.shape) == 1
        if is_vector and GGML_QUANT_SIZES[GGMLQuantizationType[self.format.upper()]][0] > 1:
            raise refusal(self.path, "it has a quantised bias")
        step = self.nbytes // self.shape[0] if is_vector else self.row_bytes
        shape = (count,) if is_vector else (count, self.shape[-1])
        return replace(self, offset=self.offset + first * step, shape=shape, nbytes=count * step)


@dataclass(frozen=True)
class Header:
    """What a GGUF file, with all its parts, says of itself. Every tensor lies within its file.

    Bytes of text that are not UTF-8 are kept as surrogates, so only the code that needs a value refuses it.
    """

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


class Cursor:
    """Reads a header from front to back. No size is believed until the file is known to hold that much."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.position = 0
        self._file = file
        self._end = min(self.size, MAX_HEADER_BYTES)
        self._values_left = MAX_VALUES

    def take(self, nbytes: int) -> bytes:
        self.position += nbytes
        if self.position > self._end or len(data := self._file.read(nbytes)) < nbytes:
            if self.position <= MAX_HEADER_BYTES:
                raise damage(self.path, f"it is truncated, and ends within its header at byte {self.size:,}")
            raise damage(self.path, f"its header would take more than {MAX_HEADER_BYTES >> 20} MiB")
        return data

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def count(self, nbytes: int, most: int, what: str) -> int:
        count = self.integer(nbytes)
        if count > most:
            raise damage(self.path, f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def name(self) -> str:
        """A key, or a tensor's name. It is safe to print."""
        name = self.take(self.count(8, MAX_NAME_BYTES, "bytes in a name")).decode(errors="surrogateescape")
        if not name.isprintable():
            raise damage(
                self.path, f"the name of a key or a tensor is garbled, before byte {self.position:,}"
            )
        return name

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        kind = self.integer(4)
        count = self.count(8, self._values_left, f"values for {key}")
        self._values_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        if kind not in NUMBER_CODES:
            raise damage(self.path, f"{key} has values of the unknown type {kind}")
        return self.numbers(NUMBER_CODES[kind], count)


def check_start(cursor: Cursor) -> None:
    path = cursor.path
    if not cursor.size:
        raise damage(path, "it is empty")
    start = cursor.take(min(cursor.size, len(MAGIC)))
    if start != MAGIC[: len(start)]:
        if (
            cursor.size > len(LFS_POINTER)
            and start + cursor.take(len(LFS_POINTER) - len(start)) == LFS_POINTER
        ):
            raise StartupError(f"{path} is only a Git LFS pointer; run git lfs pull in its folder")
        raise StartupError(
            f"{path} is not a GGUF file; give one, or a folder with config.json and safetensors"
        )
    stated = cursor.take(4)
    if int.from_bytes(stated, "big") in VERSIONS:
        raise refusal(path, "it is a big-endian GGUF file; download the little-endian one")
    if (version := int.from_bytes(stated, "little")) not in VERSIONS:
        raise refusal(path, f"it is GGUF version {version}, and only versions 2 and 3 are read")


def read_tensor(cursor: Cursor, name: str) -> GgufTensor:
    """Its offset is still from the start of the data."""
    path = cursor.path
    dimensions = cursor.count(4, MAX_DIMENSIONS, f"dimensions for {name}")
    shape = tuple(reversed(cursor.numbers("Q", dimensions)))
    number = cursor.integer(4)
    try:
        kind = GGMLQuantizationType(number)
    except ValueError:
        cause = f"{name} has the unknown type {number}, perhaps one of ik_llama.cpp's; use another file"
        raise refusal(path, cause) from None
    block_weights, block_bytes = GGML_QUANT_SIZES[kind]
    if not shape or 0 in shape or shape[-1] % block_weights:
        raise damage(path, f"{name} has the shape {shape}, which no {kind.name} tensor can have")
    nbytes = math.prod(shape) // block_weights * block_bytes
    return GgufTensor(path, cursor.integer(8), kind.name.lower(), shape, nbytes)


def placed(cursor: Cursor, tensors: dict[str, GgufTensor], alignment: Any) -> dict[str, GgufTensor]:
    """The tensors with their offsets in the file. They must follow each other, as llama.cpp requires too."""
    path = cursor.path
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damage(path, "general.alignment is not a power of two")
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.offset != end + -end % alignment:
            raise damage(path, f"{name} does not start where the tensor before it ends")
        end = tensor.offset + tensor.nbytes
    start = cursor.position + -cursor.position % alignment
    if tensors and start + end > cursor.size:
        raise damage(path, f"it is truncated, with {cursor.size:,} of its {start + end:,} bytes")
    return {name: replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}


def read_part(path: Path) -> Header:
    """One file alone, even if it is a part of a split one."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    try:
        with path.open("rb") as file:
            cursor = Cursor(path, file)
            check_start(cursor)
            tensor_count = cursor.count(8, MAX_TENSORS, "tensors")
            for _ in range(cursor.count(8, MAX_KEYS, "keys")):
                if (key := cursor.name()) in metadata:
                    raise damage(path, f"it has the key {key} twice")
                metadata[key] = cursor.value(key)
            if metadata.get("general.architecture") in OWN_ARCHITECTURES:  # its tensors would seem damaged
                raise refusal(path, ollama_cause(ollama_signs(metadata)))
            for _ in range(tensor_count):
                if (name := cursor.name()) in tensors:
                    raise damage(path, f"it has the tensor {name} twice")
                tensors[name] = read_tensor(cursor, name)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return Header(path, metadata, placed(cursor, tensors, alignment))


def split_parts(path: Path) -> list[Path]:
    """All the files that this one's name says belong together, in order. A whole file is its only part."""
    match = SPLIT_NAME.fullmatch(path.name)
    if not match:
        return [path]
    stem, count, suffix = match["stem"], match["count"], match["suffix"]
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]


def read_header(path: Path) -> Header:
    """The header of a file, or of a split one from its first part. Raises StartupError."""
    first = read_part(path)
    count = first.metadata.get("split.count", 0)
    if count in (0, 1):
        return first
    parts = split_parts(path)
    if len(parts) != count:
        raise refusal(
            path, "it is one part of a split file, and must keep its name, NAME-00001-of-0000N.gguf"
        )
    if path != parts[0]:
        raise refusal(path, f"it is a later part of a split file; give the first, {parts[0].name}")
    if missing := [part for part in parts if not part.exists()]:
        raise refusal(path, f"its part {missing[0].name} is missing; put all {count} in one folder")
    tensors: dict[str, GgufTensor] = {}
    for number, header in enumerate([first, *map(read_part, parts[1:])]):
        if header.metadata.get("split.no") != number or tensors.keys() & header.tensors.keys():
            raise damage(header.path, f"it is not part {number + 1} of {path.name}")
        tensors |= header.tensors
    if len(tensors) != first.metadata.get("split.tensors.count"):
        raise damage(path, "its parts do not hold the number of tensors that it states")
    return Header(path, first.metadata, tensors)
