"""Macro variables that are weighted sums, and the linear model among them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.linalg import eig, lstsq, svd

from headwater.causal._macro.experiments import critical, fit_line
from headwater.causal._macro.nonlinear import nonlinear_share
from headwater.causal._macro.results import Groups, MacroFit, Parts, Prediction, missed
from headwater.causal.measurements import check_independent, picked, quoted, unit_scale, varies
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted

# For each group that has causes, by position, the interventions that leave its equation alone.
Intact = dict[int, list[str]]


class _Sums(NamedTuple):
    """Each group's weights, the equations among the sums, and warnings about either."""

    weights: list[Array]
    adjacency: Array
    intercept: Array
    notes: list[str]

    def of(self, part: list[Array]) -> Array:
        return np.column_stack(list(map(np.matmul, part, self.weights)))


def _leading(effects: Array, columns: Array, idle: Array) -> Array:
    """The one weighted sum of the columns that best stands for all the rows of `effects`."""
    scores = (columns - columns.mean(axis=0)) @ effects.T
    weights = svd(scores, full_matrices=False).Vh[0] @ effects
    peak = weights[abs(weights * ~idle).argmax()]
    return weights / peak if peak else np.ones(len(weights))


def _best_explained(columns: Array, explained: Array) -> Array:
    """The weighted sum of the columns that their causes explain best."""
    scale = np.where(varies(columns), columns.std(axis=0), np.inf)
    observed, fitted = ((x - x.mean(axis=0)) / scale for x in (columns, explained))
    values, vectors = eig(lstsq(observed, fitted, rcond=1e-7)[0])
    return vectors[:, values.real.argmax()].real / scale


def _weights(parts: Parts, groups: Groups, intact: Intact) -> tuple[list[Array], list[str]]:
    """Last group first: each sum must carry all that its group does to the later sums."""
    titles = list(groups)
    edges = np.cumsum([0, *map(len, groups.values())])
    names = [name for members in groups.values() for name in members]
    # Row h: each column's effect on sum h in units of its noise, and that as a multiple of chance.
    effects, evidence = np.zeros((2, len(titles), len(names)))
    weights: list[Array] = []
    notes = []
    idle_names: list[str] = []
    for h, title in reversed(list(enumerate(titles))):
        start = edges[h]
        before = slice(start)
        place = slice(start, edges[h + 1])
        strength = evidence[:, place].max(axis=1)
        rows = effects[strength > 1, place]
        idle = (evidence[:, place].max(axis=0) <= 1) & bool(len(rows))
        idle_names[:0] = picked(groups[title], idle)
        columns = np.vstack([part[h] for part in parts.values()])
        if h not in intact:
            weights.insert(
                0,
                _leading(rows if len(rows) else effects[[strength.argmax()], place], columns, idle),
            )
            continue
        used = [parts[name] for name in intact[h] if name in parts]
        if not used:
            raise InputError(
                f"Every intervention acts on {title!r}, so its equation cannot be fitted. Add one "
                "that does not."
            )
        causes = [np.hstack(part[:h]) for part in used]
        observed = np.vstack([part[h] for part in used])
        line = fit_line(causes, observed, names[before])
        explained = np.vstack(causes) @ line.slope
        moving = varies(observed)
        if not moving.any():
            raise InputError(f"{title!r} never changes, so no effect on it can be seen.")
        check_independent(unit_scale(observed[:, moving])[0], picked(groups[title], moving))
        sum_weights = _leading(
            rows if len(rows) else _best_explained(observed, explained)[None], columns, idle
        )
        weights.insert(0, sum_weights)
        noise = max(
            ((observed - explained) @ sum_weights).std(), 1e-9 * (observed @ sum_weights).std()
        )
        effects[h, before] = line.slope @ sum_weights / noise
        evidence[h, before] = abs(effects[h, before]) / line.errors / critical(start, len(observed))
        if line.moved < start:
            notes.append(
                f"The interventions move {line.moved} of {counted(start, 'direction')} of the "
                f"columns before {title!r}. Along the others, the weights are only a regression, "
                "which is wrong if a column is an effect or shares a hidden cause. Intervene on "
                "each column, or leave out those that are not causes."
            )
    if idle_names:
        notes.append(
            f"The weights of {quoted(idle_names)} are within chance of 0, however large their "
            "units make them look. Leave those out, or intervene on them more strongly."
        )
    return weights, notes


def _fit(parts: Parts, groups: Groups, intact: Intact) -> _Sums:
    """The weights, and then each sum's equation in the earlier ones that matter beyond chance."""
    titles = list(groups)
    weights, notes = _weights(parts, groups, intact)
    sums = _Sums(weights, np.zeros((len(titles),) * 2), np.zeros(len(titles)), notes)
    for h, names in intact.items():
        tables = [sums.of(parts[name]) for name in names if name in parts]
        pooled = np.vstack(tables)
        y = pooled[:, h]
        line = fit_line([table[:, :h] for table in tables], y, titles[:h])
        errors = (y - pooled[:, :h] @ line.slope).std() * line.errors
        kept = np.flatnonzero(
            abs(line.slope) > critical(sum(map(len, weights[:h])), len(y)) * errors
        )
        if len(kept):
            sums.adjacency[h, kept] = fit_line(
                [table[:, kept] for table in tables], y, [titles[k] for k in kept]
            ).slope
        else:
            notes.append(
                f"No effect on {titles[h]!r} was found, so weights fitted to it mean nothing."
            )
        sums.intercept[h] = np.mean(y - pooled @ sums.adjacency[h])
    for h, title in enumerate(titles):
        if h not in intact and sums.adjacency.any() and not sums.adjacency[:, h].any():
            notes.append(f"No direct effect of {title!r} was found, so its weights mean nothing.")
    return sums


def _predictions(
    sums: _Sums, parts: Parts, titles: list[str], intact: Intact, name: str
) -> Iterator[Prediction]:
    tables = list(map(sums.of, parts.values()))
    means = sums.of(parts[name]).mean(axis=0)
    predicted = sums.intercept + sums.adjacency @ means
    for h, names in intact.items():
        if name in names:
            yield Prediction.of(
                name, titles[h], predicted[h], means[h], [table[:, h] for table in tables]
            )


def learn_linear(parts: Parts, groups: Groups, intact: Intact, aside: list[str] | None) -> MacroFit:
    """`aside` is None to hold each intervention out in turn, and then fit all."""
    titles = list(groups)
    fitted = {name: part for name, part in parts.items() if name not in (aside or ())}
    sums = _fit(fitted, groups, intact)
    predictions: list[Prediction] = []
    untested = []
    for name in dict.fromkeys(parts if aside is None else aside):
        rest = {other: part for other, part in parts.items() if other != name}
        try:
            without = sums if aside else _fit(rest, groups, intact)
        except InputError:  # the others do not determine the model
            untested.append(name)
        else:
            predictions += _predictions(without, parts, titles, intact, name)
    faults = missed(
        predictions,
        "One sum a group may be too few, an effect may be nonlinear, or that intervention may act "
        "on it.",
    )
    residuals = []
    for h, title in enumerate(titles):
        # A variable without causes is described as it is under the first intervention.
        used = [fitted[name] for name in intact.get(h, list(fitted)[:1]) if name in fitted]
        macro = np.vstack(list(map(sums.of, used)))
        residuals.append(macro[:, h] - macro @ sums.adjacency[h])
        if h in intact and (
            share := nonlinear_share([np.hstack(p[:h]) for p in used], macro[:, h])
        ):
            faults.append(
                f"The linear form is inadequate: nonlinear terms explain a further {share:.1%} of "
                f"the variance of {title!r}. Try the nonlinear form."
            )
    notes = sums.notes + faults
    if untested:
        notes.append(
            f"The model cannot be fitted without {quoted(untested)}, so those are untested."
        )
    return MacroFit(
        held_out=tuple(predictions),
        notes=tuple(notes),
        adequate=not faults,
        tau={
            t: dict(zip(groups[t], w.tolist(), strict=True))
            for t, w in zip(titles, sums.weights, strict=True)
        },
        adjacency=sums.adjacency,
        intercept=np.array(list(map(np.mean, residuals))),
        _residuals=residuals,
    )
