"""Redraw the experiments of Gresele et al. (2021): python -m benchmarks.separate.ima_figures"""

import warnings
from itertools import product

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import hsv_to_rgb
from scipy.optimize import linear_sum_assignment
from scipy.stats import ortho_group, rankdata

import headwater as hw
from benchmarks.common import FIGURES, PLAIN_AXES, chosen, matched
from headwater.datasets import darmois, moebius, rotated_gaussian
from headwater.measure import ima_contrast
from headwater.nets import flows
from headwater.nets.layers import Fixed
from headwater.nets.training import Plan, Rows, train
from headwater.separate._flows.fitting import FREE_FORM

SEEDS = range(3)
COLOURS = {"Darmois": "#b3431e", "true mixing": "#1f6fb2", "linear ICA": "#777777"}
SOLUTIONS = list(COLOURS)
COLOURS |= {"IMA": "#1f6fb2", "strength 0": "#b3431e", "strength 1": "#1f6fb2"}
STRETCHES = (1, 1.3, 1.7, 2.5, 5)


def contrasts(x, seed, truth=0.0):
    wrong, linear = darmois(x, random_state=seed), hw.ICA(random_state=seed).fit(x)
    ours = ima_contrast(wrong.mixing, wrong.sources[:200]).value
    return ours, truth, ima_contrast(linear, linear.transform(x[:2])).value


def network_contrasts(layers, seed):
    rng = np.random.default_rng(seed)
    turns, s = ortho_group.rvs(5, layers + 1, rng), rng.uniform(-1, 1, (10_000, 5))

    def mixing(v):
        for turn in turns[:layers]:
            v = jnp.tanh(v @ turn) + 0.1 * v @ turn
        return v @ turns[layers]

    return contrasts(np.asarray(mixing(s)), seed, ima_contrast(mixing, s).value)


def strips(axes, places, values, names, **labels):
    """`values` is (places, seeds, names)."""
    for k, name in enumerate(names):
        own, at = np.array(values)[..., k], np.arange(len(places)) + 0.08 * (k - len(names) // 2)
        axes.plot(at, np.median(own, axis=1), color=COLOURS[name], label=name)
        axes.plot(at, own, ".", color=COLOURS[name])
    axes.set_xticks(range(len(places)), places)
    axes.set(**labels)


def by_angle(axes):
    rng, pole = np.random.default_rng(0), np.array([1.3, 0.2])
    s = rng.uniform(size=(10_000, 2))

    def mixing(v):
        return (v - pole) / ((v - pole) ** 2).sum(axis=-1, keepdims=True)

    wrong, angles = darmois(mixing(s), random_state=0), np.linspace(0, 180, 13)
    for name, f in (("true mixing", mixing), ("Darmois", wrong.mixing)):
        turned = (rotated_gaussian(s[:300], angle) for angle in np.radians(angles))
        values = [ima_contrast(lambda v, f=f, t=t: f(t.mixing(v)), t.sources).value for t in turned]
        axes.plot(angles, values, color=COLOURS[name])
    linear = ima_contrast(hw.ICA(random_state=0).fit(mixing(s)), s[:2]).value
    axes.axhline(linear, color=COLOURS["linear ICA"])
    axes.set(title="After a Gaussian rotation", xlabel="degrees", xticks=range(0, 181, 45))


def spurious():
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    sizes, depths = (2, 3, 5, 10), (1, 2, 3, 4)
    values = [[contrasts(moebius(d, random_state=k).observed, k) for k in SEEDS] for d in sizes]
    strips(
        left,
        sizes,
        values,
        SOLUTIONS,
        title="Möbius mixing",
        xlabel="sources",
        ylabel="IMA contrast",
    )
    values = [[network_contrasts(depth, k) for k in SEEDS] for depth in depths]
    strips(middle, depths, values, SOLUTIONS, title="Network mixing of 5 sources", xlabel="layers")
    by_angle(right)
    left.legend(frameon=False)
    figure.savefig(FIGURES / "spurious.png", dpi=90)


def upright(found, truth):
    """In the true sources' order and sign, by rank."""
    found = rankdata(found, axis=0) - len(found) / 2
    table = np.corrcoef(truth.T, found.T)[:2, 2:]
    pairs = linear_sum_assignment(-np.abs(table))
    return found[:, pairs[1]] * np.sign(table[pairs])


def strength():
    models = {"linear ICA": hw.ICA()}
    models |= {f"strength {x:g}": hw.IMA(strength=x, mixing="flow") for x in (0, 0.5, 1)}
    figure = plt.figure(figsize=(11, 5), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(2.1, 2.9))
    scores = np.empty((2, len(models), len(SEEDS), 1))
    for seed in SEEDS:
        truth, x, _ = hw.datasets.curvilinear(2, random_state=seed)
        pictures = {"true sources": truth, "observed": x}
        for k, (name, model) in enumerate(models.items()):
            found = model.set_params(random_state=seed).fit_transform(x)
            contrast = ima_contrast(model, found[:2000]).value
            scores[:, k, seed, 0] = matched(found, truth, rank=True).mean(), contrast
            pictures[name] = upright(found, truth)
    a, b = (truth - 0.5).T
    hsv = np.column_stack([np.arctan2(a, b) / (2 * np.pi) % 1, np.hypot(a, b) * 1.41, 0.9 + 0 * a])
    for axes, (name, points) in zip(top.subplots(1, 6), pictures.items(), strict=True):
        axes.scatter(*points.T, c=hsv_to_rgb(hsv), s=2, linewidths=0)
        axes.set(title=name, xticks=[], yticks=[], box_aspect=1)
    for axes, values, title in zip(
        bottom.subplots(1, 2), scores, ("MCC", "IMA contrast"), strict=True
    ):
        axes.plot(range(len(models)), values[..., 0], "o", color=COLOURS["true mixing"], alpha=0.6)
        axes.set_xticks(range(len(models)), models)
        axes.set(title=f"{title}, {len(SEEDS)} draws", xlim=(-0.5, 3.5))
    figure.savefig(FIGURES / "strength.png", dpi=90)


def _score(model, x, truth):
    found = model.fit_transform(x)
    return matched(found, truth, rank=True).mean()


def departure(axes):
    """Möbius mixing followed by a stretch that keeps volume, as in Reizinger et al. (2022)."""
    models = {"linear ICA": hw.ICA(), "IMA": hw.IMA(mixing="flow", n_init=4, max_iter=2000)}
    found = np.empty((len(STRETCHES), len(SEEDS), 1 + len(models)))
    for (k, stretch), seed in product(enumerate(STRETCHES), SEEDS):
        rng = np.random.default_rng(seed)
        truth, pole = rng.uniform(-0.5, 0.5, (6000, 3)), np.array([0.9, 0.2, -0.1])
        linear = ortho_group.rvs(3, random_state=rng) * stretch ** np.array([-0.5, 0, 0.5])

        def mixing(v, pole=pole, linear=linear):
            return (v - pole) / ((v - pole) ** 2).sum(axis=-1, keepdims=True) @ linear

        fits = [
            _score(m.set_params(random_state=seed), mixing(truth), truth) for m in models.values()
        ]
        found[k, seed] = ima_contrast(mixing, truth[:1000]).value, *fits
    print(np.median(found, axis=1).round(3))
    for k, name in enumerate(models, 1):
        axes.plot(found[..., 0], found[..., k], ".", color=COLOURS[name])
        axes.plot(*np.median(found[..., [0, k]], axis=1).T, color=COLOURS[name], label=name)
    axes.set(
        title="As mixing departs from IMA", xlabel="the true mixing's IMA contrast", ylabel="MCC"
    )
    axes.legend(frameon=False)


def from_cold(x, strength, rng):
    """One flow that starts as a random rotation: no linear ICA, no conformal fit, no restarts."""
    x, d = (x - x.mean(axis=0)) / x.std(axis=0).mean(), x.shape[1]
    params = FREE_FORM.init(d, rng)
    params["flow"][1] = Fixed.of(ortho_group.rvs(d, random_state=rng), np.zeros(d))
    rows = Rows.split(lambda numbers: {"x": x[numbers].T}, np.arange(len(x)), rng)
    trained = train(FREE_FORM, params, rows, Plan(4000, 0.015, strength, ("bend",)), rng)
    return flows.forward(FREE_FORM.flow, trained.params["flow"], x), trained.penalties.mean()


def cold_starts(panels):
    sizes, names = (2, 5), ("strength 0", "strength 1")
    found = np.empty((2, len(sizes), 8, len(names)))
    for k, seed, strength in np.ndindex(found.shape[1:]):
        truth, x, _ = moebius(sizes[k], random_state=seed)
        sources, contrast = from_cold(x, float(strength), np.random.default_rng(seed))
        found[:, k, seed, strength] = matched(sources, truth, rank=True).mean(), contrast
    print(np.median(found, axis=2).round(3))
    for axes, values, label in zip(panels, found, ("MCC", "fitted IMA contrast"), strict=True):
        strips(
            axes, sizes, values, names, title="From a cold start", xlabel="sources", ylabel=label
        )
    panels[1].legend(frameon=False)


def assumptions():
    figure, (left, *rest) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
    departure(left)
    cold_starts(rest)
    figure.savefig(FIGURES / "ima-limits.png", dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore", hw.HeadwaterWarning)
    plt.rcParams.update(PLAIN_AXES)
    figures = {"spurious": spurious, "strength": strength, "limits": assumptions}
    for name in chosen(figures):
        figures[name]()
