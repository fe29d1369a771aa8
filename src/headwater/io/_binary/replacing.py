"""Copy a .npz, .mat or HDF5 file with new values in some variables, and all else untouched."""

import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from headwater.core.arrays import Array, blocks_of, walk
from headwater.core.errors import InputError
from headwater.core.storage.limits import in_bytes
from headwater.io._binary.matlab import BYTE_ORDERS, CELL, COMPRESSED, MATRIX

MOST_IN_A_MAT = 2**31 - 2**12  # SciPy would write twice as much, which is past MATLAB's limit
_CHAR, _INT32, _UINT32 = 4, 5, 6
_CLASS_AND_TYPE = {8: (6, 9), 4: (7, 7)}  # MATLAB's codes for double and single, by size


def write_npy(handle: IO[bytes], table: Array) -> None:
    npy = np.lib.format
    layout = {"descr": npy.dtype_to_descr(table.dtype), "fortran_order": False}
    npy.write_array_header_1_0(handle, layout | {"shape": table.shape})
    for block in blocks_of(table):
        handle.write(block.tobytes())


def replace_in_npz(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as archive:
        for entry in old.infolist():
            archive.compression = entry.compress_type
            with archive.open(entry.filename, "w", force_zip64=True) as member:
                if (name := entry.filename.removesuffix(".npy")) in new:
                    write_npy(member, new[name])
                else:
                    with old.open(entry) as content:
                        shutil.copyfileobj(content, member)


def replace_in_hdf5(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """`new` is by each dataset's path, and in the order of its axes."""
    import h5py

    shutil.copyfile(source, target)
    with h5py.File(target, "r+") as file:
        for name, values in new.items():
            # A new dataset, since the old one may be of integers, or stored in another file.
            old = file[name]
            attributes = [(key, old.attrs[key], old.attrs.get_id(key).dtype) for key in old.attrs]
            scales = [[scale.name for scale in axis.values()] for axis in old.dims]
            for axis, names in zip(old.dims, scales, strict=True):
                for scale in names:
                    axis.detach_scale(file[scale])
            del old, file[name]
            dataset = file.create_dataset(name, values.shape, values.dtype)
            wide = values.ndim == 2 and values.shape[1] > len(values)
            for rows in walk(values.T if wide else values):
                part = (slice(None), rows) if wide else rows
                dataset[part] = values[part]
            for key, value, dtype in attributes:
                if key == "MATLAB_class":
                    dataset.attrs[key] = np.bytes_("single" if values.itemsize == 4 else "double")
                elif key not in ("DIMENSION_LIST", "MATLAB_int_decode"):
                    dataset.attrs.create(key, value, dtype=dtype)
            for axis, names in zip(dataset.dims, scales, strict=False):
                for scale in names:
                    axis.attach_scale(file[scale])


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
    if kind == CELL:  # of one item, which was read as the item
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
            if inner := _within(new, field.partition(b"\0")[0].decode("latin-1")):
                whole[5 + k] = _spliced(whole[5 + k], inner, order)
    check_fits_mat(sum(map(len, whole)))
    return _element(MATRIX, b"".join(whole), order)


def _within(new: Mapping[str, Array], name: str) -> dict[str, Array]:
    parted = ((*path.partition("."), values) for path, values in new.items())
    return {rest: values for first, _, rest, values in parted if first == name}


def replace_in_mat(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """For v5 to v7, with `struct.field` for a field.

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
            matrix = memoryview(zlib.decompress(stored[8:]) if kind == COMPRESSED else stored)
            names = [
                bytes(part) for _, (_, part) in zip(range(3), _parts(matrix, order), strict=False)
            ]
            if len(names) == 3 and (inner := _within(new, names[2].decode("latin-1"))):
                stored = _spliced(matrix, inner, order)
            file.write(stored)
