"""A zip of one JSON document and NumPy arrays. Nothing in it is ever unpickled."""

import hashlib
import json
import math
import os
import re
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.storage.atomic import staged_file
from headwater.core.storage.limits import check_brackets, in_bytes, memory
from headwater.core.version import __version__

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


# Checkpoints let an interrupted fit resume: each training run keeps its state in an archive, under
# a digest of its inputs. A rerun repeats the cheap steps between runs, and finds each finished or
# half-done run by its digest. So none can be taken for that of other data, settings or draws.


INTERVAL_SECONDS = 10.0  # of training, which is the most that an interruption loses
_OURS = re.compile(r"[0-9a-f]{32}\.checkpoint")


@dataclass(eq=False)
class _Store:
    folder: Path
    used: set[Path] = field(default_factory=set)
    began: float = field(default_factory=time.monotonic)
    failed: bool = False


# Shared by all threads, since restarts and refits run on threads of their own.
_stores: list[_Store] = []


@contextmanager
def checkpoints(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Save the progress of network training in `folder`, and resume from what is there.

    Run the same block again after an interruption, with the same data and a fixed
    `random_state`: the result is that of an unbroken run. When the block succeeds, the
    checkpoints that it used are deleted. It covers every thread of this process.

    Parameters
    ----------
    folder : path
        Made when first needed. If it cannot be written, training goes on, with a warning.

    Returns
    -------
    context manager

    Examples
    --------
    >>> import headwater as hw
    >>> with hw.checkpoints("progress"):  # doctest: +SKIP
    ...     model = hw.VAE(4, random_state=0).fit(X)
    """
    store = _Store(Path(folder).absolute())
    existed = store.folder.exists()
    _stores.append(store)
    try:
        yield
    finally:
        _stores.remove(store)
    with suppress(OSError):
        for file in store.used:
            file.unlink(missing_ok=True)
        if not existed:
            store.folder.rmdir()


def discard(folder: Path) -> None:
    """Delete every checkpoint in the folder, and then the folder if that has emptied it."""
    with suppress(OSError):
        for file in folder.iterdir():
            if _OURS.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


class Checkpoint:
    """The saved state of one run. `inputs` is read only if checkpoints are being kept."""

    def __init__(self, inputs: Iterable[str | Array]) -> None:
        self._store = next(reversed(_stores), None)
        self._last = time.monotonic()
        if self._store:
            digest = hashlib.sha256(__version__.encode())
            for part in inputs:
                digest.update(part.encode() if isinstance(part, str) else part.tobytes())
            self._path = self._store.folder / f"{digest.hexdigest()[:32]}.checkpoint"
            self._store.used.add(self._path)

    def read(self) -> tuple[Any, dict[str, Any]] | None:
        """What was last written. A missing or damaged file only means starting afresh."""
        if self._store:
            with suppress(OSError, *DAMAGE), zipfile.ZipFile(self._path) as archive:
                return read_document(archive), read_arrays(archive)
        return None

    def due(self, last: bool) -> bool:
        """Now and then, and at a run's end; but a quick job writes nothing."""
        if self._store is None or self._store.failed:
            return False
        return time.monotonic() - (self._store.began if last else self._last) >= INTERVAL_SECONDS

    def write(self, document: Mapping[str, object], arrays: Mapping[str, Array]) -> None:
        if self._store is None:
            return
        try:
            write_archive(self._path, document, arrays)
        except OSError as error:
            self._store.failed = True
            warn(
                f"A checkpoint cannot be written to {self._store.folder} ({error.strerror}). The "
                "fit goes on, but cannot resume from here. Choose a writable folder with room."
            )
        self._last = time.monotonic()
