"""What in an EEG or MEG recording is not the brain: components, channels and spans."""

from headwater.eeg._labels import SURE, Label, Labels, checked_kinds, label, labelled
from headwater.eeg._removal import ARTEFACTS, Decision, decide
from headwater.eeg._screening import bad_channels, bad_spans

__all__ = [
    "ARTEFACTS",
    "SURE",
    "Decision",
    "Label",
    "Labels",
    "bad_channels",
    "bad_spans",
    "checked_kinds",
    "decide",
    "label",
    "labelled",
]
