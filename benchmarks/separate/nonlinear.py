"""Accuracy and time of the nonlinear estimators.

python -m benchmarks.separate.nonlinear [WORD...]
"""

import warnings
from functools import partial

import jax
import numpy as np
from sklearn.decomposition import FastICA

import headwater as hw
from benchmarks.common import chosen, matched, seeds, speech, timed
from headwater import datasets

MOEBIUS = {
    f"moebius d={d}{' near pole' * near}": partial(datasets.moebius, d, near_pole=near)
    for d in (2, 5, 10)
    for near in (False, True)
}
CASES = {
    **{f"{k}, conformal": (p, partial(hw.IMA, mixing="conformal")) for k, p in MOEBIUS.items()},
    **{f"curvilinear d={d}": (partial(datasets.curvilinear, d), hw.IMA) for d in (2, 3)},
    "distorted speech": (partial(speech, distorted=True), hw.PostNonlinearICA),
    **{
        f"{problem.__name__}, {objective}": (problem, partial(kind, objective=objective))
        for problem, kind in (
            (datasets.segments, hw.AuxiliaryICA),
            (datasets.autocorrelated, hw.TemporalICA),
        )
        for objective in ("likelihood", "contrastive")
    },
    **{f"{k}, selected": (p, hw.IMA) for k, p in MOEBIUS.items()},
}


def run(name):
    problem, estimator = CASES[name]
    jax.clear_caches()  # so that the first fit compiles
    scores, baselines, times = [], [], []
    for seed in seeds(5):
        truth, x, u = problem(random_state=seed)
        seconds, model = timed(estimator(random_state=seed).fit, x, u)
        by_rank = not name.startswith("segments")
        scores.append(matched(model.transform(x), truth, rank=by_rank).mean())
        linear = FastICA(random_state=seed).fit_transform(x)
        baselines.append(matched(linear, truth, rank=by_rank).mean())
        times.append(seconds)
    print(
        f"{name:36} FastICA {np.median(baselines):.2f}  median {np.median(scores):.4f}  "
        f"worst {min(scores):.4f}  first fit {times[0]:.0f} s  later {np.median(times[1:]):.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")
    for name in chosen(CASES):
        run(name)
