"""The bytes of a MAT file of v5 to v7: checked before SciPy unpacks them, and spliced to write.

Such a file is a run of tagged elements, each perhaps compressed. A matrix holds further elements:
its class, its shape, its name, and then its values, cells or fields.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked, in_bytes

MAX_NESTING = 200  # far beyond this, SciPy overflows its stack
MOST_IN_A_MAT = 2**31 - 2**12  # SciPy would write twice as much, which is past MATLAB's limit
BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by how the header ends
_PIECE = 2**20  # bytes that are unpacked at once
# The types of elements, from MathWorks' "MAT-File Format".
_INT32 = 5
_UINT32 = 6
_MATRIX = 14
_COMPRESSED = 15
# The classes of matrices, likewise.
_CELL = 1
_CHAR = 4
_CONTAINERS = (_CELL, 2, 3)  # cells, structs and objects
_SHAPELESS = (16, 17)  # functions and opaque objects
_CLASS_AND_TYPE = {8: (6, 9), 4: (7, 7)}  # of double and single, by size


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
            piece = self._piece(min(end - self.at, _PIECE))
            if not piece:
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
            if kind in _CONTAINERS:
                size = struct.unpack(f"{order}2I", element.take(8))[1]
                if not size or size > 256:  # no shape that SciPy would accept
                    return
                shape = np.frombuffer(element.take(size + -size % 8)[:size], f"{order}i4")
                yield 8 * abs(math.prod(shape.tolist()))
            elif kind not in _SHAPELESS:
                if len(ends) == 1:
                    return
                element.take(ends[-1] - element.at)
        else:
            kind, size = struct.unpack(f"{order}2I", element.take(8))
            if kind == _MATRIX and size:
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
            if kind != _COMPRESSED:
                handle.seek(-8, 1)
            with suppress(EOFError, zlib.error):
                for claimed in _sizes(_Element(handle, kind == _COMPRESSED), order, path):
                    total += claimed
                    check_unpacked(path, total, "Save the recording alone, with -v7.3.")
            handle.seek(following)


def check_fits_mat(size: int) -> None:
    if size > MOST_IN_A_MAT:
        raise InputError(
            f"The result takes {in_bytes(size)}, and the limit for a .mat file is "
            f"{in_bytes(MOST_IN_A_MAT)}. Write .npy."
        )


def _element(kind: int, content: bytes, order: str) -> bytes:
    return struct.pack(f"{order}2I", kind, len(content)) + content + bytes(-len(content) % 8)


def _parts(matrix: memoryview, order: str) -> Iterator[tuple[memoryview, memoryview]]:
    """Each element within a matrix, whole and without its tag."""
    at = 8
    while at < len(matrix):
        kind, size = struct.unpack_from(f"{order}2I", matrix, at)
        start, size = (at + 4, kind >> 16) if kind >> 16 else (at + 8, size)
        end = start + size + -(start + size) % 8
        yield matrix[at:end], matrix[start : start + size]
        at = end


def _spliced(matrix: memoryview, new: Mapping[str, Array], order: str) -> bytes:
    """`new` is by the path of fields within this matrix; the empty path is the matrix itself."""
    whole, content = map(list, zip(*_parts(matrix, order), strict=True))
    kind = struct.unpack_from(f"{order}I", content[0])[0] & 0xFF
    if kind == _CELL:  # of one item, which was read as the item
        whole[3] = _spliced(whole[3], new, order)
    elif "" in new:
        values = new[""]
        new_class, new_type = _CLASS_AND_TYPE[values.itemsize]
        whole[0] = _element(_UINT32, struct.pack(f"{order}2I", new_class, 0), order)
        if kind == _CHAR:  # the name of the file that held the values
            whole[1] = _element(_INT32, np.array(values.shape, f"{order}i4").tobytes(), order)
        samples = values.astype(f"{order}f{values.itemsize}").tobytes("F")
        whole[3:] = [_element(new_type, samples, order)]
    else:
        length = struct.unpack(f"{order}i", content[3])[0]
        for k, field in enumerate(np.frombuffer(content[4], f"S{length}").tolist()):
            inner = _within(new, field.partition(b"\0")[0])
            if inner:
                whole[5 + k] = _spliced(whole[5 + k], inner, order)
    check_fits_mat(sum(map(len, whole)))
    return _element(_MATRIX, b"".join(whole), order)


def _within(new: Mapping[str, Array], name: bytes) -> dict[str, Array]:
    """The new values under the variable or field `name`, by the rest of their path."""
    parted = ((*path.partition("."), values) for path, values in new.items())
    return {rest: values for first, _, rest, values in parted if first == name.decode("latin-1")}


def replace_in_mat(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """Copy a file with new values in some variables, where `struct.field` names a field.

    The bytes are spliced, since loading and saving with SciPy loses strings, tables and objects.
    """
    with source.open("rb") as old, target.open("wb") as file:
        file.write(header := old.read(128))
        order = BYTE_ORDERS[header[124:]]
        objects_at = struct.unpack(f"{order}Q", header[116:124])[0]
        while len(tag := old.read(8)) == 8:
            if old.tell() - 8 == objects_at:  # the header points at the contents of objects
                moved_to = file.tell()
                file.seek(116)
                file.write(struct.pack(f"{order}Q", moved_to))
                file.seek(moved_to)
            kind, size = struct.unpack(f"{order}2I", tag)
            stored = tag + old.read(size)
            matrix = memoryview(zlib.decompress(stored[8:]) if kind == _COMPRESSED else stored)
            for _, name in islice(_parts(matrix, order), 2, 3):
                inner = _within(new, bytes(name))
                stored = _spliced(matrix, inner, order) if inner else stored
            file.write(stored)
