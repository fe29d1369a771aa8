"""Learning nonlinear and discrete macro variables, and testing them on what was held out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from headwater.causal._macro import coarsest
from headwater.causal._macro.experiments import usual_deviation
from headwater.causal._macro.results import MISSED, NonlinearMacroFit, Prediction
from headwater.causal.measurements import quoted, varies
from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.progress import progress
from headwater.core.validation import check_count

FEWEST_ROWS, _FOLDS, _MOST_CELLS = 200, 5, 4096

Parts = Mapping[str, Sequence[Array]]  # for each intervention, each group's columns and the target


def falls_short(errors: Array, better: Array, y: Array) -> bool:
    """Whether the squared errors are beyond another model's: surely, and by enough to matter."""
    gain = errors - better
    sure = gain.mean() > 3 * gain.std() / np.sqrt(len(gain))
    return bool(sure and gain.mean() > max(0.1 * errors.mean(), 0.005 * y.var()))


def linear_errors(x: Array, y: Array, held: Array) -> Array:
    """Squared errors on the held rows, of a ridge regression on the others."""
    from sklearn.linear_model import RidgeCV

    standard = coarsest.Scaling.of(x)(x).astype(np.float64)
    fitted = RidgeCV(alphas=np.logspace(-3, 5, 9)).fit(standard[~held], y[~held])
    return (fitted.predict(standard[held]) - y[held]) ** 2


def _read_states(states: Any, titles: Sequence[str]) -> list[int | None]:
    if isinstance(states, Mapping) and (unknown := [key for key in states if key not in titles]):
        raise InputError(f"states names {quoted(unknown)}; the groups are {quoted(titles)}.")
    given = [states.get(key) if isinstance(states, Mapping) else states for key in titles]
    counts = [None if count is None else check_count("states", count) for count in given]
    if (
        cells := np.prod([count or coarsest.MOST_STATES for count in counts], dtype=float)
    ) > _MOST_CELLS:
        raise InputError(
            f"The states could make {cells:,.0f} combinations, and the limit is {_MOST_CELLS:,}. "
            "Give fewer groups, or fewer states."
        )
    return counts


def _pooled(parts: Parts, names: Sequence[str]) -> tuple[list[Array], Array]:
    *groups, target = (np.vstack(own) for own in zip(*(parts[name] for name in names), strict=True))
    return groups, target[:, 0]


def _notes(
    form: str, explained: Mapping[str, float], short: bool, worst: Prediction | None
) -> Iterator[str]:
    if explained[form] < 0.02 and not short:
        yield "No effect on the target's mean was found, so these variables may mean nothing."
    if short:
        fix = (
            "Ask for more states, or the nonlinear form" if form == "discrete" else "Split a group"
        )
        yield (
            f"These variables explain {explained[form]:.1%} of the target's variance, and the "
            f"columns themselves {explained['unrestricted']:.1%}: one variable a group is too "
            f"coarse. {fix}."
        )
    if worst and abs(worst.miss) > MISSED:
        yield (
            f"Held out, the mean of {worst.variable!r} under {worst.intervention!r} is missed by "
            f"{abs(worst.miss):.2g} standard deviations, and {MISSED} counts as a miss. That "
            "intervention may lie beyond the others or act on the target, or a column may share a "
            "hidden cause with the target."
        )
    if worst is None:
        yield (
            "No intervention was held out, so this is only a regression. It is causal if the "
            "columns were set at random."
        )


def learn_nonlinear(
    parts: Parts,
    groups: Mapping[str, list[str]],
    aside: Sequence[str] | None,
    form: str,
    states: Any,
    rng: np.random.Generator,
) -> NonlinearMacroFit:
    """The last group is the target. `aside` is None to hold each intervention out in turn."""
    *titles, title = groups
    counts = _read_states(states, titles) if form == "discrete" else []

    def fit(causes: Sequence[Array], y: Array, starts: int = 1) -> coarsest.Coarsening:
        if form == "discrete":
            return coarsest.discrete(causes, y, counts, rng, starts)
        return coarsest.continuous(causes, y, rng, starts)

    names = [name for name in parts if name not in (aside or ())]
    if (rows := sum(len(parts[name][0]) for name in names)) < FEWEST_ROWS:
        raise InputError(
            f"There are {rows} rows to fit, and the {form} form needs {FEWEST_ROWS}. Record more."
        )
    causes, y = _pooled(parts, names)
    for key, own in zip(groups, (*causes, y[:, None]), strict=True):
        if not varies(own).any():
            raise InputError(f"{key!r} never changes, so no effect can be seen. Leave it out.")
    folds = [names[k::_FOLDS] for k in range(min(len(names), _FOLDS))] if aside is None else []
    held = coarsest.held_rows(len(y), rng)
    seen, tested = ([x[which] for x in causes] for which in (~held, held))
    unit = max(usual_deviation(part[-1][:, 0] for part in parts.values()), 1e-6 * y.std())
    predictions = {}

    def predict(model: coarsest.Coarsening, name: str) -> None:
        predicted = float(model.predict(model.transform(parts[name][:-1])).mean())
        observed = float(parts[name][-1].mean())
        error = (predicted - observed) / abs(observed) if observed else None
        miss = (predicted - observed) / unit
        predictions[name] = Prediction(name, title, predicted, observed, error, miss)

    with progress("Learning", len(folds) + 1) as advance:
        model = fit(causes, y, starts=2)
        counts[:] = sizes = [len(v.centres) for v in model.variables if v.centres is not None]
        scored = fit(seen, y[~held])
        errors = {
            form: (scored.predict(scored.transform(tested)) - y[held]) ** 2,
            "linear": linear_errors(np.hstack(causes), y, held),
            "unrestricted": (coarsest.unrestricted(seen, y[~held], rng)(tested) - y[held]) ** 2,
        }
        for name in aside or ():
            predict(model, name)
        advance()
        for fold in folds:
            rest = [name for name in names if name not in fold]
            enough = sum(len(parts[name][0]) for name in rest) >= FEWEST_ROWS // 2
            if enough and varies((pooled := _pooled(parts, rest))[1]):
                without = fit(*pooled)
                for name in fold:
                    predict(without, name)
            advance()
    explained = {key: float(1 - own.mean() / y[held].var()) for key, own in errors.items()}
    best = min(errors.values(), key=np.mean)
    short = falls_short(errors[form], best, y)
    worst = max(predictions.values(), key=lambda p: abs(p.miss), default=None)
    return NonlinearMacroFit(
        form,
        {key: groups[key] for key in titles},
        groups[title][0],
        dict(zip(titles, sizes, strict=False)),
        explained,
        not short and not (worst and abs(worst.miss) > MISSED),
        not falls_short(errors["linear"], best, y),
        tuple(predictions[name] for name in parts if name in predictions),
        tuple(_notes(form, explained, short, worst)),
        model,
        np.column_stack([model.transform(causes), y]),
        len(parts[names[0]][0]),
    )


def nonlinear_share(causes: Sequence[Array], effects: Sequence[Array]) -> float | None:
    """The share of an effect's variance that nonlinear terms add to a line, if that matters.

    Each intervention keeps its own mean, so that a hidden common cause does not count.
    """
    rng, sizes = np.random.default_rng(0), [len(part) for part in causes]
    rows = rng.permutation(sum(sizes))[:20_000]
    x, y = np.vstack(causes)[rows], np.concatenate(effects)[rows]
    owner = np.repeat(np.arange(len(sizes)), sizes)[rows]
    if len(y) < FEWEST_ROWS or not varies(y):
        return None
    standard = coarsest.Scaling.of(x)(x).astype(np.float64)
    bounded = np.clip(standard, -4, 4)
    if x.shape[1] <= 12:
        first, second = np.triu_indices(x.shape[1])
        terms = [bounded[:, first] * bounded[:, second], bounded**3, np.abs(bounded)]
    else:
        terms = [bounded**2]
    line = np.c_[np.eye(len(sizes))[owner], standard]
    errors, half = np.empty((2, len(y))), np.arange(len(y)) % 2 == 0
    for k, design in enumerate((line, np.hstack([line, *terms]))):
        for held in (half, ~half):
            gram = design[~held].T @ design[~held] + 1e-6 * np.eye(design.shape[1])
            weights = np.linalg.solve(gram, design[~held].T @ (y[~held] - y.mean()))
            errors[k, held] = (design[held] @ weights - (y[held] - y.mean())) ** 2
    return (
        float((errors[0] - errors[1]).mean() / y.var())
        if falls_short(errors[0], errors[1], y)
        else None
    )
