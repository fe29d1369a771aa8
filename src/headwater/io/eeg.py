"""What jobs need of EEG files: their libraries, and the electrodes' places and types."""

from importlib import import_module
from typing import Any

from headwater.core import eeg
from headwater.core.errors import InputError
from headwater.io.recording import Recording


def optional(library: str, purpose: str, extra: str = "mne") -> Any:
    """Import one of the libraries of an extra."""
    try:
        return import_module(library)
    except ImportError:
        raise InputError(
            f"{purpose} needs {library}. Run pip install {library}, or "
            f'pip install ".[{extra}]" in Headwater\'s checkout.'
        ) from None


def head_info(recording: Recording) -> Any:
    """The signals' positions, from the file or from their standard electrode names.

    Parameters
    ----------
    recording : Recording

    Returns
    -------
    mne.Info or None
        None if it is not EEG or MEG, or some signal has no position.
    """
    if recording.kind != "eeg":
        return None
    names = [recording.names[k] for k in recording.having("signal")]
    return eeg.placed(eeg.sub_info(recording.native.info, names))


def role_types(recording: Recording) -> dict[str, str]:
    """The right MNE type for each channel that the file wrongly calls a brain channel."""
    brain = set(eeg.brain_channels(recording.native.info))
    return {
        name: {"EOG": "eog", "ECG": "ecg"}.get(role, "misc")
        for name, role in zip(recording.names, recording.roles, strict=True)
        if name in brain and role != "signal"
    }
