"""Refuse, before any work is done, output that would lose something."""

import os
from collections.abc import Sequence
from pathlib import Path

from headwater.core.errors import InputError, listing


def check_outputs(
    folder: Path, targets: Sequence[Path], inputs: Sequence[Path], force: bool
) -> None:
    """`targets` are the files in `folder` that the job would replace."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed. Choose another path.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not writable. Choose another path.")
    existing = [target for target in targets if target.exists()]
    for target in existing:
        if target.is_dir():
            raise InputError(f"{target} is a folder, where a file is to go. Choose another path.")
        if any(path.exists() and target.samefile(path) for path in inputs):
            raise InputError(
                f"{target} is an input, and is never overwritten. Choose another path."
            )
    if existing and not force:
        raise InputError(
            f"{listing(existing, 4)} already exist{'s' if len(existing) == 1 else ''}. "
            "Add --force to overwrite, or choose another path."
        )


def check_report(report: Path | None, inputs: Sequence[Path], force: bool) -> None:
    if report is not None:
        check_outputs(report.parent, [report], inputs, force)
