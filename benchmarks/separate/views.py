"""Multi-view accuracy and speed: python -m benchmarks.separate.views [WORD...]"""

import warnings
from functools import partial

import jax
import numpy as np
from scipy.stats import rankdata

import headwater as hw
from benchmarks.common import chosen, matched, seeds, timed
from headwater import datasets

PAIRS = {
    **{
        f"two views, {'both' if noisy else 'one'} noisy, {objective}": (
            partial(datasets.two_views, both_noisy=noisy),
            objective,
        )
        for objective in ("likelihood", "contrastive")
        for noisy in (False, True)
    },
    "two views, d=10": (partial(datasets.two_views, 10), "likelihood"),
}
CROWDS = {f"eight views, {k} layers": partial(datasets.many_views, layers=k) for k in (2, 3)}


def aligned(found, corrupted):
    """The worse view's mean Spearman correlation, with components matched in the first view."""
    d = found[0].shape[1]
    tables = [
        np.abs(np.corrcoef(rankdata(y, axis=0).T, rankdata(c, axis=0).T)[:d, d:])
        for y, c in zip(found, corrupted, strict=True)
    ]
    return min(table[np.arange(d), tables[0].argmax(axis=1)].mean() for table in tables)


def five_fits(name, problem, objective, score):
    jax.clear_caches()  # so that the first fit compiles
    scores, times = [], []
    for seed in seeds(5):
        drawn = problem(random_state=seed)
        seconds, model = timed(
            hw.MultiViewICA(objective=objective, random_state=seed).fit, drawn.views
        )
        scores.append(score(model, drawn))
        times.append(seconds)
    print(
        f"{name:36} median {np.median(scores):.4f}  worst {min(scores):.4f}  "
        f"first fit {times[0]:.0f} s  later {np.median(times[1:]):.0f} s",
        flush=True,
    )


def against_the_true_mean(model, drawn):
    ours, best = model.shared_response(drawn.views), np.mean(drawn.corrupted, axis=0)
    return matched(ours, drawn.sources).mean() - matched(best, drawn.sources).mean()


def linear():
    from multiviewica import multiviewica

    rows = []
    for seed in (0, *range(5)):  # the first is a warm-up
        truth, _, views = datasets.many_views(10, 15, 1000, noise=1.0, layers=1, random_state=seed)
        ours, model = timed(hw.MultiViewICA(mixing="linear", random_state=seed).fit, views)
        theirs, result = timed(
            multiviewica, np.stack([view.T for view in views]), random_state=seed
        )
        scores = (matched(s, truth).mean() for s in (model.shared_response(views), result[2].T))
        rows.append([*scores, ours, theirs, theirs / ours])
    print(np.round(rows[1:], 4))
    print(
        "Pearson {:.4f} against {:.4f}; {:.2f} s against {:.2f} s; ratio {:.1f}".format(
            *np.median(rows[1:], axis=0)
        )
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*too few to trust")
    for name in chosen(["linear", *PAIRS, *CROWDS]):
        if name in PAIRS:
            five_fits(name, *PAIRS[name], lambda m, p: aligned(m.transform(p.views), p.corrupted))
        elif name in CROWDS:
            five_fits(name, CROWDS[name], "likelihood", against_the_true_mean)
        else:
            linear()
