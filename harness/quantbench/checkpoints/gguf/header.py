"""The header of a GGUF file, or of all the parts of a split one. Reads no tensor and imports no torch.

The gguf package gives the types and their sizes. Its own reader is not used: that makes a numpy array of every
token of the vocabulary, and believes any count that a damaged file states.
"""

import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from quantbench.errors import InputError
from quantbench.files.userfile import refuse_lfs_pointer
from quantbench.phrases import printable

MAX_HEADER_BYTES = 256 * 2**20
MAX_ENTRIES = 2**16  # of metadata, and of tensors, in one file
MAX_STRINGS = 2**22  # in all arrays together; the largest vocabularies have a quarter of that, with their merges
LONGEST_KEPT_ARRAY = 4096

_MAGIC = b"GGUF"
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART_NAME = re.compile(r"(.*-)\d{5}(-of-\d{5}(?:\.gguf)?)", re.IGNORECASE)


@dataclass(frozen=True)
class LongArray:
    """Stands in the metadata for an array that was passed over, such as the vocabulary."""

    length: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class GgufTensor:
    name: str  # llama.cpp's, such as "blk.0.attn_q.weight"
    shape: tuple[int, ...]  # in torch's order, which is the reverse of ggml's: [N, K], or [experts, N, K]
    type: str  # "Q4_K", "F16"; or "type 137" for one that the gguf package does not know
    nbytes: int
    path: Path
    offset: int  # from the start of that file

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GgufHeader:
    path: Path  # of a split model, its first part
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    is_big_endian: bool = False

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def setting(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own keys: "block_count" is `llama.block_count` in a Llama."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def error(self, message: str) -> InputError:
        return InputError(printable(f"{self.path}: {message}"))


def is_gguf(path: str | Path) -> bool:
    """By its name, or by its first bytes, since Ollama keeps them under a hash."""
    path = Path(path).expanduser()
    if not os.access(path, os.R_OK) or not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == _MAGIC


def read_gguf_header(path: str | Path) -> GgufHeader:
    """Any one part of a split model stands for them all."""
    named = _read_file(Path(path).expanduser())
    count = named.metadata.get("split.count", 1)
    if type(count) is not int or count <= 1:
        return named
    if not (match := _PART_NAME.fullmatch(named.path.name)):
        raise named.error(f"it is one of {count} parts: give them back their names, NAME-00001-of-{count:05}.gguf")
    parts = []
    for number in range(1, count + 1):
        part = named.path.with_name(f"{match[1]}{number:05}{match[2]}")
        if not part.exists():
            raise named.error(f"its part {part.name} is missing: finish the download")
        parts.append(named if part == named.path else _read_file(part))
    first, tensors = parts[0], {name: tensor for part in parts for name, tensor in part.tensors.items()}
    numbers = [part.metadata.get("split.no") for part in parts]
    if numbers != list(range(count)) or len(tensors) != first.metadata.get("split.tensors.count"):
        raise first.error(f"its {count} parts do not belong together: download them all again")
    return GgufHeader(first.path, first.metadata, tensors, first.is_big_endian)


def _read_file(path: Path) -> GgufHeader:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file: name a .gguf file")
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            return _Parser(path, file).header()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = path.stat().st_size
        self._position = 0
        self._order = "<"
        self._strings = 0

    def header(self) -> GgufHeader:
        if self._size < 4 or self._take(4) != _MAGIC:
            raise InputError(f"{self._path} is not a GGUF file: download it again, or convert the model again")
        version = self._take(4)
        self._order = "<" if version[0] else ">"
        if (number := struct.unpack(self._order + "I", version)[0]) not in (2, 3):
            raise InputError(f"{self._path} is GGUF version {number}, and only 2 and 3 are read: convert it again")
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims {tensor_count} tensors and {key_count} keys; the limit is {MAX_ENTRIES}")
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0:
            raise self._damaged(f"general.alignment is {alignment!r}")
        tensors = self._placed(entries, start=self._position + -self._position % alignment)
        return GgufHeader(self._path, metadata, tensors, is_big_endian=self._order == ">")

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self._string(), self._number("I")
        if rank > 8:
            raise self._damaged(f"a tensor claims {rank} dimensions")
        return name, self._numbers("Q", rank)[::-1], self._number("I"), self._number("Q")

    def _placed(self, entries: list[tuple[str, tuple[int, ...], int, int]], start: int) -> dict[str, GgufTensor]:
        import gguf

        known = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
        offsets = sorted({offset for *_, offset in entries})
        ends = dict(zip(offsets, [*offsets[1:], self._size - start], strict=False))
        tensors = {}
        for name, shape, kind, offset in entries:
            room = ends[offset] - offset
            type_name, nbytes = f"type {kind}", room  # a newer type, or a fork's, fills the room that it was given
            if kind in known:
                type_name, block_elements, block_bytes = known[kind]
                if shape and shape[-1] % block_elements:
                    raise self._damaged(f"{name} has rows of {shape[-1]}, which blocks of {type_name} do not fill")
                nbytes = math.prod(shape) // block_elements * block_bytes
            if nbytes < 0 or start + offset + nbytes > self._size:
                raise InputError(printable(f"{self._path} is cut short, and lacks {name}: finish the download"))
            if nbytes > room or name in tensors:
                raise self._damaged(f"{name} {'is there twice' if name in tensors else 'overlaps the next tensor'}")
            tensors[name] = GgufTensor(name, shape, type_name, nbytes, self._path, start + offset)
        return tensors

    def _value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self._number(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY or depth > 2:
            raise self._damaged(f"it has a value of the unknown type {kind}")
        kind, length = self._number("I"), self._number("Q")
        if kind in _SCALARS and length <= LONGEST_KEPT_ARRAY:
            return list(self._numbers(_SCALARS[kind], length))
        if kind in _SCALARS:
            self._take(length * struct.calcsize(self._order + _SCALARS[kind]))
            return LongArray(length)
        self._strings += length
        if self._strings > MAX_STRINGS:
            raise self._damaged(f"it claims {self._strings} strings; the limit is {MAX_STRINGS}")
        if kind != _STRING or length <= LONGEST_KEPT_ARRAY:
            return [self._value(kind, depth + 1) for _ in range(length)]
        unpack = struct.Struct(self._order + "Q").unpack
        for _ in range(length):
            self._take(*unpack(self._take(8)))
        return LongArray(length)

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"{self._order}{count}{code}")
        return layout.unpack(self._take(layout.size))

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise self._damaged("it ends inside its header")
        if self._position > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return self._file.read(count)

    def _damaged(self, cause: str) -> InputError:
        return InputError(printable(f"{self._path} is a damaged GGUF file ({cause}): download it again"))
