"""`hw.causal.learn_macro`: τ and its macro model from data under interventions."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from headwater.causal._macro.experiments import (
    Experiments,
    columns_of,
    read_experiments,
)
from headwater.causal._macro.linear import learn_linear
from headwater.causal._macro.nonlinear import StateCounts, learn_nonlinear
from headwater.causal._macro.results import Groups, MacroFit, NonlinearMacroFit
from headwater.causal._scm.refusals import check_known, check_limit
from headwater.causal.measurements import fresh, quoted
from headwater.core.errors import InputError, inside, warn
from headwater.core.parallel import serial_blas
from headwater.core.validation import RandomState, as_sequence, check_choice, generator

MOST_COLUMNS = {"linear": 500, "nonlinear": 20_000, "discrete": 20_000}

Listings = Mapping[str, str | Sequence[str]]


def _names(given: str | Iterable[str], known: Collection[str], what: str) -> list[str]:
    names = list(map(str, as_sequence(given)))
    check_known(names, known, f"There is no {what}")
    return names


def _members(given: str | Sequence[str], columns: pd.Index) -> list[str]:
    """An image's name stands for all its pixels."""
    members = []
    for name in map(str, as_sequence(given)):
        pixels = name not in columns and list(
            filter(re.compile(rf"{re.escape(name)}(_\d+)+").fullmatch, columns)
        )
        members += pixels or [name]
    return members


def _read_groups(
    groups: Listings | None, target: str | None, columns: pd.Index, limit: int
) -> Groups:
    """The target, if there is one, becomes a last group of its own."""
    if not isinstance(groups, Mapping) or len(groups) + (target is not None) < 2:
        raise InputError(
            "Give a target column, or at least two groups with causes first, as "
            "{'light': ['red', 'blue'], 'sensors': ['ir', 'vis']}."
        )
    members = {str(key): _members(given, columns) for key, given in groups.items()}
    if target in members:
        raise InputError(f"{target!r} is both the target and a group's name. Rename the group.")
    if target is not None:
        members[target] = [str(target)]
    uses = Counter(name for names in members.values() for name in names)
    check_limit("The groups have", len(uses), "columns", limit, "Choose fewer.")
    if odd := [name for name in uses if uses[name] > 1] + [k for k in members if not members[k]]:
        raise InputError(
            f"Each column can be in one group, and no group can be empty: see {quoted(odd)}."
        )
    return members


def learn_macro(
    data: Experiments,
    groups: Listings | None = None,
    *,
    target: str | None = None,
    by: str | None = None,
    held_out: Iterable[str] | None = None,
    acts_on: Listings | None = None,
    form: str = "linear",
    states: StateCounts = None,
    random_state: RandomState = 0,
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
        A column that the groups cause. Without groups, all other columns form one, "cause";
        in the linear form, constant ones are left out.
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
    is_linear = check_choice("form", form, list(MOST_COLUMNS)) == "linear"
    if states is not None and form != "discrete":
        raise InputError('states is only for form="discrete". Remove it, or ask for that form.')
    if not isinstance(acts_on, Mapping | None):
        raise InputError("acts_on must map interventions to the groups that they act on.")
    frames = read_experiments(data, by, fewest=2 if is_linear else 1)
    columns = next(iter(frames.values())).columns
    constant = []
    if groups is None and target is not None:
        causes = columns.drop(target, errors="ignore")
        if is_linear and causes.is_unique:
            constant = [
                name
                for name in causes
                if pd.concat(f.get(name) for f in frames.values()).nunique() == 1
            ]
        groups = {fresh("cause", {target}): causes.drop(constant)}
    members = _read_groups(groups, target, columns, MOST_COLUMNS[form])
    parts = {}
    for name, frame in frames.items():
        with inside(f"Under {name!r}"):
            parts[name] = [columns_of(frame, names) for names in members.values()]
    acted = {str(name): _names(given, members, "group") for name, given in (acts_on or {}).items()}
    check_known(acted, frames, "There is no intervention")
    # For each group that has causes, the interventions that leave its equation alone.
    intact = {
        k: [name for name in frames if title not in acted.get(name, ())]
        for k, title in enumerate(members)
        if k and target in (None, title)
    }
    aside = None if held_out is None else _names(held_out, frames, "intervention")
    if frames.keys() <= set(aside or ()):
        raise InputError("Every intervention is held out. Leave some to fit.")
    fit: MacroFit | NonlinearMacroFit
    with serial_blas():
        if is_linear:
            fit = learn_linear(parts, members, intact, aside)
            fit = replace(fit, left_out=dict.fromkeys(constant, "constant"))
        else:
            parts = {name: parts[name] for name in intact[len(members) - 1]}
            fit = learn_nonlinear(parts, members, aside, form, states, generator(random_state))
    for note in fit.notes:
        warn(note)
    return fit
