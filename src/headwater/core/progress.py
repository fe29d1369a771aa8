"""Progress of long work: a bar on a terminal, and elsewhere lines in the "headwater" log.

Each step is also the place where a task stops if nobody is waiting for it any longer, or
if its time is up.
"""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from headwater.core.errors import setting

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5  # quicker work shows no bar
_LOG_SECONDS = 10.0  # between lines in the log
LOG = logging.getLogger("headwater")
_outermost = threading.Lock()
_shown: list[Callable[[int], None]] = []  # at most one: what is told of the outermost's steps
_bars: list["Progress"] = []  # at most one
# When the time is up, and the event that says that nobody is waiting.
_limits = ContextVar[tuple[float, threading.Event | None]]("limits", default=(math.inf, None))


class OutOfTimeError(Exception):
    """Raised at the first step after a `deadline`."""


def current_deadline() -> float:
    return _limits.get()[0]


@contextmanager
def deadline(end: float, stop: threading.Event | None = None) -> Iterator[None]:
    """Once `time.monotonic()` passes `end`, this thread's next step raises OutOfTimeError.

    Once `stop` is set, or that of an enclosing block, it raises CancelledError.
    """
    with setting(_limits, (end, stop or _limits.get()[1])):
        _check_stop()
        yield


def _check_stop() -> None:
    end, stop = _limits.get()
    if time.monotonic() >= end:
        raise OutOfTimeError
    if stop is not None and stop.is_set():
        raise CancelledError


def erase_bar() -> None:
    """Remove any bar, and give the terminal its cursor back."""
    for bar in _bars[:]:
        _bars.clear()
        if bar.live.is_started:
            bar.stop()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Of nested tasks, only the outermost is shown."""
    is_outermost = _outermost.acquire(blocking=False)

    def advance() -> None:
        _check_stop()
        for show in _shown[:]:  # inner steps refresh it too, since an outer one can take minutes
            show(int(is_outermost))

    try:
        if is_outermost:
            on_terminal = sys.stderr is not None and sys.stderr.isatty()
            _shown.append((_bar if on_terminal else _log)(label, total))
        yield advance
    finally:
        if is_outermost:
            _shown.clear()
            erase_bar()
            _outermost.release()


def _log(label: str, total: int | None) -> Callable[[int], None]:
    began = said = time.monotonic()
    done = 0
    whole = f" of {total}" if total else ""

    def show(steps: int) -> None:
        nonlocal done, said
        done += steps
        if time.monotonic() - said >= _LOG_SECONDS:
            said = time.monotonic()
            LOG.info("%s: %d%s steps done after %.0f s", label, done, whole, said - began)

    return show


def _bar(label: str, total: int | None) -> Callable[[int], None]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    began = time.monotonic()
    _bars.append(bar)

    def show(steps: int) -> None:
        bar.advance(task, steps)
        # Only the task's own thread starts the bar, so none starts after it has been erased.
        if steps and _bars and time.monotonic() - began > _DELAY_SECONDS:
            bar.start()

    return show
