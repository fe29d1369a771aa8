"""The refusals that recur: a name that is unknown, and a count past its limit."""

from collections.abc import Collection, Iterable

from headwater.core.errors import InputError, listing, suggestion


def check_known(names: Iterable[str], known: Collection[str], before: str, after: str = "") -> None:
    """The message has `before` and `after` around the name, and then a hint."""
    for name in names:
        if name not in known:
            others = listing(map(repr, known)) or "none"
            hint = suggestion(str(name), known) or f" Known are {others}."
            raise InputError(f"{before} {name!r}{after}.{hint}")


def check_limit(lead: str, count: int, things: str, limit: int, fix: str) -> None:
    """The arguments are in the order of the message."""
    if count > limit:
        raise InputError(f"{lead} {count:,} {things} and the limit is {limit:,}. {fix}")
