"""The chunks of a WAV file, which libsndfile neither checks against its length nor copies."""

import io
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

_NAME = re.compile(rb"[A-Za-z0-9_][ -~]{3}")
# They describe the samples as they were stored, so a new file has its own.
_OF_THE_SAMPLES = (b"fmt ", b"data", b"fact", b"ds64", b"PEAK", b"levl", b"MD5 ", b"JUNK", b"PAD ")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MOST_CHUNKS = 1000


class Chunk(NamedTuple):
    name: bytes
    start: int
    size: int
    end: int  # after its padding


def _chunks(handle: IO[bytes]) -> Iterator[Chunk]:
    """Of RIFF, RIFX, RF64 or Wave64, as far as they have names."""
    handle.seek(0)
    magic = handle.read(4)
    if magic not in (b"RIFF", b"RIFX", b"RF64", b"BW64", b"riff"):
        return
    wave64 = magic == b"riff"
    layout = struct.Struct("<4s12xQ" if wave64 else ">4sI" if magic == b"RIFX" else "<4sI")
    at, long_size = 40 if wave64 else 12, None
    for _ in range(_MOST_CHUNKS):
        handle.seek(at)
        if len(tag := handle.read(layout.size)) < layout.size or not _NAME.match(tag):
            return
        name, size = layout.unpack(tag)
        size = max(size - layout.size * wave64, 0)
        if name == b"ds64":
            long_size = int.from_bytes(handle.read(16)[8:], "little")
        size = long_size if name == b"data" and long_size is not None else size
        start = at + layout.size
        at = start + size + -size % (8 if wave64 else 2)
        if size % 2 and not wave64:  # some writers leave out the padding
            handle.seek(at - 1)
            at -= bool(_NAME.fullmatch(handle.read(4)))
        yield Chunk(name, start, size, at)


def stale_data(handle: IO[bytes]) -> Chunk | None:
    """The samples' chunk as it really is, if more samples follow than the header counts."""
    length = handle.seek(0, io.SEEK_END)
    chunks = list(_chunks(handle))
    data = next((chunk for chunk in chunks if chunk.name == b"data"), None)
    if data is None or data.end >= length:
        return None
    # Samples can look like a chunk's name by chance, but then its size is seldom within the file.
    if any(data.start < chunk.start and chunk.start + chunk.size <= length for chunk in chunks):
        return None
    handle.seek(data.end)
    rest = handle.read(4096)
    if rest.startswith(_TAGS) or (len(rest) < 4096 and not any(rest)):
        return None
    return Chunk(data.name, data.start, length - data.start, length)


class Tail(io.RawIOBase):
    """A file from some byte on, as if it began there."""

    def __init__(self, handle: IO[bytes], start: int) -> None:
        self.handle, self.start = handle, start
        handle.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.handle.seek(offset + self.start * (whence == io.SEEK_SET), whence) - self.start

    def readinto(self, buffer: Any) -> int:
        return int(self.handle.readinto(buffer))  # type: ignore[attr-defined]


def copy_chunks(source: Path, target: Path) -> None:
    """Add the source's markers, broadcast fields and tags to a new WAV, and its speaker layout."""
    with source.open("rb") as old, target.open("rb+") as new:
        length, magic = old.seek(0, io.SEEK_END), new.read(4)
        old.seek(0)
        if not {old.read(4), magic} <= {b"RIFF", b"RF64", b"BW64"}:
            return
        own = {chunk.name: chunk for chunk in _chunks(new)}
        for chunk in list(_chunks(old)):
            old.seek(chunk.start)
            if chunk.name == b"fmt " and chunk.size >= 40 <= own[chunk.name].size:
                new.seek(own[chunk.name].start + 20)
                new.write(old.read(24)[20:])
            elif chunk.name in own and old.read(4) == b"INFO":
                continue
            elif chunk.name not in _OF_THE_SAMPLES and chunk.start + chunk.size <= length:
                old.seek(chunk.start)
                new.write(bytes(new.seek(0, io.SEEK_END) % 2))
                new.write(struct.pack("<4sI", chunk.name, chunk.size) + old.read(chunk.size))
                new.write(bytes(chunk.size % 2))
        size = new.seek(0, io.SEEK_END) - 8
        new.seek(4 if magic == b"RIFF" else own[b"ds64"].start)
        new.write(size.to_bytes(4 if magic == b"RIFF" else 8, "little"))
