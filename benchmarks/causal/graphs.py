"""Random sparse causal systems, with their data."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, special, stats

NOISES = {
    "laplace": lambda rng, n: rng.laplace(size=n),
    "uniform": lambda rng, n: rng.uniform(-1, 1, n),
    "exponential": lambda rng, n: rng.exponential(size=n),
    "student": lambda rng, n: rng.standard_t(3, n),
    "gaussian": lambda rng, n: rng.normal(size=n),
}


def draw_graph(seed, d, n, parents=1.5, noise="mixed", spread=(0.5, 1.5)):
    """The effects, as [effect, cause], and the rows. `parents` is the mean for a variable."""
    rng = np.random.default_rng(seed)
    present = np.tril(rng.random((d, d)) < 2 * parents / (d - 1), -1)
    effects = present * rng.uniform(0.5, 1.5, (d, d)) * rng.choice([-1, 1], (d, d))
    effects = effects[np.ix_(*[rng.permutation(d)] * 2)]
    kinds = rng.choice(list(NOISES)[:4], d) if noise == "mixed" else [noise] * d
    shocks = np.column_stack([NOISES[kind](rng, n) for kind in kinds])
    shocks *= rng.uniform(*spread, d) / shocks.std(axis=0)
    return effects, np.linalg.solve(np.eye(d) - effects, shocks.T).T


def wrong_edges(found, truth):
    """How many are extra, missing and reversed."""
    found, truth = found != 0, truth != 0
    kinds = found & ~truth & ~truth.T, truth & ~found & ~found.T, found & truth.T & ~truth
    return tuple(int(kind.sum()) for kind in kinds)


KINDS = ("linear", "gaussian", "curved", "spread", "hidden", "measured", "lagged", "intervened")


class System(NamedTuple):
    data: pd.DataFrame
    edges: set  # of (cause, effect)
    arguments: dict  # by= and targets=, where there are conditions


def _system(values, weights, target, rng):
    """Columns in a random order. weights[i, j] is the effect of i on j."""
    order = rng.permutation(len(weights))
    names = [f"x{k}" for k in np.argsort(order)]
    data = pd.DataFrame(values, columns=names).iloc[:, order]
    edges = {(names[i], names[j]) for i, j in np.argwhere(weights)}
    if (target < 0).all():
        return System(data, edges, {})
    data["condition"] = np.array([*names, "none"])[target]
    targets = {names[k]: [names[k]] for k in np.unique(target[target >= 0])}
    return System(data, edges, {"by": "condition", "targets": targets})


def _weights(rng, d):
    weights = rng.uniform(0.5, 1, (d, d)) * rng.choice([-1, 1], (d, d))
    return np.triu(weights * (rng.random((d, d)) < 2.4 / d), 1)


def draw_system(seed, kind="linear", d=6, n=1000):
    """One of `KINDS`, of which only "linear" meets LiNGAM's assumptions.

    "curved" has saturating effects, "spread" noise that grows with the causes, "hidden" two
    unmeasured common causes, "measured" 30% measurement error, "lagged" effects that take a row
    to arrive, and "intervened" Gaussian noise with half of the variables set in turn.
    """
    rng = np.random.default_rng(seed)
    weights, target = _weights(rng, d), np.full(n, -1)
    if kind == "intervened":
        target = np.repeat([-1, *rng.permutation(d)[: d // 2]], n)
    gaussian, size = kind in ("gaussian", "curved", "spread", "intervened"), (len(target), d)
    x = rng.normal(size=size) if gaussian else rng.laplace(scale=0.5**0.5, size=size)
    x *= rng.uniform(0.7, 1.3, d)
    for _ in range(2 * (kind == "hidden")):
        x[:, rng.permutation(d)[:2]] += rng.laplace(size=(n, 1)) * rng.uniform(0.5, 1, 2)
    for t in range(1, n if kind == "lagged" else 0):
        x[t] += 0.5 * x[t - 1] + 0.6 * x[t - 1] @ weights
    for j in range(0 if kind == "lagged" else d):
        drive = (2 * np.tanh(x / 2) if kind == "curved" else x) @ weights[:, j]
        x[:, j] = drive + x[:, j] * (np.sqrt(1 + 0.2 * drive**2) if kind == "spread" else 1)
        x[target == j, j] = rng.normal(2, 1, (target == j).sum())
    if kind == "measured":
        x = x + 0.3 * x.std(axis=0) * rng.normal(size=size)
    return _system((x - x.mean(axis=0)) / x.std(axis=0), weights, target, rng)


VARIATIONS = (
    "uniform", "skewed", "wavy", "products", "log-normal", "counts", "mixed", "clipped", "missing",
    "sorted", "batches", "slow", "soft", "unknown", "off-target", "gaussian-hidden",
)  # fmt: skip


def draw_variation(seed, kind, d=6, n=1000):
    """One of `VARIATIONS`: systems that are just off those of `draw_system`."""
    rng = np.random.default_rng([seed, 1])
    weights, target = _weights(rng, d), np.full(n, -1)
    if kind in ("soft", "unknown", "off-target"):
        target = np.repeat([-1, *rng.permutation(d)[: d // 2]], n)
    law = {"uniform": "uniform", "products": "uniform", "skewed": "exponential"}.get(kind)
    law = law or ("laplace" if kind in ("missing", "sorted", "batches", "slow") else "gaussian")
    x = np.column_stack([NOISES[law](rng, len(target)) for _ in range(d)])
    x *= rng.uniform(0.7, 1.3, d) / x.std(axis=0)
    if kind == "batches":
        x += np.repeat(rng.normal(0, 0.7, (10, d)), n // 10, axis=0)
    if kind == "off-target":
        x += rng.normal(0, 0.5, (d + 1, d))[target]
    for _ in range(2 * (kind == "gaussian-hidden")):
        x[:, rng.permutation(d)[:2]] += rng.normal(size=(n, 1)) * rng.uniform(0.7, 1.4, 2)
    if kind == "slow":  # each variable remembers itself, and effects are instantaneous
        x = signal.lfilter([0.7], [1, -0.4, -0.3], x, axis=0)
    for j in range(d):
        drive, causes = x @ weights[:, j], np.flatnonzero(weights[:, j])
        if kind == "wavy":
            drive = 2 * np.sin(x * rng.uniform(0.7, 1.5, d) + rng.uniform(0, 6, d)) @ weights[:, j]
        if kind == "products" and len(causes) > 1:
            drive = drive + 0.5 * np.prod(stats.zscore(x[:, causes[:2]]), axis=1)
        x[:, j] += drive
        if kind == "counts":  # kept as the logarithm, which is what drives the others
            x[:, j] = np.log1p(
                rng.poisson(np.exp(1.5 + 0.6 * (x[:, j] - 1.5 * weights[:, j].sum())))
            )
        if kind == "mixed" and j % 2:
            x[:, j] = 2 * (x[:, j] > 0) - 1
        set_ = target == j
        x[set_, j] = 0.4 * drive[set_] * (kind == "soft") + rng.normal(1.5, 1, set_.sum())
    if kind in ("log-normal", "counts"):
        x = np.exp(0.7 * x) if kind == "log-normal" else np.expm1(x).round()
    if kind == "clipped":
        x = np.minimum(x, np.quantile(x, 0.93, axis=0)).round(1)
    if kind == "missing":
        x[rng.random(x.shape) < 0.07] = np.nan
    if kind == "sorted":
        x = x[np.argsort(x[:, rng.integers(d)])]
    found = _system(x, weights, target, rng)
    return found._replace(arguments={"by": "condition"}) if kind == "unknown" else found


def draw_device(seed, n=5000):
    """Six dials and eight sensors, far from every model: the sensors saturate, their gains depend
    on a dial and flicker in pairs, some effects are faint, and all readings are whole numbers."""
    rng = np.random.default_rng([seed, 2])
    dials, weights = rng.integers(0, 60, (n, 6)), np.zeros((14, 14))
    sensors = []
    for k in range(6, 14):
        if k % 2 == 0:
            flicker = rng.normal(size=n)
        *causes, gain = rng.choice(6, 4, replace=False)
        weights[causes, k] = rng.choice([0.03, 0.5, 1.0], 3) * rng.uniform(0.5, 1, 3)
        weights[gain, k] = rng.random() < 0.4
        level = (5 + dials[:, causes] @ weights[causes, k]) * np.cos(
            weights[gain, k] * dials[:, gain] / 70
        )
        level = 200 * np.tanh(level / 200) * (1 + 0.02 * flicker + 0.03 * rng.normal(size=n))
        sensors.append((10 * level + 3 * rng.standard_t(5, n)).round())
    return _system(np.column_stack([dials, *sensors]), weights, np.full(n, -1), rng)


def draw_assay(seed, levels=None, d=8, n=600):
    """Concentrations in cells under four drugs, far from every model: effects saturate, a hidden
    size scales all readings, drugs act in part and on the side, and readings have error and a
    floor. With `levels`, each column is cut into so many equal shares."""
    rng = np.random.default_rng([seed, 3])
    weights, target = _weights(rng, d), np.repeat([-1, -1, *rng.permutation(d)[:4]], n)
    x = np.column_stack([NOISES[rng.choice(["gaussian", "laplace"])](rng, 6 * n) for _ in range(d)])
    x += np.repeat(rng.normal(0, 1, (6, d)) * (rng.random((6, d)) < 0.3), n, axis=0)
    for j in range(d):
        drive, set_ = 3 * np.tanh(x / 3) @ weights[:, j], target == j
        x[:, j] += drive * np.where(set_, rng.choice([0, 0.5]), 1) + set_ * rng.choice([-2, 2])
    x = stats.zscore(x) + rng.uniform(0.1, 0.5, d) * rng.standard_t(5, x.shape)
    x += rng.uniform(0, 0.4, d) * rng.normal(size=(len(x), 1))
    x = np.maximum(np.exp(x) + 0.05 * rng.normal(size=x.shape), 0.1)
    if levels:
        x = np.ceil(stats.rankdata(x, axis=0) * levels / len(x))
    return _system(x, weights, target, rng)


EFFECTS = ("linear", "nonlinear", "mediated", "none")
TIERS = [["a", "b", "c"], ["treatment"], ["mediator"], ["outcome"], ["after"]]


def draw_treated(seed, kind="linear", n=1000):
    """A table in the order of `TIERS`, and the true mean effect of the treatment on the outcome."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n))
    push, base = a - 0.5 * b, a + b
    if kind == "nonlinear":
        push, base = abs(a) + 0.5 * b - 0.8, a**2 + np.sin(2 * b)
    treatment = (rng.random(n) < special.expit(push)).astype(int)
    direct, carried = {"mediated": (0.2, 0.8), "none": (0, 0)}.get(kind, (1, 0))
    mediator = treatment + 0.5 * c + rng.normal(size=n)
    outcome = base + direct * treatment + carried * mediator + rng.normal(size=n)
    after = outcome + treatment + rng.normal(size=n)
    names = [name for tier in TIERS for name in tier]
    columns = a, b, c, treatment, mediator, outcome, after
    return pd.DataFrame(dict(zip(names, columns, strict=True))), direct + carried


def errors(found, truth):
    """Of sets of (cause, effect): how many are right, missing, extra and reversed."""
    turned = {edge[::-1] for edge in truth}
    missing = {edge for edge in truth if edge not in found and edge[::-1] not in found}
    return (
        len(found & truth),
        len(missing),
        len(found - truth - turned),
        len(found & turned - truth),
    )


def pairs_of(edges):
    return {(edge.cause, edge.effect) for edge in edges}
