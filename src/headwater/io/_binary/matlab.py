"""The variables of a MAT or HDF5 file, looked over before anything large is unpacked."""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from headwater.core.arrays import Array, row_blocks
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked
from headwater.core.storage.scratch import Spool, goes_to_disk

# Structs are searched to the first depth. Far beyond the second, SciPy overflows its stack.
MAX_SEARCHED, MAX_NESTING = 8, 200
_NOT_NUMBERS = (b"char", b"cell")
# Integers that stand for an empty array's shape, or for an object such as a string or a table.
_PLACEHOLDERS = ("MATLAB_empty", "MATLAB_object_decode")
MATRIX, COMPRESSED = 14, 15
CELL, _STRUCT, _OBJECT, _FUNCTION, _OPAQUE = 1, 2, 3, 16, 17
BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by how the header of v5 to v7 ends
_PIECE = 2**20


@dataclass(frozen=True)
class Stored:
    """An array in an HDF5 file. MATLAB stores columns first, so HDF5 sees its own transposed."""

    dataset: Any
    path: Path

    @property
    def flipped(self) -> bool:
        return self.path.suffix.lower() == ".mat" or "MATLAB_class" in self.dataset.attrs

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dataset.shape[:: -1 if self.flipped else 1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.dataset.dtype

    def read(self) -> Array:
        return self._transposed() if self.flipped else self._transposed().T

    def _transposed(self) -> Array:
        fix, width = "Save a shorter stretch of it.", self.dtype.itemsize
        if len(self.shape) != 2 or not goes_to_disk(self.shape, self.dtype):
            check_unpacked(self.path, self.size * width, fix)
            return np.asarray(self.dataset[()]).T
        # Along the longer side, in whole chunks, so that each is unpacked once.
        upright = self.dataset.shape[1] >= self.dataset.shape[0]
        shape = max(self.shape), min(self.shape)
        chunk = (self.dataset.chunks or (1, 1))[upright]
        check_unpacked(self.path, self.size * width, fix, streamed=True)
        check_unpacked(self.path, chunk * shape[1] * width, fix)
        table = Spool(shape, self.dtype).fill(
            self.dataset[:, rows].T if upright else self.dataset[rows]
            for rows in row_blocks(shape[0], shape[1], multiple=chunk)
        )
        return table if upright else table.T


def variables_of(
    group: Any, path: Path, seen: set[Any], prefix: str = ""
) -> Iterator[tuple[str, Array | Stored | None]]:
    """With the fields of a struct as `struct.field`, and None for what is not read."""
    import h5py

    for key in group:
        if key.startswith(("__", "#")):
            continue
        if isinstance(group, h5py.Group) and not isinstance(
            group.get(key, getlink=True), h5py.HardLink
        ):
            continue
        name, value = prefix + key, group[key]
        if isinstance(value, Mapping) and prefix.count(".") < MAX_SEARCHED:
            if isinstance(value, h5py.Group):
                if value.id in seen:  # links can form loops
                    yield name, None
                    continue
                seen.add(value.id)
            yield from variables_of(value, path, seen, f"{name}.")
        elif isinstance(value, h5py.Dataset):
            skip = value.attrs.get("MATLAB_class") in _NOT_NUMBERS
            skip |= any(mark in value.attrs for mark in _PLACEHOLDERS)
            if skip or value.dtype.kind not in "biuf" or value.shape is None:
                yield name, None
            else:
                stored = Stored(value, path)
                yield name, stored if stored.size > 1 else stored.read()
        else:
            yield name, np.asarray(value) if isinstance(value, np.ndarray | int | float) else None


class _Element:
    """One variable's bytes, in order, unpacked a piece at a time if they are compressed."""

    def __init__(self, handle: IO[bytes], compressed: bool) -> None:
        self.handle, self.at = handle, 0
        self.inflater = zlib.decompressobj() if compressed else None
        self.ready = memoryview(b"")

    def _piece(self, most: int) -> bytes:
        if self.inflater is None:
            return self.handle.read(most)
        while not len(self.ready) and not self.inflater.eof:
            packed = self.inflater.unconsumed_tail or self.handle.read(2**14)
            self.ready = memoryview(self.inflater.decompress(packed, _PIECE))
            if not packed:
                break
        piece, self.ready = self.ready[:most], self.ready[most:]
        return bytes(piece)

    def take(self, count: int) -> bytes:
        """Pass over `count` bytes, and give the first few."""
        first, end = b"", self.at + count
        while self.at < end:
            if not (piece := self._piece(min(end - self.at, _PIECE))):
                raise EOFError
            first, self.at = first + piece[: 256 - len(first)], self.at + len(piece)
        return first


def _sizes(element: _Element, order: str, path: Path) -> Iterator[int]:
    """The bytes that a variable claims, and that each cell or struct within it does."""
    size = struct.unpack(f"{order}2I", element.take(8))[1]
    yield size
    ends, opening = [8 + size], size > 0
    while ends:
        if element.at >= ends[-1]:
            ends.pop()
        elif opening:  # a matrix begins with its class and then, unless it is opaque, its shape
            opening, kind = False, struct.unpack(f"{order}4I", element.take(16))[2] & 0xFF
            if kind in (CELL, _STRUCT, _OBJECT):
                size = struct.unpack(f"{order}2I", element.take(8))[1]
                if not size or size > 256:  # no shape that SciPy would accept
                    return
                shape = np.frombuffer(element.take(size + -size % 8)[:size], f"{order}i4")
                yield 8 * abs(math.prod(shape.tolist()))
            elif kind not in (_FUNCTION, _OPAQUE):
                if len(ends) == 1:
                    return
                element.take(ends[-1] - element.at)
        else:
            kind, size = struct.unpack(f"{order}2I", element.take(8))
            if kind == MATRIX and size:
                ends.append(element.at + size)
                opening = True
                if len(ends) > MAX_NESTING:
                    raise InputError(
                        f"{path} has structs or cells nested {len(ends)} or more deep, and the "
                        f"limit is {MAX_NESTING}. Save the recording as a variable of its own."
                    )
            elif not kind >> 16:  # else the value is within the tag
                element.take(size + -size % 8)


def check_mat(path: Path) -> None:
    """Refuse a v5 to v7 file that is too large or too deep. Damage is left for SciPy to name."""
    with path.open("rb") as handle:
        order, total = BYTE_ORDERS.get(handle.read(128)[124:]), 0
        while order and len(tag := handle.read(8)) == 8:
            kind, size = struct.unpack(f"{order}2I", tag)
            following = handle.tell() + size
            if kind != COMPRESSED:
                handle.seek(-8, 1)
            with suppress(EOFError, zlib.error):
                for claimed in _sizes(_Element(handle, kind == COMPRESSED), order, path):
                    total += claimed
                    check_unpacked(path, total, "Save the recording alone, with -v7.3.")
            handle.seek(following)
