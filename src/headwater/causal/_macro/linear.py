"""Macro variables that are weighted sums, and the linear model among them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from headwater.causal._macro.experiments import (
    critical,
    fit_line,
    usual_deviation,
)
from headwater.causal._macro.nonlinear import nonlinear_share
from headwater.causal._macro.results import MISSED, MacroFit, Prediction
from headwater.causal.measurements import (
    check_independent,
    picked,
    quoted,
    unit_scale,
    varies,
)
from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted
from headwater.core.parallel import serial_blas

Parts = Mapping[str, Sequence[Array]]  # for each intervention, each group's columns


@dataclass(frozen=True)
class GroupLayout:
    groups: dict[str, list[str]]
    # For each group that has causes, the interventions that leave its equation alone.
    intact: dict[int, list[str]]

    def before(self, group: int) -> list[str]:
        return [name for members in list(self.groups.values())[:group] for name in members]


@dataclass(frozen=True, eq=False)
class _Fit:
    weights: list[Array]
    adjacency: Array
    intercept: Array
    unmoved: dict[int, int]  # for each group, how many directions of its causes nothing moved
    idle: list[str]  # the columns with no effect beyond chance, in groups that have one

    def macro(self, part: Sequence[Array]) -> Array:
        return np.column_stack([x @ w for x, w in zip(part, self.weights, strict=True)])


def _leading(effects: Array, columns: Array, idle: Array) -> Array:
    """The one weighted sum of the columns that best stands for all the rows of `effects`."""
    centred = columns - columns.mean(axis=0)
    mix = np.linalg.svd(np.linalg.qr(centred @ effects.T, mode="r"))[2][0]
    weights = mix @ effects
    peak = weights[np.abs(weights * ~idle).argmax()]
    return weights / peak if peak else np.ones(len(weights))


def _response(columns: Array, explained: Array) -> Array:
    """The weighted sum that the causes explain best, as a row."""
    spread = np.where(varies(columns), columns.std(axis=0), np.inf)
    whitener = np.linalg.pinv((columns - columns.mean(axis=0)) / spread, rcond=1e-7)
    values, vectors = np.linalg.eig(whitener @ ((explained - explained.mean(axis=0)) / spread))
    return vectors[:, values.real.argmax()].real[None] / spread


def _fit(plan: GroupLayout, parts: Parts) -> _Fit:
    """Last group first: each sum must carry all that its group does to the later sums."""
    count, titles = len(plan.groups), list(plan.groups)
    edges = np.cumsum([0, *map(len, plan.groups.values())])
    carried: list[list[tuple[Array, Array]]] = [[] for _ in range(count)]
    weights, unmoved = [np.ones(1)] * count, {}
    unseen: list[str] = []
    used = {h: [parts[name] for name in names if name in parts] for h, names in plan.intact.items()}
    for h in reversed(range(count)):
        columns = np.vstack([part[h] for part in parts.values()])
        rows = [row for evidence, row in carried[h] if evidence.max() > 1]
        idle = np.zeros(columns.shape[1], bool)
        if rows:
            idle = np.max([evidence for evidence, _ in carried[h]], axis=0) <= 1
            unseen = picked(plan.groups[titles[h]], idle) + unseen
        if h in used:
            if not used[h]:
                raise InputError(
                    f"Every intervention acts on {titles[h]!r}, so its equation cannot be fitted. "
                    "Add one that does not."
                )
            causes, own = [np.hstack(part[:h]) for part in used[h]], [part[h] for part in used[h]]
            line = fit_line(causes, own, plan.before(h))
            observed, explained = np.vstack(own), np.vstack(causes) @ line.slope
            if not (live := varies(observed)).any():
                raise InputError(f"{titles[h]!r} never changes, so no effect on it can be seen.")
            members = picked(plan.groups[titles[h]], live)
            check_independent(unit_scale(observed[:, live])[0], members)
            rows = rows or list(_response(observed, explained))
            unmoved[h] = edges[h] - line.moved
        rows = rows or [max(carried[h], key=lambda entry: entry[0].max())[1]]
        weights[h] = _leading(np.array(rows), columns, idle)
        if h in used:
            noise = ((observed - explained) @ weights[h]).std()
            effects = line.slope @ weights[h] / max(noise, 1e-9 * (observed @ weights[h]).std())
            for g, at in enumerate(map(slice, edges[:h], edges[1:])):
                errors = np.sqrt(line.covariance.diagonal()[at])
                evidence = np.abs(effects[at] / errors) / critical(edges[h], len(observed))
                carried[g].append((evidence, effects[at]))
    fit = _Fit(weights, np.zeros((count, count)), np.zeros(count), unmoved, unseen)
    for h, seen in used.items():
        macro = [fit.macro(part) for part in seen]
        line = fit_line([m[:, :h] for m in macro], [m[:, h : h + 1] for m in macro], titles[:h])
        pooled = np.vstack(macro)
        noise = (pooled[:, h] - pooled[:, :h] @ line.slope[:, 0]).std()
        errors = noise * np.sqrt(line.covariance.diagonal())
        kept = np.flatnonzero(np.abs(line.slope[:, 0]) > critical(edges[h], len(pooled)) * errors)
        if len(kept):
            causes, own = [m[:, kept] for m in macro], [m[:, h : h + 1] for m in macro]
            fit.adjacency[h, kept] = fit_line(causes, own, [titles[k] for k in kept]).slope[:, 0]
        fit.intercept[h] = (pooled[:, h] - pooled @ fit.adjacency[h]).mean()
    return fit


def _predictions(plan: GroupLayout, fit: _Fit, parts: Parts, name: str) -> Iterator[Prediction]:
    macro = {key: fit.macro(part) for key, part in parts.items()}
    means = macro[name].mean(axis=0)
    for h in (h for h, names in plan.intact.items() if name in names):
        predicted, seen = float(fit.intercept[h] + fit.adjacency[h] @ means), float(means[h])
        within = usual_deviation(table[:, h] for table in macro.values())
        unit = max(within, 1e-6 * max(np.abs(table[:, h]).max() for table in macro.values()))
        error = (predicted - seen) / abs(seen) if seen else None
        miss = float((predicted - seen) / unit)
        yield Prediction(name, list(plan.groups)[h], predicted, seen, error, miss)


def _notes(plan: GroupLayout, fit: _Fit, predictions: Sequence[Prediction]) -> Iterator[str]:
    titles = list(plan.groups)
    for h, count in sorted(fit.unmoved.items()):
        if count:
            total = len(plan.before(h))
            yield (
                f"The interventions move {total - count} of {counted(total, 'direction')} of the "
                f"columns before {titles[h]!r}. Along the other {count}, the weights are only a "
                "regression, which is wrong if a column is an effect or shares a hidden cause. "
                "Intervene on each column, or leave out those that are not causes."
            )
        if not fit.adjacency[h].any():
            yield f"No effect on {titles[h]!r} was found, so weights fitted to it mean nothing."
    for h in (h for h in range(len(titles)) if h not in plan.intact):
        if fit.adjacency.any() and not fit.adjacency[:, h].any():
            yield f"No direct effect of {titles[h]!r} was found, so its weights mean nothing."
    if fit.idle:
        yield (
            f"The weights of {quoted(fit.idle)} are within chance of 0, however large their units "
            "make them look. Leave those out, or intervene on them more strongly."
        )
    worst = max(predictions, key=lambda prediction: abs(prediction.miss), default=None)
    if worst and abs(worst.miss) > MISSED:
        yield (
            f"Held out, the mean of {worst.variable!r} under {worst.intervention!r} is missed by "
            f"{abs(worst.miss):.2g} standard deviations, and {MISSED} counts as a miss. One sum a "
            "group may be too few, an effect may be nonlinear, or that intervention may act on it."
        )


def learn_linear(
    plan: GroupLayout, parts: Parts, fitted: Parts, aside: list[str] | None
) -> MacroFit:
    found, nonlinear = plan.groups, []
    predictions: list[Prediction] = []
    untested = []
    with serial_blas():
        fit = _fit(plan, fitted)
        for name in parts if aside is None else dict.fromkeys(aside):
            try:
                rest = {key: part for key, part in parts.items() if key != name}
                predictions += _predictions(plan, fit if aside else _fit(plan, rest), parts, name)
            except InputError:  # the others do not determine the model
                untested.append(name)
        for h, names in plan.intact.items():
            used = [fitted[name] for name in names if name in fitted]
            causes, effects = (
                [np.hstack(p[:h]) for p in used],
                [p[h] @ fit.weights[h] for p in used],
            )
            if share := nonlinear_share(causes, effects):
                nonlinear.append(
                    f"The linear form is inadequate: nonlinear terms explain a further {share:.1%} "
                    f"of the variance of {list(found)[h]!r}. Try the nonlinear form."
                )
    notes = [*_notes(plan, fit, predictions), *nonlinear]
    if untested:
        notes.append(
            f"The model cannot be fitted without {quoted(untested)}, so those are untested."
        )
    residuals = []
    for h, row in enumerate(fit.adjacency):
        seen = [name for name in plan.intact.get(h, list(fitted)[:1]) if name in fitted]
        macro = np.vstack([fit.macro(parts[name]) for name in seen])
        residuals.append(macro[:, h] - macro @ row)
    tau = {
        title: dict(zip(members, weights.tolist(), strict=True))
        for (title, members), weights in zip(found.items(), fit.weights, strict=True)
    }
    intercept = np.array([residual.mean() for residual in residuals])
    adequate = not nonlinear and all(abs(p.miss) <= MISSED for p in predictions)
    return MacroFit(
        tau, fit.adjacency, intercept, tuple(predictions), tuple(notes), (*residuals,), adequate
    )
