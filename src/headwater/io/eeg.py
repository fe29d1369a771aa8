"""What commands need of EEG files: their libraries, the electrodes' places, and new samples."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from headwater.core import eeg
from headwater.core.errors import InputError
from headwater.io.recording import Recording


def optional(library: str, purpose: str, extra: str = "mne") -> ModuleType:
    """Import one of the libraries of an extra."""
    try:
        return import_module(library)
    except ImportError:
        raise InputError(
            f"{purpose} needs {library}. Run pip install {library}, or "
            f'pip install ".[{extra}]" in Headwater\'s checkout.'
        ) from None


def head_info(recording: Recording) -> "eeg.Info | None":
    """The info of the signals, from which maps are drawn; None if they are not EEG or MEG."""
    if recording.kind != "eeg":
        return None
    names = [recording.names[k] for k in recording.having("signal")]
    return eeg.sub_info(recording.native.info, names)


def with_native(recording: Recording, native: "eeg.Recorded", path: Path) -> Recording:
    """The recording with another MNE object's samples, of the same channels, for writing there."""
    if not path.name.lower().endswith((".fif", ".fif.gz")):  # which alone can mark bad channels
        native = native.copy()
        native.info["bads"] = []
    data = eeg.rows_of(native, native.ch_names)
    rate = native.info["sfreq"]
    # At a new rate, the input's header and markers no longer fit.
    origins = recording.origins if rate == recording.rate else ()
    return replace(recording, data=data, native=native, rate=rate, origins=origins)
