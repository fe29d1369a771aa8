"""The one error and the one warning that Headwater raises about its input."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_held: ContextVar[list[str]] = ContextVar("held")


class InputError(ValueError):
    """The data, a file or an option cannot be used. The message names the cause and the fix."""


class HeadwaterWarning(UserWarning):
    """There is a result, but something about it needs attention."""


def warn(message: str, category: type[Warning] = HeadwaterWarning) -> None:
    """Warn, pointing at the first caller outside Headwater and scikit-learn."""
    held = _held.get(None)
    if held is not None:
        held.append(message)
        return
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("headwater", "sklearn")):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    """Within the block, and in this thread alone, the variable has this value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def silenced() -> AbstractContextManager[list[str]]:
    """Mute `warn` in this thread alone, which `catch_warnings` cannot do, and list its messages."""
    return setting(_held, [])


@contextmanager
def inside(place: object) -> Iterator[None]:
    """An `InputError` from the block begins by naming this place."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join items as prose: 'a, b and c', cut short after `limit` of them."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[: limit - 1], f"{len(words) - limit + 1} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)


def counted(count: int, noun: str) -> str:
    """'1 row', '2,500 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A 'Did you mean' sentence, with a leading space, or nothing."""
    by_fold = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_fold, n=1)
    return f" Did you mean {by_fold[close[0]]!r}?" if close else ""
