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
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5  # quicker work shows no bar
_LOG_SECONDS = 10.0  # between lines in the log
LOG = logging.getLogger("headwater")
_one_bar = threading.Lock()
_bars: list["Progress"] = []  # at most one
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)
_end: ContextVar[float] = ContextVar("end", default=math.inf)


class OutOfTimeError(Exception):
    """Raised at the first step after a `deadline`."""


def current_deadline() -> float:
    return _end.get()


@contextmanager
def deadline(end: float) -> Iterator[None]:
    """Once `time.monotonic()` passes `end`, this thread's next step raises OutOfTimeError."""
    token = _end.set(end)
    try:
        _check_stop()
        yield
    finally:
        _end.reset(token)


def _check_stop() -> None:
    if time.monotonic() >= _end.get():
        raise OutOfTimeError
    stop = _stop.get()
    if stop is not None and stop.is_set():
        raise CancelledError


@contextmanager
def stopping_on(stop: threading.Event) -> Iterator[None]:
    """Once `stop` is set, this thread's next step raises CancelledError."""
    token = _stop.set(stop)
    try:
        _check_stop()
        yield
    finally:
        _stop.reset(token)


def erase_bar() -> None:
    """Remove any bar, and give the terminal its cursor back."""
    for bar in _bars[:]:
        _bars.clear()
        if bar.live.is_started:
            bar.stop()


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Of nested bars, only the outermost is drawn."""
    if not _one_bar.acquire(blocking=False):
        yield _log_if_due
        return
    try:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        with (_bar if on_terminal else _logged)(label, total) as advance:
            yield advance
    finally:
        _one_bar.release()


@dataclass
class _Logged:
    label: str
    total: int | None
    began: float
    said: float
    done: int = 0


_logs: list[_Logged] = []  # at most one


def _log_if_due() -> None:
    """Inner work calls this too, since one outer step can take minutes."""
    _check_stop()
    for task in _logs[:]:
        now = time.monotonic()
        if now - task.said >= _LOG_SECONDS:
            task.said = now
            whole = f" of {task.total}" if task.total else ""
            LOG.info(
                "%s: %d%s steps done after %.0f s", task.label, task.done, whole, now - task.began
            )


@contextmanager
def _logged(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    task = _Logged(label, total, time.monotonic(), time.monotonic())

    def advance() -> None:
        task.done += 1
        _log_if_due()

    try:
        _logs.append(task)
        yield advance
    finally:
        _logs.clear()


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=total)
    began = time.monotonic()

    def advance() -> None:
        _check_stop()
        bar.advance(task)
        if _bars and time.monotonic() - began > _DELAY_SECONDS:
            bar.start()

    try:
        _bars.append(bar)
        yield advance
    finally:
        erase_bar()
