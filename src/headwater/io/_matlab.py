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

import numpy as np

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError
from headwater.core.storage.limits import check_unpacked, in_bytes

MAX_NESTING = 200  # far beyond this, SciPy overflows its stack
MOST_IN_A_MAT = 2**31 - 2**12  # SciPy would write twice as much, which is past MATLAB's limit
_HEADER = 128  # bytes, before the first variable
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by how the header ends
_SAVE_ALONE = "Save the recording alone, with -v7.3."
# The types of elements, from MathWorks' "MAT-File Format".
_INT32 = 5
_UINT32 = 6
_MATRIX = 14
_COMPRESSED = 15
# The classes of matrices, likewise.
_CELL = 1
_CHAR = 4
_CONTAINERS = (_CELL, 2, 3)  # cells, structs and objects
_PLAIN = range(4, 16)  # text and numbers, which hold no other matrix
_CLASS_AND_TYPE = {8: (6, 9), 4: (7, 7)}  # of double and single, by size


def _parts(
    matrix: memoryview, order: str, at: int = 8, align: int = 8
) -> Iterator[tuple[memoryview, memoryview]]:
    """Each element within a matrix, or from `at` on within a file: whole, and without its tag."""
    while at + 8 <= len(matrix):
        kind, size = struct.unpack_from(f"{order}2I", matrix, at)
        start, size = (at + 4, kind >> 16) if kind >> 16 else (at + 8, size)  # a small one
        end = start + size + -(start + size) % align
        yield matrix[at:end], matrix[start : start + size]
        at = end


def _word(element: memoryview | bytes, order: str, at: int = 0) -> int:
    """Four of its bytes as a number: at 0 its type, at 4 its size, and at 16 a matrix's flags."""
    return struct.unpack_from(f"{order}I", element, at)[0]


def _check_contents(matrix: memoryview, order: str, path: Path, depth: int = 1) -> None:
    """Refuse cells or structs that are nested too deeply, or claim more items than would fit."""
    if depth > MAX_NESTING:
        raise InputError(
            f"{path} has structs or cells nested {depth} or more deep, and the limit is "
            f"{MAX_NESTING}. Save the recording as a variable of its own."
        )
    kind = _word(matrix, order, 16) & 0xFF
    for k, (whole, content) in enumerate(_parts(matrix, order) if kind not in _PLAIN else ()):
        if k == 1 and kind in _CONTAINERS:
            items = math.prod(np.frombuffer(content[:256], f"{order}i4").tolist())
            check_unpacked(path, 8 * abs(items), _SAVE_ALONE)
        elif _word(whole, order) == _MATRIX and len(content):
            _check_contents(whole, order, path, depth + 1)


def check_mat(path: Path) -> None:
    """Refuse a v5 to v7 file that is too large or too deep. Damage is left for SciPy to name."""
    file = np.memmap(path, mode="r").data
    order = _BYTE_ORDERS.get(bytes(file[124:_HEADER]), "")
    total = 0
    with suppress(struct.error, zlib.error):
        for whole, stored in _parts(file, order, _HEADER, align=1) if order else ():
            compressed = _word(whole, order) == _COMPRESSED
            start = zlib.decompressobj().decompress(stored, 24) if compressed else whole
            size = 8 + _word(start, order, 4)  # once unpacked
            total += size
            check_unpacked(path, total, _SAVE_ALONE)
            if _word(start, order, 16) & 0xFF not in _PLAIN:
                matrix = zlib.decompressobj().decompress(stored, size) if compressed else whole
                _check_contents(memoryview(matrix), order, path)


def check_fits_mat(size: int) -> None:
    if size > MOST_IN_A_MAT:
        raise InputError(
            f"The result takes {in_bytes(size)}, and the limit for a .mat file is "
            f"{in_bytes(MOST_IN_A_MAT)}. Write .npy."
        )


def _element(kind: int, content: bytes, order: str) -> bytes:
    return struct.pack(f"{order}2I", kind, len(content)) + content + bytes(-len(content) % 8)


def _spliced(matrix: memoryview, new: Mapping[str, Array], order: str) -> bytes:
    """`new` is by the path of fields within this matrix; the empty path is the matrix itself."""
    whole, content = map(list, zip(*_parts(matrix, order), strict=True))
    kind = _word(matrix, order, 16) & 0xFF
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
        length = _word(content[3], order)
        for k, field in enumerate(np.frombuffer(content[4], f"S{length}").tolist()):
            inner = _within(new, field.partition(b"\0")[0])
            if inner:
                whole[5 + k] = _spliced(whole[5 + k], inner, order)
    check_fits_mat(sum(map(len, whole)))
    return _element(_MATRIX, b"".join(whole), order)


def _within(new: Mapping[str, Array], name: bytes) -> Arrays:
    """The new values under the variable or field `name`, by the rest of their path."""
    parted = ((*path.partition("."), values) for path, values in new.items())
    return {rest: values for first, _, rest, values in parted if first == name.decode("latin-1")}


def replace_in_mat(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """Copy a file with new values in some variables, where `struct.field` names a field.

    The bytes are spliced, since loading and saving with SciPy loses strings, tables and objects.
    """
    old = np.memmap(source, mode="r").data
    header = bytearray(old[:_HEADER])
    order = _BYTE_ORDERS[bytes(header[124:])]
    objects_at = struct.unpack_from(f"{order}Q", header, 116)[0]
    read = _HEADER
    with target.open("wb") as file:
        file.seek(_HEADER)
        for whole, stored in _parts(old, order, _HEADER, align=1):
            if read == objects_at:  # the header points at the contents of objects
                struct.pack_into(f"{order}Q", header, 116, file.tell())
            read += len(whole)
            compressed = _word(whole, order) == _COMPRESSED
            matrix = memoryview(zlib.decompress(stored)) if compressed else whole
            name = b"".join(content for _, content in islice(_parts(matrix, order), 2, 3))
            inner = _within(new, name)
            file.write(_spliced(matrix, inner, order) if inner else whole)
        file.seek(0)
        file.write(header)
