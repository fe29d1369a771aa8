"""Write files so that a failed or interrupted run leaves what was there before."""

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from headwater.core.errors import InputError

_NO_ROOM = {
    errno.ENOSPC: "The disk is full",
    errno.EDQUOT: "The disk quota is used up",
    errno.EFBIG: "A file passed the size limit",
}
_NEARLY_NOTHING = 1 << 16  # bytes

_lock = threading.Lock()  # held while a stage is made, renamed into place or removed
_stages: dict[Path, list[Path]] = {}  # each with the folders that were made for it, innermost first


def _discard(stage: Path) -> None:
    for _ in range(3):  # another thread may still be adding a file
        shutil.rmtree(stage, ignore_errors=True)
    for made in _stages.pop(stage):
        with suppress(OSError):  # it holds something
            made.rmdir()


def abandon_writes() -> None:
    """For a process about to end: let renames finish, remove the rest, and block further writes."""
    _lock.acquire()
    for stage in list(_stages):
        _discard(stage)


def nearest_existing(path: Path) -> Path:
    """The path, or else the first of its parents that exists."""
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def _explain_no_room(error: Exception, folder: Path) -> None:
    """NumPy and libsndfile report a short write without its cause, so the disk is asked too."""
    code = getattr(error, "errno", None)
    free = shutil.disk_usage(nearest_existing(folder)).free
    if code is None and free < _NEARLY_NOTHING:
        code = errno.ENOSPC
    if code in _NO_ROOM:
        message = (
            f"{_NO_ROOM[code]}, so nothing was saved and any earlier files are unchanged. "
            "Make room, or choose another path"
        )
        raise OSError(code, message, str(folder)) from error


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files are renamed into `folder` once the block has succeeded."""
    stage = None
    try:
        with _lock:
            missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
            folder.mkdir(parents=True, exist_ok=True)
            stage = Path(tempfile.mkdtemp(prefix=".headwater-", dir=folder))
            _stages[stage] = missing
        yield stage
        written = sorted(stage.iterdir())
        for file in written:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        with _lock:
            for file in written:
                file.replace(folder / file.name)
    except InputError:  # it names its own cause, however full the disk is
        raise
    except Exception as error:
        _explain_no_room(error, folder)
        raise
    finally:
        if stage is not None:
            with _lock:
                _discard(stage)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` on success."""
    with staged_folder(path.parent) as stage:
        yield stage / path.name
