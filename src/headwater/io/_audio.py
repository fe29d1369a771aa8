"""WAV and FLAC. libsndfile decodes them, but believes their headers and drops their markers."""

import io
import mmap
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import soundfile

from headwater.core.arrays import Array, blocks_of, peaks, row_blocks
from headwater.core.errors import InputError, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.storage.scratch import Spool, goes_to_disk, working_type
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_PEAK = 0.95  # of full volume, which leaves room for a player's resampling
_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_SAMPLE_BYTES = {name: bits // 8 for name, bits in _BITS.items()} | {"FLOAT": 4, "DOUBLE": 8}
_UNCOMPRESSED = (*_SAMPLE_BYTES, "ULAW", "ALAW")
# Its header counts bytes in 32 bits. RF64 is the same format with longer counts.
_MOST_IN_A_WAV = 2**32 - 2**24
_UNKNOWN_LENGTH = 2**63 - 1
# How libsndfile's log says that the samples stop short in a WAV, and in RF64 or Wave64.
_CUT_OFF = r"^data *: \d+ \(should be \d+\)|does not match value from 'ds64'|^riff : \d+ \(should"
_NAME = re.compile(rb"[A-Za-z0-9_][ -~]{3}")
# They describe the samples as they were stored, so a new file has its own.
_OF_THE_SAMPLES = (b"fmt ", b"data", b"fact", b"ds64", b"PEAK", b"levl", b"MD5 ", b"JUNK", b"PAD ")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_MOST_CHUNKS = 1000


class _Chunk(NamedTuple):
    name: bytes
    start: int
    size: int
    end: int  # after its padding


def _chunks(handle: IO[bytes]) -> Iterator[_Chunk]:
    """The chunks of a WAV (RIFF, RIFX, RF64 or Wave64), as far as they have names."""
    handle.seek(0)
    magic = handle.read(4)
    if magic not in (b"RIFF", b"RIFX", b"RF64", b"BW64", b"riff"):
        return
    wave64 = magic == b"riff"
    layout = struct.Struct("<4s12xQ" if wave64 else ">4sI" if magic == b"RIFX" else "<4sI")
    at, long_size = 40 if wave64 else 12, None
    for _ in range(_MOST_CHUNKS):
        handle.seek(at)
        tag = handle.read(layout.size)
        if len(tag) < layout.size or not _NAME.match(tag):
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
        yield _Chunk(name, start, size, at)


def _uncounted_start(handle: IO[bytes]) -> int | None:
    """Where a WAV's samples begin, if more of them follow than its header counts."""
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
    return data.start


class _Reheaded(io.RawIOBase):
    """A file as if its bytes before `start` were `header`."""

    def __init__(self, handle: IO[bytes], start: int, header: bytes = b"") -> None:
        self.handle, self.header, self.shift = handle, header, start - len(header)
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.handle.seek(offset + self.shift * (whence == io.SEEK_SET), whence) - self.shift

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        header = self.header[self.tell() :][: len(buffer)]
        content = header + self.handle.read(len(buffer))[len(header) :]
        buffer[: len(content)] = content
        return len(content)


class _Stream(soundfile.SoundFile):
    """Read straight through. soundfile otherwise seeks after each read, by the header's length."""

    def seekable(self) -> bool:
        return False


@dataclass(frozen=True)
class SourceSound:
    """What writing a sound again needs of its file."""

    path: Path
    container: str
    subtype: str  # the plain sample format that holds the decoded samples exactly
    tags: dict[str, str]


def _samples(sound: soundfile.SoundFile, frames: int, path: Path) -> Array:
    shape = (frames, sound.channels)
    stored = np.float64 if sound.subtype in ("PCM_32", "DOUBLE") else np.float32
    dtype = np.dtype(working_type(shape, stored))
    size = frames * sound.channels * dtype.itemsize
    check_unpacked(path, size, "Cut it into shorter recordings.", goes_to_disk(shape, dtype))
    lengths = (rows.stop - rows.start for rows in row_blocks(*shape))
    return Spool(shape, dtype).fill(sound.read(n, dtype.name, always_2d=True) for n in lengths)


def _plain_subtype(subtype: str) -> str:
    """Encoding a lossy format again would add noise, and pad the sound to whole blocks."""
    if subtype in _SAMPLE_BYTES:
        return subtype
    return "PCM_16" if re.search(r"LAW|ADPCM|GSM|G72", subtype) else "FLOAT"


def _flac_samples(handle: IO[bytes], stated: int, path: Path) -> Array:
    """Every sample, although the header may count too few, or none if written through a pipe."""
    with mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(b"fLaC")  # tags may come first
        header = content[start : start + 26]
    # The count is the last 36 bits. With 0 for "unknown", the decoder goes on to the end.
    header = header[:21] + bytes([header[21] & 0xF0, 0, 0, 0, 0])
    frames, more = 0 if stated == _UNKNOWN_LENGTH else stated, False
    with _Stream(_Reheaded(handle, start + 26, header)) as sound:
        with suppress(soundfile.LibsndfileError):  # raised where the header was right
            more = not frames or sound.seek(frames) == frames
        while more and (count := len(sound.read(2**16, "int16"))):
            frames += count
            check_unpacked(path, 4 * frames * sound.channels, "Cut it into shorter ones.", True)
    with _Stream(_Reheaded(handle, start + 26, header)) as sound:
        return _samples(sound, frames, path)


def read_audio(path: Path, options: ReadOptions) -> Recording:
    """All the samples in the file, with a warning if its header counts more or fewer."""
    with path.open("rb") as handle:
        order = "BIG" if handle.read(4) == b"RIFX" else "LITTLE"
        start = _uncounted_start(handle)
        with soundfile.SoundFile(_Reheaded(handle, 0)) as sound:
            rate, channels, subtype = sound.samplerate, sound.channels, sound.subtype
            origin = SourceSound(path, sound.format, _plain_subtype(subtype), sound.copy_metadata())
            stated, cut_off = sound.frames, re.search(_CUT_OFF, sound.extra_info, re.MULTILINE)
            if origin.container == "FLAC":
                data = _flac_samples(handle, stated, path)
            elif start is None:
                data = _samples(sound, stated, path)
            elif subtype in _UNCOMPRESSED:
                bare = _Reheaded(handle, start)
                with soundfile.SoundFile(bare, "r", rate, channels, subtype, order, "RAW") as whole:
                    data = _samples(whole, whole.frames, path)
            else:
                raise InputError(
                    f"{path} is longer than the {stated:,} samples that its header counts, and is "
                    "compressed, so the rest cannot be read. Repair it in an audio editor."
                )
    if start or cut_off or stated not in (len(data), _UNKNOWN_LENGTH):
        size = "longer" if start or len(data) > stated else "shorter"
        warn(
            f"{path} is {size} than its header says, as when a recorder is cut off; all its "
            f"{len(data):,} samples were read."
        )
    count = data.shape[1]
    return Recording(
        "audio",
        (path,),
        data,
        tuple(f"channel {k}" for k in range(count)),
        ("signal",) * count,
        named=False,
        rate=float(rate),
        rate_source="the file's header",
        origins=(origin,),
    )


def _subtype(path: Path, origins: Sequence[SourceSound], clips: bool) -> str:
    """The least sample format that holds every input's samples."""
    subtypes = {origin.subtype for origin in origins} or {"PCM_24"}
    bits = max(_BITS.get(subtype, 0) for subtype in subtypes)
    if path.suffix.lower() == ".flac":
        if subtypes - {name for name in _BITS if name != "PCM_32"}:
            warn(f"FLAC holds 24 bits, so {path.name} lost some resolution. Write .wav.")
            return "PCM_24"
        return "PCM_S8" if bits == 8 else f"PCM_{bits}"
    if clips or subtypes - set(_BITS):
        return "DOUBLE" if "DOUBLE" in subtypes or bits == 32 else "FLOAT"
    return "PCM_U8" if bits == 8 else f"PCM_{bits}"


def _rounded(block: Array, bits: int) -> Array:
    """As 32-bit integers. libsndfile would round floats down, and at some depths scale them."""
    top = 2.0 ** (bits - 1)
    return np.clip(np.round(block * np.float64(top)), -top, top - 1).astype(np.int32) << (32 - bits)


def _copy_chunks(source: Path, target: Path) -> None:
    """Add the source's markers, broadcast fields and tags to a new WAV, and its speaker layout."""
    with source.open("rb") as old, target.open("rb+") as new:
        length, magic = old.seek(0, io.SEEK_END), new.read(4)
        old.seek(0)
        if not {old.read(4), magic} <= {b"RIFF", b"RF64", b"BW64"}:
            return
        written = {chunk.name: chunk for chunk in _chunks(new)}
        for chunk in list(_chunks(old)):
            old.seek(chunk.start)
            if chunk.name == b"fmt " and chunk.size >= 40 <= written[chunk.name].size:
                new.seek(written[chunk.name].start + 20)
                new.write(old.read(24)[20:])
            elif chunk.name in written and old.read(4) == b"INFO":
                continue
            elif chunk.name not in _OF_THE_SAMPLES and chunk.start + chunk.size <= length:
                old.seek(chunk.start)
                new.write(bytes(new.seek(0, io.SEEK_END) % 2))
                new.write(struct.pack("<4sI", chunk.name, chunk.size) + old.read(chunk.size))
                new.write(bytes(chunk.size % 2))
        size = new.seek(0, io.SEEK_END) - 8
        new.seek(4 if magic == b"RIFF" else written[b"ds64"].start)
        new.write(size.to_bytes(4 if magic == b"RIFF" else 8, "little"))


def write_audio(
    path: Path,
    sound: Array,
    rate: float | None,
    origins: Sequence[SourceSound] = (),
    loud: bool = False,
) -> None:
    """Write with the depth, tags and markers of the files that the sound came from.

    `loud` scales it to just under full volume.
    """
    if rate is None or rate != round(rate):
        raise InputError(f"Audio needs a whole sampling rate, and it is {rate}. Give --rate.")
    peak = max(float(peaks(sound).max()), np.finfo(np.float64).tiny)
    container, clips = path.suffix[1:].upper(), peak > 1 + 1e-12 and not loud
    subtype = _subtype(path, origins, clips)
    if clips and container == "FLAC":
        warn(f"{path.name} would clip (peak {peak:.3g}), so it was scaled down to {_PEAK}.")
        loud, subtype = True, "PCM_24"
    origin = origins[0] if len(origins) == 1 else None
    if container == "WAV" and sound.size * _SAMPLE_BYTES[subtype] > _MOST_IN_A_WAV:
        container = "RF64"
    elif container == "WAV" and origin and origin.container in ("WAVEX", "RF64"):
        container = origin.container
    copied = origin and container != "FLAC" and origin.container in ("WAV", "WAVEX", "RF64")
    channels = sound.size // len(sound)
    try:
        with soundfile.SoundFile(path, "w", round(rate), channels, subtype, None, container) as to:
            # In RF64, libsndfile would not find tags that follow an odd number of bytes.
            tags = origin.tags if origin and (container == "RF64" or not copied) else {}
            for name, text in tags.items():
                setattr(to, name, text)
            for block in blocks_of(sound):
                block = block * (_PEAK / peak) if loud else block
                to.write(_rounded(block, _BITS[subtype]) if subtype in _BITS else block)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path.name} cannot be written: {error.error_string}") from None
    if origin and copied:
        _copy_chunks(origin.path, path)
