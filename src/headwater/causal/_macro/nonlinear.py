"""The coarsest variables that carry each group's effect (Chalupka, Perona and Eberhardt, 2015).

A small network encodes each group, and a head predicts the target from the codes. A code is not yet
the coarsest variable: it may keep an angle where only its cosine matters. So each value is replaced
by what it does to the target, across the other groups' values. A nonlinear macro variable is the
first principal component of those responses, and a discrete one their cluster.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import svd
from numpy.random import Generator, default_rng
from scipy import stats
from scipy.cluster.vq import vq
from sklearn.cluster import KMeans
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import cross_val_predict

from headwater.causal._macro.results import (
    MOST_LEVELS,
    Groups,
    NonlinearMacroFit,
    Parts,
    Prediction,
    cell_means,
    missed,
)
from headwater.causal._scm.refusals import check_known, check_limit
from headwater.causal.equations import written_sum
from headwater.causal.measurements import varies
from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.core.progress import progress
from headwater.core.validation import check_count

_FEWEST_ROWS = 200
_FOLDS = 5  # into which the interventions are dealt, to be held out in turn
_MOST_STATES = 12  # of a discrete variable, unless the user asks for more
_MOST_CELLS = 4096  # combinations of all the variables' states
_CONTEXTS = 24  # values of the other groups, across which a response is taken
_MOST_PROFILED = 4000  # rows whose responses are analysed
_WIDE = 64  # with more columns than this, as in an image, most are taken to be idle
# These were set on the problems of benchmarks/causal/macro.py, with seeds below 100.
_STEPS = 1500
_RATE = 0.02
_DECAY = 3e-5
_LASSO = 3e-3  # on the weights of wide inputs

StateCounts = int | Mapping[str, int] | None


class Perceptron(NamedTuple):
    """Layers of tanh, beside a linear path that lets it extrapolate."""

    weights: list[Array]
    biases: list[Array]
    direct: Array

    @staticmethod
    def drawn(sizes: list[int], rng: Generator) -> "Perceptron":
        network = Perceptron([], [], np.zeros((sizes[0], sizes[-1])))
        for k, shape in enumerate(pairwise(sizes), 2):
            gain = 0.3 if k == len(sizes) or shape[0] > _WIDE else 1.0
            network.weights.append(rng.normal(0, gain / min(shape[0], 16) ** 0.5, shape))
            network.biases.append(rng.normal(0, gain / 2, shape[1]))
        return network

    def __call__(self, x: Any) -> Any:
        """For NumPy's arrays or JAX's."""
        hidden = x
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            hidden = x.__array_namespace__().tanh(hidden @ weight + bias)
        return hidden @ self.weights[-1] + self.biases[-1] + x @ self.direct

    def penalty(self) -> float:
        decay = _DECAY * sum((weight**2).sum() for weight in self.weights)
        if len(self.direct) <= _WIDE:
            return decay
        return decay + _LASSO * (abs(self.weights[0]).sum() + abs(self.direct).sum())


def _objective(params: list[Perceptron], batch: Mapping[str, Any]) -> tuple[Array, float]:
    """The last network is the head. The others, if there are any, each encode one group."""
    import jax

    *encoders, head = params
    x = batch["x"].T
    if encoders:
        groups = jax.numpy.split(x, list(accumulate(len(f.direct) for f in encoders[:-1])), axis=1)
        x = jax.numpy.hstack([f(group) for f, group in zip(encoders, groups, strict=True)])
    penalty = sum(map(Perceptron.penalty, params))
    # The penalty steers the steps, but has no value, so that the held rows' error alone picks one.
    return ((head(x) - batch["y"].T) ** 2).sum(axis=1), penalty - jax.lax.stop_gradient(penalty)


def _held_rows(count: int, rng: Generator) -> Array:
    return rng.permutation(count) < count // 5


def _train(
    starts: list[list[Perceptron]], x: Array, y: Array, held: Array, rng: Generator
) -> tuple[list[Perceptron], float]:
    """The best least-squares fit from these starts, and its mean squared error on the held rows."""
    from headwater.nets.training import Plan, Rows, train

    batch = 256 if x.shape[1] <= 512 else 64
    rows = Rows(
        lambda at: {"x": x[at].T, "y": y[at].T}, np.flatnonzero(~held), np.flatnonzero(held), batch
    )
    fits = (train(_objective, start, rows, Plan(_STEPS, _RATE, 1.0), rng) for start in starts)
    best = min(fits, key=lambda fit: fit.objective)
    return best.params, best.losses.mean()


class Scaling(NamedTuple):
    centre: Array
    scale: Array

    @staticmethod
    def of(values: Array) -> "Scaling":
        scale = values.std(axis=0)
        if len(scale) > _WIDE:
            # A pixel that is almost never lit must not be blown up, and together the pixels count
            # as 16 columns, so that one learning rate suits every layer.
            scale = np.maximum(scale, np.ptp(values, axis=0) / 10) * math.sqrt(len(scale) / 16)
        return Scaling(values.mean(axis=0), np.where(varies(values), scale, np.inf))

    def __call__(self, values: Array) -> Array:
        return (values - self.centre) / self.scale

    def undone(self, values: Array) -> Array:
        return values * self.scale + self.centre


@dataclass(frozen=True, eq=False)
class _MacroVariable:
    """One group's columns to its macro variable. With no `centres` or `axis`, that is its code."""

    scaling: Scaling
    encoder: Perceptron
    head: Perceptron
    contexts: Array  # codes of all the groups, among which this group's is put at `place`
    place: slice
    centres: Array | None = None  # of the discrete states' responses
    axis: Array | None = None  # of a continuous variable: weights of the responses, and an offset

    def response(self, codes: Array, context: Array) -> Array:
        inputs = context + np.zeros((len(codes), 1))
        inputs[:, self.place] = codes
        return self.head(inputs)

    def responses(self, codes: Array) -> Array:
        return np.hstack([self.response(codes, context) for context in self.contexts])

    def __call__(self, columns: Array) -> Array:
        codes = self.encoder(self.scaling(columns))
        if self.centres is not None:
            return vq(self.responses(codes), self.centres)[0]
        if self.axis is not None:
            return self.responses(codes) @ self.axis[:-1] + self.axis[-1]
        return codes[:, 0]


@dataclass(frozen=True, eq=False)
class Coarsening:
    """The macro variables, and the target's mean given them: by a network, or by a table."""

    variables: list[_MacroVariable]
    mechanism: Any
    target: Scaling

    def transform(self, groups: Sequence[Array]) -> Array:
        return np.column_stack([f(x) for f, x in zip(self.variables, groups, strict=True)])

    def predict(self, groups: Sequence[Array]) -> Array:
        macro = self.transform(groups)
        if isinstance(self.mechanism, Perceptron):
            return self.target.undone(self.mechanism(macro)[:, 0])
        return self.mechanism[*macro.T]

    def formula(self, names: list[str]) -> str:
        """The mechanism in terms of the macro variables."""
        if not isinstance(self.mechanism, Perceptron):
            return written_sum(
                (f"({' and '.join(map('{} == {}'.format, names, cell))})", mean)
                for cell, mean in np.ndenumerate(self.mechanism)
            )
        (inner, outer), (biases, offset), direct = self.mechanism
        units = [
            f"tanh({written_sum(zip(names, weights, strict=True), bias)})"
            for weights, bias in zip(inner.T, biases, strict=True)
        ]
        terms = zip(names + units, self.target.scale * np.append(direct, outer), strict=True)
        return written_sum(terms, self.target.undone(offset).item())


def _encoded(
    groups: list[Array], y: Array, size: int, held: Array, rng: Generator, starts: int
) -> tuple[list[_MacroVariable], Array, float]:
    """Variables that are codes of this size, all their codes side by side, and the held error."""
    scalings = list(map(Scaling.of, groups))
    layouts = [[x.shape[1], 32, 16, size] for x in groups] + [[size * len(groups), 16, y.shape[1]]]
    drawn = [[Perceptron.drawn(sizes, rng) for sizes in layouts] for _ in range(starts)]
    inputs = list(map(Scaling.__call__, scalings, groups))
    (*encoders, head), error = _train(drawn, np.hstack(inputs), y, held, rng)
    codes = np.hstack(list(map(Perceptron.__call__, encoders, inputs)))
    contexts = rng.choice(codes, _CONTEXTS if groups[1:] else 1)
    variables = [
        _MacroVariable(scaling, encoders[k], head, contexts, slice(k * size, (k + 1) * size))
        for k, scaling in enumerate(scalings)
    ]
    return variables, codes, error


def _continuous(groups: list[Array], y: Array, rng: Generator, starts: int = 1) -> Coarsening:
    """Each variable has mean 0 and deviation 1, and on average the target rises with it."""
    target = Scaling.of(y[:, None])
    standard = target(y[:, None])
    held = _held_rows(len(y), rng)
    coded, codes, error = _encoded(groups, standard, 1, held, rng, starts)
    variables = []
    for variable in coded:
        responses = variable.responses(rng.permutation(codes)[:_MOST_PROFILED, variable.place])
        axis = svd(responses - responses.mean(axis=0), full_matrices=False).Vh[0]
        axis /= np.copysign(max((responses @ axis).std(), 1e-12), axis.sum())
        variables.append(replace(variable, axis=np.append(axis, -np.mean(responses @ axis))))
    model = Coarsening(variables, None, target)
    start = Perceptron.drawn([len(groups), 16, 1], rng)
    (head,), new_error = _train([[start]], model.transform(groups), standard, held, rng)
    # Where the responses cross, as in sin(a + b), one component of them loses what the code had.
    if new_error > 1.1 * error + 0.005:
        return Coarsening(coded, coded[0].head, target)
    return replace(model, mechanism=head)


def _clusters(responses: Array, count: int, rng: Generator) -> Array:
    count = min(count, len(np.unique(responses.round(5), axis=0)))
    return KMeans(count, n_init=3, random_state=rng.integers(2**31)).fit(responses).cluster_centers_


def _fewest_states(
    variable: _MacroVariable, seen: Array, held: Array, y: Array, rng: Generator
) -> Array:
    """The centres of the fewest clusters that predict `y` nearly as well as the network does.

    `seen` has codes of this group, and `held` those of all groups in the rows of `y`. A cluster
    stands in for its members through the code of the member nearest its centre.
    """
    responses = variable.responses(seen)
    tested = variable.responses(held[:, variable.place])
    full = ((variable.head(held) - y) ** 2).sum(axis=1)
    for count in range(1, _MOST_STATES + 1):
        centres = _clusters(responses, count, rng)
        stand_ins = seen[vq(centres, responses)[0]][vq(tested, centres)[0]]
        lost = ((variable.response(stand_ins, held) - y) ** 2).sum(axis=1) - full
        if count == 1:
            gain = lost.mean()
        if lost.mean() <= max(0.03 * gain, 2 * stats.sem(lost)):
            break
    return centres


def _discrete(
    counts: Sequence[int | None], groups: list[Array], y: Array, rng: Generator, starts: int = 1
) -> Coarsening:
    """States are numbered in order of the target's mean."""
    # The means of these indicators are the target's whole distribution, so its variance counts too.
    levels = np.unique(y)
    is_discrete = len(levels) <= MOST_LEVELS
    target = y[:, None]
    indicators = target == levels if is_discrete else target <= np.quantile(y, np.arange(1, 8) / 8)
    indicators = (indicators - indicators.mean(axis=0)) / max(indicators.std(axis=0).max(), 1e-6)
    held = _held_rows(len(y), rng)
    coded, codes, _ = _encoded(groups, indicators, 3, held, rng, starts)
    variables = []
    sizes = []
    for variable, columns, count in zip(coded, groups, counts, strict=True):
        seen = rng.permutation(codes[~held])[:_MOST_PROFILED, variable.place]
        if count:
            centres = _clusters(variable.responses(seen), count, rng)
        else:
            centres = _fewest_states(variable, seen, codes[held], indicators[held], rng)
        means = cell_means(replace(variable, centres=centres)(columns)[:, None], [len(centres)], y)
        variables.append(replace(variable, centres=centres[means.argsort()]))
        sizes.append(len(centres))
    model = Coarsening(variables, None, Scaling.of(target))
    return replace(model, mechanism=cell_means(model.transform(groups), sizes, y))


def _falls_short(errors: Array, better: Array) -> bool:
    """Whether squared errors, as shares of the variance, are surely and notably beyond others."""
    gain = errors - better
    return bool(gain.mean() > max(3 * stats.sem(gain), 0.1 * errors.mean(), 0.005))


def nonlinear_share(causes: list[Array], effect: Array) -> float:
    """The share of an effect's variance that nonlinear terms add to a line; 0 unless it matters.

    Each intervention keeps its own mean, so that a hidden common cause does not count.
    """
    rows = default_rng(0).permutation(len(effect))[:20_000]
    if len(rows) < _FEWEST_ROWS or not varies(effect):
        return 0.0
    x = standardise(np.vstack(causes)[rows])
    y = standardise(effect[rows, None])[:, 0]
    bounded = x.clip(-4, 4)
    terms = [bounded**2]
    if x.shape[1] <= 12:
        first, second = np.triu_indices(x.shape[1])
        terms = [bounded[:, first] * bounded[:, second], bounded**3, abs(bounded)]
    line = np.c_[np.eye(len(causes)).repeat(list(map(len, causes)), axis=0)[rows], x]
    straight, curved = (
        (cross_val_predict(Ridge(1e-6), design, y, cv=2) - y) ** 2
        for design in (line, np.hstack([line, *terms]))
    )
    return np.mean(straight - curved) if _falls_short(straight, curved) else 0.0


def _read_states(states: StateCounts, titles: list[str]) -> list[int | None]:
    given = states if isinstance(states, Mapping) else dict.fromkeys(titles, states)
    check_known(given, titles, "There is no group")
    counts = [None if given.get(t) is None else check_count("states", given[t]) for t in titles]
    cells = math.prod(count or _MOST_STATES for count in counts)
    check_limit(
        "The states could make",
        cells,
        "combinations",
        _MOST_CELLS,
        "Give fewer groups, or fewer states.",
    )
    return counts


def _pooled(parts: Parts, names: list[str]) -> tuple[list[Array], Array]:
    *groups, target = map(np.vstack, zip(*map(parts.__getitem__, names), strict=True))
    return groups, target[:, 0]


def _held_errors(
    fit: Callable[..., Coarsening], groups: list[Array], y: Array, rng: Generator
) -> list[Array]:
    """Relative squared errors on held rows: by macro variables, weighted sums and a network."""
    held = _held_rows(len(y), rng)
    x = np.hstack(groups)
    x = Scaling.of(x)(x)
    target = Scaling.of(y[:, None])
    start = Perceptron.drawn([x.shape[1], 32, 16, 1], rng)
    seen = ~held
    inner = _held_rows(seen.sum(), rng)
    (network,), _ = _train([[start]], x[seen], target(y[seen, None]), inner, rng)
    predictions = (
        fit([g[seen] for g in groups], y[seen], rng).predict([g[held] for g in groups]),
        RidgeCV(np.logspace(-3, 5, 9)).fit(x[seen], y[seen]).predict(x[held]),
        target.undone(network(x[held])[:, 0]),
    )
    return [(predicted - y[held]) ** 2 / y[held].var() for predicted in predictions]


def learn_nonlinear(
    parts: Parts,
    groups: Groups,
    aside: list[str] | None,
    form: str,
    states: StateCounts,
    rng: Generator,
) -> NonlinearMacroFit:
    """The last group is the target. `aside` is None to hold each intervention out in turn."""
    *titles, title = groups
    if groups[title][1:]:
        raise InputError(f"The {form} form needs one column as its effect. Name it with target.")
    fit = partial(_discrete, _read_states(states, titles)) if form == "discrete" else _continuous
    names = [name for name in parts if name not in (aside or ())]
    rows = sum(len(parts[name][0]) for name in names)
    if rows < _FEWEST_ROWS:
        raise InputError(
            f"There are {rows} rows to fit, and the {form} form needs {_FEWEST_ROWS}. Record more."
        )
    causes, y = _pooled(parts, names)
    for key, columns in zip(groups, [*causes, y], strict=True):
        if not varies(columns).any():
            raise InputError(f"{key!r} never changes, so no effect can be seen. Leave it out.")
    folds = [names[k::_FOLDS] for k in range(min(len(names), _FOLDS))]
    if aside is not None or not names[1:]:
        folds = []
    counts = {}
    with progress("Learning", len(folds) + 1) as advance:
        model = fit(causes, y, rng, starts=2)
        if form == "discrete":  # every later fit has as many states
            counts = dict(zip(titles, model.mechanism.shape, strict=True))
            fit = partial(_discrete, model.mechanism.shape)
        errors = _held_errors(fit, causes, y, rng)
        unseen_by = dict.fromkeys(aside or (), model)
        advance()
        for fold in folds:
            rest_causes, rest_y = _pooled(parts, [name for name in names if name not in fold])
            if len(rest_y) >= _FEWEST_ROWS / 2 and varies(rest_y):
                unseen_by |= dict.fromkeys(fold, fit(rest_causes, rest_y, rng))
            advance()
    targets = [part[-1][:, 0] for part in parts.values()]
    predictions = [
        Prediction.of(name, title, unseen_by[name].predict(x).mean(), observed.mean(), targets)
        for name, (*x, observed) in parts.items()
        if name in unseen_by
    ]
    explained = dict(
        zip([form, "linear", "unrestricted"], 1 - np.mean(errors, axis=1), strict=True)
    )
    best = min(errors, key=np.mean)
    faults = missed(
        predictions,
        "That intervention may lie beyond the others or act on the target, or a column may share a "
        "hidden cause with the target.",
    )
    notes = []
    if _falls_short(errors[0], best):
        fix = "Ask for more states, or the nonlinear form" if counts else "Split a group"
        faults.append(
            f"These variables explain {explained[form]:.1%} of the target's variance, and the "
            f"columns themselves {1 - best.mean():.1%}: one variable a group is too coarse. {fix}."
        )
    elif explained[form] < 0.02:
        notes.append(
            "No effect on the target's mean was found, so these variables may mean nothing."
        )
    if not predictions:
        notes.append(
            "No intervention was held out, so this is only a regression. It is causal if the "
            "columns were set at random."
        )
    return NonlinearMacroFit(
        held_out=tuple(predictions),
        notes=(*faults, *notes),
        adequate=not faults,
        form=form,
        groups={key: groups[key] for key in titles},
        target=groups[title][0],
        states=counts,
        explained=explained,
        linear_adequate=not _falls_short(errors[1], best),
        _model=model,
        _causes=causes,
        _target=y,
        _first=len(parts[names[0]][0]),
    )
