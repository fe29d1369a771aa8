"""EEG and MEG recordings."""
