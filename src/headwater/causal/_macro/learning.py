"""`hw.causal.learn_macro`: τ and its macro model from data under interventions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from headwater.causal._macro.experiments import (
    columns_of,
    image_columns,
    read_experiments,
)
from headwater.causal._macro.linear import GroupLayout, learn_linear
from headwater.causal._macro.nonlinear import learn_nonlinear
from headwater.causal._macro.results import MacroFit, NonlinearMacroFit
from headwater.causal._scm.problem_files import inside
from headwater.causal.measurements import (
    fresh,
    quoted,
)
from headwater.core.errors import InputError, suggestion, warn
from headwater.core.parallel import serial_blas
from headwater.core.validation import as_sequence, generator

MOST_COLUMNS = {"linear": 500, "nonlinear": 20_000, "discrete": 20_000}


def _names(given: Any, known: Sequence[str], place: str) -> list[str]:
    names, present = list(map(str, as_sequence(given))), set(known)
    for name in names:
        if name not in present:
            hint = suggestion(name, known) or f" There are {quoted(known)}."
            raise InputError(f"{place} names {name!r}, which is unknown.{hint}")
    return names


def _with_pixels(given: Any, columns: Sequence[str]) -> list[Any]:
    """An image's name stands for all its pixels."""
    names, present = as_sequence(given), set(columns)
    return [
        c for n in names for c in (str(n) not in present and image_columns(str(n), columns)) or [n]
    ]


def _read_groups(
    groups: Any, target: str | None, columns: Sequence[str], limit: int
) -> dict[str, list[str]]:
    if groups is None and target is not None:
        groups = {fresh("cause", {target}): [name for name in columns if name != target]}
    if not isinstance(groups, Mapping) or len(groups) + (target is not None) < 2:
        raise InputError(
            "Give a target column, or at least two groups with causes first, as "
            "{'light': ['red', 'blue'], 'sensors': ['ir', 'vis']}."
        )
    found = {
        str(key): _names(_with_pixels(names, columns), columns, f"The group {key!r}")
        for key, names in groups.items()
    }
    if target is not None:
        if target in found:
            raise InputError(f"{target!r} is both the target and a group's name. Rename the group.")
        found[target] = _names([target], columns, "The target")
    members = [name for names in found.values() for name in names]
    if len(members) > limit:
        raise InputError(
            f"The groups have {len(members):,} columns and the limit is {limit:,}. Choose fewer."
        )
    twice = sorted(name for name, times in Counter(members).items() if times > 1)
    if twice or not all(found.values()):
        raise InputError(
            f"Each column can be in one group, and no group can be empty: see "
            f"{quoted(twice or [key for key in found if not found[key]])}."
        )
    return found


def _plan(
    groups: dict[str, list[str]], targeted: bool, acts_on: Any, names: list[str]
) -> GroupLayout:
    if not isinstance(acts_on := acts_on or {}, Mapping):
        raise InputError("acts_on must map interventions to the groups that they act on.")
    titles = list(groups)
    acted = {
        _names([name], names, "acts_on")[0]: _names(given, titles, "acts_on")
        for name, given in acts_on.items()
    }
    effects = range(len(titles) - 1 if targeted else 1, len(titles))
    return GroupLayout(
        groups, {h: [n for n in names if titles[h] not in acted.get(n, ())] for h in effects}
    )


def learn_macro(
    data: Any,
    groups: Mapping[str, Sequence[str]] | None = None,
    *,
    target: str | None = None,
    by: str | None = None,
    held_out: Iterable[str] | None = None,
    acts_on: Mapping[str, Any] | None = None,
    form: str = "linear",
    states: int | Mapping[str, int] | None = None,
    random_state: Any = 0,
) -> MacroFit | NonlinearMacroFit:
    """Learn one macro variable for each group of columns, and the model among them.

    Parameters
    ----------
    data
        A table for each intervention's name; or one DataFrame, whose column `by` names each row's.
        A table may be a mapping of arrays, in which a stack of images is one column a pixel.
    groups
        The columns of each macro variable. Without a target they are in causal order.
    target
        A column that the groups cause. Without groups, all other columns form one, "cause".
    held_out
        Interventions to predict and not to fit. By default each is held out in turn, and the
        result is then fitted on all.
    acts_on
        For an intervention that acts directly on the target, or on a group after the first, the
        names of those. It is not used for their equations.
    by : str, optional
    form : "linear", "nonlinear" or "discrete"
        Each macro variable is a weighted sum, any function, or one of a few states. The last two
        need a target, and accept a single table whose columns were set at random.
    states : int or mapping, optional
        In the discrete form, how many; by default the fewest that predict the target.
    random_state : int or Generator

    Returns
    -------
    MacroFit or NonlinearMacroFit
        Each has `transform`, `to_sem`, `held_out`, `adequate` and `notes`.

    Examples
    --------
    >>> import headwater as hw
    >>> body = hw.causal.SEM({"LDL": "3", "HDL": "1", "risk": "2*LDL - HDL + normal(0, 0.01)"})
    >>> diets = ["do()", "do(LDL=4)", "do(HDL=2)", "do(LDL=5, HDL=3)"]
    >>> data = {diet: body.do(diet).sample(200, random_state=0) for diet in diets}
    >>> weights = hw.causal.learn_macro(data, target="risk").tau["cause"]
    >>> {name: round(weight, 2) for name, weight in weights.items()}
    {'LDL': 1.0, 'HDL': -0.5}
    """
    if form not in MOST_COLUMNS:
        raise InputError(f"form is {form!r}; it must be one of {quoted(MOST_COLUMNS)}.")
    if states is not None and form != "discrete":
        raise InputError('states is only for form="discrete". Remove it, or ask for that form.')
    frames = read_experiments(data, by, fewest=2 if form == "linear" else 1)
    names = list(frames)
    found = _read_groups(groups, target, list(frames[names[0]].columns), MOST_COLUMNS[form])
    plan, parts = _plan(found, target is not None, acts_on, names), {}
    for name, frame in frames.items():
        with inside(f"Under {name!r}"):
            parts[name] = [columns_of(frame, members) for members in found.values()]
    aside = [] if held_out is None else _names(held_out, names, "held_out")
    if not (fitted := {name: part for name, part in parts.items() if name not in aside}):
        raise InputError("Every intervention is held out. Leave some to fit.")
    fit: MacroFit | NonlinearMacroFit
    if form == "linear":
        fit = learn_linear(plan, parts, fitted, None if held_out is None else aside)
    else:
        if len(next(reversed(found.values()))) > 1:
            raise InputError(
                f"The {form} form needs one column as its effect. Name it with target."
            )
        intact = {name: parts[name] for name in plan.intact[len(found) - 1]}
        tested = None if held_out is None else [name for name in aside if name in intact]
        with serial_blas():
            fit = learn_nonlinear(intact, found, tested, form, states, generator(random_state))
    for note in fit.notes:
        warn(note)
    return fit
