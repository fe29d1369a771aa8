"""Names for the columns of a file that has none."""

from dataclasses import replace

from headwater.io.recording import Recording


def with_names(recording: Recording) -> Recording:
    """With columns called X0, X1, ... if the file does not name them."""
    names = tuple(f"X{k}" for k in range(len(recording.names)))
    return recording if recording.named else replace(recording, names=names)
