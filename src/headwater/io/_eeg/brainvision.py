"""Write BrainVision's header, markers and samples."""

import re
import warnings
from pathlib import Path

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import blocks_of
from headwater.core.errors import InputError
from headwater.io._eeg.writing import exportable
from headwater.io.eeg import optional
from headwater.io.recording import Recording


def _setting(text: bytes, **values: str) -> bytes:
    """The text with other values for these keys, in the code page that it names."""
    encoding = "utf-8" if re.search(rb"(?im)^Codepage=UTF-8", text) else "cp1252"
    for key, value in values.items():
        line = f"{key}={value}".encode(encoding).replace(b"\\", b"\\\\")
        text = re.sub(rb"(?im)^%b *=[^\r\n]*" % key.encode(), line, text)
    return text


def _copy(path: Path, recording: Recording, source: Path, header: bytes) -> None:
    """The input's own header and markers, around new samples."""
    samples, markers = path.with_suffix(".eeg"), path.with_suffix(".vmrk")
    layout = {"DataOrientation": "MULTIPLEXED", "BinaryFormat": "IEEE_FLOAT_32"}
    path.write_bytes(_setting(header, DataFile=samples.name, MarkerFile=markers.name, **layout))
    markers.write_bytes(_setting(source.with_suffix(".vmrk").read_bytes(), DataFile=samples.name))
    steps = np.array([own["cal"] * own["range"] for own in recording.native.info["chs"]])
    with samples.open("wb") as file:
        for block in blocks_of(recording.data):
            file.write((block / steps).astype("<f4").tobytes())


def write_brainvision(path: Path, recording: Recording) -> None:
    if eeg.is_epochs(recording.native):
        raise InputError("BrainVision output cannot hold epochs. Write .fif or .set instead.")
    source = recording.paths[0]
    if len(recording.origins) == 1 and source.suffix.lower() == ".vhdr":
        header = source.read_bytes()
        if (
            re.search(rb"(?im)^DataFormat *= *BINARY", header)
            and source.with_suffix(".vmrk").exists()
        ):
            _copy(path, recording, source, header)
            return
    optional("pybv", f"Writing {path.name}", "study")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of float32, and of units other than microvolts
        # The exporter rounds times down.
        exportable(path, recording.native, nudge=0.5).export(path, verbose="error")
