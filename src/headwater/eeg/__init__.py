"""What in an EEG or MEG recording is not the brain, and removing it."""

from headwater.eeg._cleaning import (
    CleanOptions,
    Session,
    clean,
    clean_together,
    layout,
    overruled,
)
from headwater.eeg._labels import ARTEFACTS, SURE, Label, Labels, checked_kinds, label, labelled
from headwater.eeg._preparation import DamagedRecordingError, Run, prepare
from headwater.eeg._removal import PART_NAMES
from headwater.eeg._reports import Change, CleanedStudy, Cleaning, Component, Decomposition, Record

__all__ = [
    "ARTEFACTS",
    "PART_NAMES",
    "SURE",
    "Change",
    "CleanOptions",
    "CleanedStudy",
    "Cleaning",
    "Component",
    "DamagedRecordingError",
    "Decomposition",
    "Label",
    "Labels",
    "Record",
    "Run",
    "Session",
    "checked_kinds",
    "clean",
    "clean_together",
    "label",
    "labelled",
    "layout",
    "overruled",
    "prepare",
]
