"""What a command puts out: results, warnings, errors and files.

Results go to standard output, and warnings and errors to standard error, all as plain text. Paths
at which writing would lose something are refused before any work is done.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from headwater.core import render
from headwater.core.errors import HeadwaterWarning, InputError, listing
from headwater.core.result import Result, Settings
from headwater.core.storage.atomic import nearest_existing, staged_file
from headwater.core.text import printable

# The running command's warnings, which its report and its JSON repeat.
warnings_so_far: list[str] = []


def say(text: str = "", *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def check_outputs(
    folder: Path, targets: Sequence[Path], inputs: Sequence[Path], force: bool
) -> None:
    """`targets` are the files in `folder` that the job would replace."""
    nearest = nearest_existing(folder)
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


def present(
    result: Result,
    title: str,
    settings: Settings,
    *,
    as_json: bool,
    report: Path | None = None,
    written: Sequence[Path] = (),
) -> None:
    """How every command ends: write the report if one was asked for, and print the result."""
    if report is not None:
        page = render.to_page(result, title, settings, warnings_so_far)
        with staged_file(report) as stage:
            stage.write_text(page, encoding="utf-8")
        written = [*written, report]
    if as_json:
        say(render.to_json(result, warnings=warnings_so_far, written=written))
    else:
        say(render.to_text(result, settings))
        if written:
            say(f"\nWrote {listing(written)}")


def _show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    if issubclass(category, HeadwaterWarning):
        warnings_so_far.append(str(message))
    say(f"Warning: {message}", error=True)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Show warnings as single lines, and turn bad input into one message and exit status 2."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("always", HeadwaterWarning)
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            warnings_so_far.clear()
            try:
                return command(*args, **kwargs)
            except InputError as error:
                message = str(error)
            except BrokenPipeError:
                raise
            except OSError as error:
                place = f"{error.filename}: " if error.filename else ""
                message = f"{place}{error.strerror or error}."
            except MemoryError:
                message = "The data do not fit in memory. Use fewer rows or columns."
        say(f"Error: {message}", error=True)
        raise typer.Exit(2)

    return run
