"""WAV and FLAC."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

from headwater.core.arrays import Array, blocks_of, peaks, row_blocks
from headwater.core.errors import InputError, warn
from headwater.core.storage.limits import check_unpacked
from headwater.core.storage.scratch import Spool, goes_to_disk, working_type
from headwater.io._binary import riff
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

_PEAK = 0.95
_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_SAMPLE_BYTES = {name: bits // 8 for name, bits in _BITS.items()} | {"FLOAT": 4, "DOUBLE": 8}
_UNCOMPRESSED = (*_SAMPLE_BYTES, "ULAW", "ALAW")
# Its header counts bytes in 32 bits. RF64 is the same format with longer counts.
_MOST_IN_A_WAV = 2**32 - 2**24
_UNKNOWN_LENGTH = 2**63 - 1
# How libsndfile's log says that the samples stop short in a WAV, and in RF64 or Wave64.
_CUT_OFF = r"^data *: \d+ \(should be \d+\)|does not match value from 'ds64'|^riff : \d+ \(should"


@dataclass(frozen=True)
class Sound:
    path: Path
    container: str
    subtype: str  # the plain sample format that holds the decoded samples exactly
    tags: dict[str, str]


def _samples(sound: soundfile.SoundFile, path: Path) -> Array:
    if sound.frames == _UNKNOWN_LENGTH:
        raise InputError(
            f"{path} does not state its length, as when it was encoded through a pipe. "
            "Encode it again, straight to a file."
        )
    shape = (sound.frames, sound.channels)
    stored = np.float64 if sound.subtype in ("PCM_32", "DOUBLE") else np.float32
    dtype = np.dtype(working_type(shape, stored))
    size = sound.frames * sound.channels * dtype.itemsize
    check_unpacked(path, size, "Cut it into shorter recordings.", goes_to_disk(shape, dtype))
    lengths = (rows.stop - rows.start for rows in row_blocks(*shape))
    return Spool(shape, dtype).fill(sound.read(n, dtype.name, always_2d=True) for n in lengths)


def _plain_subtype(subtype: str) -> str:
    """Encoding a lossy format again would add noise, and pad the sound to whole blocks."""
    if subtype in _SAMPLE_BYTES:
        return subtype
    return "PCM_16" if re.search(r"LAW|ADPCM|GSM|G72", subtype) else "FLOAT"


def _read_all(handle: IO[bytes], path: Path) -> tuple[Array, int, Sound]:
    stale = riff.stale_data(handle)
    handle.seek(0)
    big_endian = handle.read(4) == b"RIFX"
    handle.seek(0)
    with soundfile.SoundFile(handle) as sound:
        origin = Sound(path, sound.format, _plain_subtype(sound.subtype), sound.copy_metadata())
        rate, channels, subtype = sound.samplerate, sound.channels, sound.subtype
        if stale is None or subtype not in _UNCOMPRESSED:
            data = _samples(sound, path)
            if stale:
                warn(
                    f"{path} is longer than its header says, and only the {len(data):,} samples "
                    "that the header counts could be read. Repair it in an audio editor."
                )
            elif len(data) < sound.frames or re.search(_CUT_OFF, sound.extra_info, re.MULTILINE):
                warn(
                    f"{path} is not as long as its header says; its {len(data):,} samples "
                    "were read."
                )
            return data, rate, origin
    order = "BIG" if big_endian else "LITTLE"
    tail = riff.Tail(handle, stale.start)
    with soundfile.SoundFile(tail, "r", rate, channels, subtype, order, "RAW") as sound:
        data = _samples(sound, path)
    warn(
        f"{path} is longer than its header says, as when a recorder is cut off; all its "
        f"{len(data):,} samples were read."
    )
    return data, rate, origin


def read_audio(path: Path, options: ReadOptions) -> Recording:
    with path.open("rb") as handle:
        data, rate, origin = _read_all(handle, path)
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


def _subtype(path: Path, origins: Sequence[Sound], clips: bool) -> str:
    """The least sample format that holds every input's samples."""
    found = {origin.subtype for origin in origins} or {"PCM_24"}
    bits = max(_BITS.get(subtype, 0) for subtype in found)
    if path.suffix.lower() == ".flac":
        if found - {name for name in _BITS if name != "PCM_32"}:
            warn(f"FLAC holds 24 bits, so {path.name} lost some resolution. Write .wav.")
            return "PCM_24"
        return "PCM_S8" if bits == 8 else f"PCM_{bits}"
    if clips or found - set(_BITS):
        return "DOUBLE" if "DOUBLE" in found or bits == 32 else "FLOAT"
    return "PCM_U8" if bits == 8 else f"PCM_{bits}"


def _rounded(block: Array, bits: int) -> Array:
    """As 32-bit integers. libsndfile would round floats down, and at some depths scale them."""
    top = 2.0 ** (bits - 1)
    return np.clip(np.round(block * np.float64(top)), -top, top - 1).astype(np.int32) << (32 - bits)


def write_audio(
    path: Path, sound: Array, rate: float | None, origins: Sequence[Sound] = (), loud: bool = False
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
            for name, text in (
                origin.tags.items() if origin and (container == "RF64" or not copied) else ()
            ):
                setattr(to, name, text)
            for block in blocks_of(sound):
                block = block * (_PEAK / peak) if loud else block
                to.write(_rounded(block, _BITS[subtype]) if subtype in _BITS else block)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path.name} cannot be written: {error.error_string}") from None
    if origin and copied:
        riff.copy_chunks(origin.path, path)
