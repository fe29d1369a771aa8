"""Named states. A number is always a state's position, even where states are named by numbers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from headwater.causal._scm import syntax
from headwater.causal._scm.syntax import Node
from headwater.core.errors import InputError, listing, suggestion, warn

States = Mapping[str, Sequence[str]]


def state_number(target: str, state: str, states: States, place: str) -> Node:
    if state not in (known := states.get(target, ())):
        raise InputError(
            f"{place}: {target} has no state {state!r}; it has {listing(known) or 'no named ones'}."
            + suggestion(state, known)
        )
    return syntax.number(known.index(state))


@lru_cache(maxsize=256)
def _misplaced(names: tuple[str, ...]) -> dict[float, str]:
    """The states whose names are numbers other than their positions, by those numbers."""
    found = {}
    for position, state in enumerate(names):
        with suppress(ValueError):
            if float(state) != position:
                found[float(state)] = state
    return found


def warn_of_numbers(target: str, numbers: Iterable[float], states: States, place: str) -> None:
    """Warn if a value given for `target` is also the name of a state at another position."""
    names = tuple(states.get(target, ()))
    misplaced = _misplaced(names)
    if (number := next((x for x in numbers if x in misplaced), None)) is not None:
        meant = f"the state {names[int(number)]!r}" if number in range(len(names)) else "no state"
        warn(
            f"{place}: {number:g} is a position among the states of {target}, counted from 0, and "
            f"so means {meant}. For the state of that name, write '{misplaced[number]}' in quotes."
        )


def warn_of_arithmetic(target: str, states: States, place: str) -> None:
    """Warn if `target` is used as a number, while its states' names are other numbers."""
    if _misplaced(names := tuple(states.get(target, ()))):
        warn(
            f"{place} uses {target} as a number. That is its state's position, from 0, and not its "
            f"name ({listing(names, 5)}). To go by name, compare with it in quotes, as in "
            f"{target} == '{names[-1]}'."
        )
