"""A zip of one JSON document and NumPy arrays. Nothing in it is ever unpickled."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.storage.atomic import staged_file
from headwater.core.storage.limits import check_brackets, in_bytes, memory

DOCUMENT = "model.json"
MAX_UNPACKED_BYTES = 8 * 2**30
_MAX_DOCUMENT_BYTES = 16 * 2**20

# What zipfile, json and NumPy raise on bytes that are not what they should be.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    NotImplementedError,
)


def holds_objects(stream: IO[bytes], size: int, name: str) -> bool:
    """Whether a .npy file of `size` bytes holds Python objects. If it is cut off, it is refused."""
    npy = np.lib.format
    old = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
    needed = math.prod(shape) * dtype.itemsize
    held = size - stream.tell()
    if needed > held and not dtype.hasobject:
        raise InputError(
            f"{name} claims the shape {shape}, which needs {in_bytes(needed)}, and it holds "
            f"{in_bytes(held)}; copy or save it again"
        )
    return dtype.hasobject


def read_arrays(archive: zipfile.ZipFile) -> dict[str, Array | None]:
    """Every .npy member by its name; None for one of Python objects, which is left unread."""
    unpacked = sum(member.file_size for member in archive.infolist())
    limit = min(MAX_UNPACKED_BYTES, memory())
    if unpacked > limit:
        raise InputError(
            f"it unpacks to {in_bytes(unpacked)} and the limit is {in_bytes(limit)}; save so "
            "large an array as .npy"
        )
    arrays: dict[str, Array | None] = {}
    for member in archive.infolist():
        name = member.filename
        if name.endswith(".npy"):
            with archive.open(member) as stream:
                objects = holds_objects(stream, member.file_size, name)
                stream.seek(0)
                arrays[name.removesuffix(".npy")] = None if objects else np.load(stream)
    return arrays


def write_archive(path: Path, document: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """Members carry no date, so equal contents give equal bytes."""
    with staged_file(path) as stage, zipfile.ZipFile(stage, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, indent=1, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(array), allow_pickle=False)


def read_document(archive: zipfile.ZipFile) -> Any:
    size = archive.getinfo(DOCUMENT).file_size
    if size > _MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{DOCUMENT} has {in_bytes(size)}, over the limit of {_MAX_DOCUMENT_BYTES // 2**20} MiB"
        )
    text = archive.read(DOCUMENT).decode("utf-8-sig")
    check_brackets(DOCUMENT, text)
    return json.loads(text)
