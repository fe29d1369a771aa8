"""Fit the audit's calibration, or test the audit on problems whose sources are known.

python -m benchmarks.separate.calibration fit
python -m benchmarks.separate.calibration [WORD...]

The fit writes src/headwater/trust/calibration.json. It uses the development families with seeds
from 0, and the test uses every family with seeds from 1,000. If the environment's MEASUREMENTS
names a folder, each problem's measurements are kept there and not taken again.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

import headwater as hw
from benchmarks.common import FIGURES, PLAIN_AXES, ROOT, chosen, seeds
from benchmarks.separate import grammar, scenes
from benchmarks.separate.trained import TRAINED
from headwater.core.arrays import cross_correlation
from headwater.core.errors import silenced
from headwater.core.stats.marginals import ranked
from headwater.trust import examine

FIRST_TEST_SEED = 1000
WRONG = 0.9  # a component's best correlation with a true source is under this
RIGHT = 0.97  # or over this
# Understating a component's impurity costs so many times as much as overstating it, which makes the
# limit a regression for a high quantile.
CAUTION = 100
# In the limit a sign weighs at least as much as in the estimate, and these at least so much. They
# are themselves shares of a component. The room is a bound for Gaussian noise, and an extra source
# or heavy-tailed noise can be half as large again. A faint impurity may not show at all.
LEAST_WEIGHTS = {
    "mixing": {"room for noise": 1.5, "instability": 1, "delayed": 1, "constant": 0.01}
}


class Family(NamedTuple):
    draw: Callable  # from a seed to the true sources, the data, and perhaps an auxiliary variable
    estimator: Callable  # from the number of true sources to a model
    draws: int  # for the fit; the test takes half as many
    held_out: bool


def instantaneous(name, draw, held_out):
    def estimator(count):
        if "views" in name:
            return hw.MultiViewICA(mixing="linear")
        return hw.SOBI(count) if "SOBI" in name else hw.ICA(count if "spare" in name else None)

    slow = any(word in name for word in ("talkers", "music", "delays", "clean"))
    draws = 8 if "echoes" in name or "views" in name else 30 if slow else 80
    return Family(lambda seed: draw(np.random.default_rng(seed)), estimator, draws, held_out)


def in_a_room(draw, held_out):
    return Family(draw, hw.ConvolutiveICA, 4, held_out)


FAMILIES = {
    **{name: instantaneous(name, draw, False) for name, draw in grammar.DEVELOPMENT.items()},
    **{name: instantaneous(name, draw, True) for name, draw in grammar.HELD_OUT.items()},
    **{
        f"rooms: {k}": in_a_room(draw, False)
        for k, draw in (scenes.STANDARD | scenes.HARDER).items()
    },
    **{f"rooms: {k}": in_a_room(draw, True) for k, draw in scenes.HELD_OUT.items()},
    **{f"rooms: {k}": in_a_room(draw, True) for k, draw in scenes.TOO_FEW.items()},
    **{f"trained: {k}": Family(*case, 2, True) for k, case in TRAINED.items()},
}


def measure(name, seed, splits):
    """A row for each component: its true purity, its signs, and what the audit said."""
    family = FAMILIES[name]
    truth, x, *u = family.draw(seed)
    with silenced():
        model = family.estimator(truth.shape[1])
        if "random_state" in model.get_params():
            model.set_params(random_state=seed)
        model.fit(x, *u)
        examination = examine(model, x, *u)
        result, evidence = examination.conclude(splits), examination.evidence
        sources = model.shared_response(x) if isinstance(x, list) else model.transform(x)
    if evidence.case.nonlinear:
        sources, truth = ranked(sources), ranked(truth)
    findings = result.findings[: evidence.count]
    return pd.DataFrame(
        {
            "family": name,
            "seed": seed,
            "table": evidence.table,
            "truth": np.abs(cross_correlation(sources, truth)).max(axis=1)[: evidence.count],
            "verdict": [f.verdict for f in findings],
            "cause": [f.cause for f in findings],
            "purity": [f.purity for f in findings],
            "lower": [f.purity_lower for f in findings],
            "failed": [",".join(c.name for c in f.checks if not c.passed) for f in findings],
            **{f"sign: {sign}": values for sign, values in evidence.signs.items()},
            **{f"evidence: {sign}": evidence.signs[sign] for sign in evidence.causes},
        }
    )


def measurements(name, first_seed, draws, splits=None):
    folder, tables = os.environ.get("MEASUREMENTS"), []
    for seed in (first_seed + k for k in seeds(draws)):
        path = Path(folder or "", f"{name.replace(':', '')} {seed}.csv")
        if folder and path.exists():
            tables.append(pd.read_csv(path, keep_default_na=False))
            continue
        tables.append(measure(name, seed, splits))
        if folder:
            tables[-1].to_csv(path, index=False)
    return pd.concat(tables, ignore_index=True)


def regression(table, prefix, too_low, too_high, least=0):
    """The weights, from `least` up, that cost least by predicting too little or too much.

    The costs are for each row, and each family counts equally. It is a linear programme.
    """
    signs = table.filter(like=prefix).dropna(axis=1, how="all").fillna(0)
    share = 1 / table.groupby("family").family.transform("size")
    costs = np.r_[np.zeros(signs.shape[1]), share * too_low, share * too_high]
    slack = sparse.eye(len(table))
    matrix = sparse.hstack([sparse.csr_array(signs.to_numpy()), slack, -slack])
    least = pd.Series(least, signs.columns).fillna(0)
    weights = linprog(costs, A_eq=matrix, b_eq=1 - table.truth**2 - signs @ least).x
    return least + weights[: len(least)]


def calibrated(kind, table):
    """The weights of one table. The limit is fitted only where the audit would give one."""
    table = table[table.failed.isin(["", "purity"])]
    estimate = regression(table, "evidence: ", 1, 1, {"evidence: noise": 1})  # a share already
    table = table[table[estimate.index].fillna(0) @ estimate < 1 - WRONG**2]
    # A limit that fails should cost the same however far it fails, and tightness matters for right
    # components that could be supported. So each round discounts what the last left far off.
    least = {name.replace("evidence", "sign"): weight for name, weight in estimate.items()}
    least |= {f"sign: {name}": weight for name, weight in LEAST_WEIGHTS.get(kind, {}).items()}
    least["sign: noise"] = 0  # which the room for noise includes
    most = impurity = 1 - table.truth**2
    for _ in range(6):
        too_low = CAUTION / (1 + (impurity - most).clip(0) / 0.03)
        too_high = (table.truth > RIGHT) / (1 + (most / (1 - WRONG**2)) ** 2) + 0.01
        limit = regression(table, "sign: ", too_low, too_high, least)
        most = table[limit.index].fillna(0) @ limit
    return {
        purpose: {name.split(": ")[1]: round(weight, 3) for name, weight in weights.items()}
        for purpose, weights in (("estimate", estimate), ("limit", limit))
    }


def fit():
    names = [name for name, family in FAMILIES.items() if not family.held_out]
    # Two splits are the fewest that an audit makes, and so give its noisiest stability.
    table = pd.concat(
        [measurements(name, 0, FAMILIES[name].draws, 2) for name in names], ignore_index=True
    )
    stored = {
        "written by": "python -m benchmarks.separate.calibration fit",
        "components": table.table.value_counts().to_dict(),
        "weights": {kind: calibrated(kind, rows) for kind, rows in table.groupby("table")},
    }
    text = json.dumps(stored, indent=2)
    (ROOT / "src/headwater/trust/calibration.json").write_text(text + "\n", encoding="utf-8")
    print(text)


def summary(name, table):
    wrong, right = table[table.truth < WRONG], table[table.truth > RIGHT]
    events = [
        wrong.verdict == "supported",
        wrong.verdict == "plausible",
        right.verdict == "supported",
        right.verdict == "plausible",
        table.lower <= table.truth,
    ]
    cells = [f"{event.sum():,} of {len(event):,}" if len(event) else "none" for event in events]
    print("|", " | ".join([name, *cells]), "|", flush=True)


def draw(table):
    import matplotlib.pyplot as plt

    from headwater.core.result import VERDICT_COLOURS

    held_out = table.family.map(lambda name: FAMILIES[name].held_out)
    with plt.rc_context(PLAIN_AXES):
        figure, grid = plt.subplots(1, 2, figsize=(9, 4), sharey=True, layout="constrained")
    for axes, title, rows in zip(grid, ("Fitted", "Held-out"), (~held_out, held_out), strict=True):
        for verdict in ("plausible", "supported"):
            points = table[rows & (table.verdict == verdict)]
            colour = VERDICT_COLOURS[verdict]
            axes.plot(points.truth, points.lower, ".", color=colour, ms=3, label=verdict)
        axes.axline((0, 0), slope=1, color="grey", lw=0.6)
        axes.set(title=f"{title} families, new seeds", xlabel="true correlation")
    grid[0].set_ylabel("lower limit")
    grid[0].legend(frameon=False, markerscale=3)
    figure.savefig(FIGURES / "purity.png", dpi=100)


def test():
    print("| Family | Wrong: supported | plausible | Right: supported | plausible | Limit holds |")
    names, tables = chosen(FAMILIES), []
    for name in names:
        tables.append(measurements(name, FIRST_TEST_SEED, FAMILIES[name].draws // 2))
        summary(name + "*" * FAMILIES[name].held_out, tables[-1])
    summary("all", pd.concat(tables))
    if len(names) == len(FAMILIES):
        draw(pd.concat(tables, ignore_index=True))


if __name__ == "__main__":
    fit() if sys.argv[1:] == ["fit"] else test()
