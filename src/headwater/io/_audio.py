"""WAV and FLAC. libsndfile decodes them, but believes their headers and drops their markers."""

import mmap
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from headwater.core.arrays import Array, blocks_of, peaks, row_blocks
from headwater.core.errors import InputError, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.storage.scratch import Spool, goes_to_disk, working_type
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_PEAK = 0.95  # of full volume, which leaves room for a player's resampling
_BITS = {
    "PCM_S8": 8,
    "PCM_U8": 8,
    "PCM_16": 16,
    "PCM_24": 24,
    "PCM_32": 32,
    "FLOAT": 32,
    "DOUBLE": 64,
}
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
_CUT_IT = "Cut it into shorter recordings."


class _Chunk(NamedTuple):
    start: int  # of its contents
    end: int


def _private_map(path: Path) -> mmap.mmap:
    """A file's bytes, which can be changed without changing the file."""
    with path.open("rb") as handle:
        return mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY)


def _chunks(content: mmap.mmap) -> Iterator[tuple[bytes, _Chunk]]:
    """The chunks of a WAV (RIFF, RIFX or RF64), as far as they have names."""
    order = ">" if content[:4] == b"RIFX" else "<"
    at = 12
    for _ in range(_MOST_CHUNKS if content[8:12] == b"WAVE" else 0):
        if at + 8 > len(content) or not _NAME.match(content[at : at + 4]):
            return
        name, size = struct.unpack_from(f"{order}4sI", content, at)
        if name == b"data" and content[12:16] == b"ds64":
            (size,) = struct.unpack_from("<Q", content, 28)
        yield name, _Chunk(at + 8, at + 8 + size)
        at += 8 + size
        if size % 2 and not _NAME.match(content[at : at + 4]):  # some writers leave out the padding
            at += 1


def _mend_wav_header(content: mmap.mmap) -> bool:
    """If more samples follow than a WAV's header counts, make it count them all, and say so."""
    chunks = dict(_chunks(content))
    start, end = chunks.get(b"data", (0, len(content)))
    rest = content[end : end + 4096]
    # Samples can look like a chunk's name by chance, but then its size is seldom within the file.
    followed = any(start < chunk.start and chunk.end <= len(content) for chunk in chunks.values())
    if followed or rest.startswith(_TAGS) or (len(rest) < 4096 and not any(rest)):
        return False
    if b"ds64" in chunks:
        struct.pack_into("<2Q", content, 20, len(content) - 8, len(content) - start)
    else:  # by these two sizes libsndfile knows a file that was never closed, however long
        struct.pack_into(">I" if content[:4] == b"RIFX" else "<I", content, 4, 8)
        content[start - 4 : start] = bytes(4)
    return True


class _Stream(soundfile.SoundFile):
    """Read straight through. soundfile otherwise seeks after each read, by the header's length."""

    def seekable(self) -> bool:
        return False


class SourceSound(NamedTuple):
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
    check_unpacked(path, size, _CUT_IT, goes_to_disk(shape, dtype))
    lengths = (rows.stop - rows.start for rows in row_blocks(*shape))
    return Spool(shape, dtype).fill(sound.read(n, dtype.name, always_2d=True) for n in lengths)


def _plain_subtype(subtype: str) -> str:
    """Encoding a lossy format again would add noise, and pad the sound to whole blocks."""
    if subtype in _BITS:
        return subtype
    return "PCM_16" if re.search(r"LAW|ADPCM|GSM|G72", subtype) else "FLOAT"


def _flac_samples(content: mmap.mmap, frames: int, path: Path) -> Array:
    """Every sample, although the header's `frames` may be too few."""
    # The count is these 36 bits. With 0 for "unknown", the decoder goes on to the end.
    at = content.find(b"fLaC", 0) + 21
    content[at : at + 5] = bytes([content[at] & 0xF0, 0, 0, 0, 0])
    content.seek(0)
    with _Stream(content) as sound:
        data = _samples(sound, frames, path)
        try:
            count = len(sound.read(1))
        except soundfile.LibsndfileError:  # only a tag follows
            return data
        if not count:
            return data
        while count:
            frames += count
            check_unpacked(path, 4 * frames * sound.channels, _CUT_IT, streamed=True)
            count = len(sound.read(2**16, "int16"))
    return _flac_samples(content, frames, path)


def read_audio(path: Path, options: ReadOptions) -> Recording:
    """All the samples in the file, with a warning if its header counts more or fewer."""
    content = _private_map(path)
    mended = _mend_wav_header(content)
    with soundfile.SoundFile(content if mended else path) as sound:
        origin = SourceSound(
            path, sound.format, _plain_subtype(sound.subtype), sound.copy_metadata()
        )
        stated = sound.frames % _UNKNOWN_LENGTH  # unknown if it was written through a pipe
        flac = sound.format == "FLAC"
        data = _flac_samples(content, stated, path) if flac else _samples(sound, stated, path)
        if mended or 0 < stated != len(data) or re.search(_CUT_OFF, sound.extra_info, re.MULTILINE):
            size = "longer" if mended or len(data) > stated else "shorter"
            warn(
                f"{path} is {size} than its header says, as when a recorder is cut off; all its "
                f"{len(data):,} samples were read."
            )
    return Recording(
        "audio",
        (path,),
        data,
        tuple(f"channel {k}" for k in range(sound.channels)),
        ("signal",) * sound.channels,
        named=False,
        rate=float(sound.samplerate),
        rate_source="the file's header",
        origins=(origin,),
    )


def _subtype(path: Path, origins: Sequence[SourceSound], clips: bool) -> str:
    """The least sample format that holds every input's samples."""
    subtypes = {origin.subtype for origin in origins} or {"PCM_24"}
    deepest = max(subtypes, key=_BITS.__getitem__)
    if path.suffix.lower() != ".flac":
        if clips or subtypes & {"FLOAT", "DOUBLE"}:
            return "DOUBLE" if subtypes & {"PCM_32", "DOUBLE"} else "FLOAT"
        return deepest.replace("S8", "U8")
    if _BITS[deepest] > 24:
        warn(f"FLAC holds 24 bits, so {path.name} lost some resolution. Write .wav.")
        return "PCM_24"
    return deepest.replace("U8", "S8")


def _rounded(block: Array, bits: int) -> Array:
    """As 32-bit integers. libsndfile would round floats down, and at some depths scale them."""
    top = 2.0 ** (bits - 1)
    return np.clip(np.round(block * np.float64(top)), -top, top - 1).astype(np.int32) << (32 - bits)


def _copy_chunks(source: Path, target: Path) -> None:
    """Add the source's markers, broadcast fields and tags to a new WAV, and its speaker layout."""
    old = _private_map(source)
    written = dict(_chunks(_private_map(target)))
    with target.open("rb+") as new:
        for name, (start, end) in _chunks(old) if old[:4] != b"RIFX" else ():
            repeated = name in written and old[start : start + 4] == b"INFO"
            if name == b"fmt " and end - start >= 40 <= written[name].end - written[name].start:
                new.seek(written[name].start + 20)
                new.write(old[start + 20 : start + 24])
            elif name not in _OF_THE_SAMPLES and end <= len(old) and not repeated:
                padding = bytes(new.seek(0, os.SEEK_END) % 2)
                new.write(padding + old[start - 8 : end] + bytes((end - start) % 2))
        size = new.seek(0, os.SEEK_END) - 8
        long = b"ds64" in written
        new.seek(20 if long else 4)
        new.write(struct.pack("<Q" if long else "<I", size))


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
    peak = float(peaks(sound).max()) or 1.0  # silence stays silent at any volume
    container = path.suffix[1:].upper()
    clips = peak > 1 + 1e-12 and not loud
    subtype = _subtype(path, origins, clips)
    if clips and container == "FLAC":
        warn(f"{path.name} would clip (peak {peak:.3g}), so it was scaled down to {_PEAK}.")
        loud = True
        subtype = "PCM_24"
    origin = origins[0] if len(origins) == 1 else None
    if container == "WAV" and sound.size * _BITS[subtype] / 8 > _MOST_IN_A_WAV:
        container = "RF64"
    elif container == "WAV" and origin and origin.container in ("WAVEX", "RF64"):
        container = origin.container
    copied = origin and "FLAC" not in (container, origin.container)
    channels = sound[0].size
    try:
        with soundfile.SoundFile(path, "w", round(rate), channels, subtype, None, container) as to:
            # In RF64, libsndfile would not find tags that follow an odd number of bytes.
            tags = origin.tags if origin and (container == "RF64" or not copied) else {}
            for name, text in tags.items():
                setattr(to, name, text)
            for block in blocks_of(sound):
                block = block * (_PEAK / peak) if loud else block
                to.write(_rounded(block, _BITS[subtype]) if "PCM" in subtype else block)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path.name} cannot be written: {error.error_string}") from None
    if origin and copied:
        _copy_chunks(origin.path, path)
