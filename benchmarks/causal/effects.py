"""hw.causal.effect: python -m benchmarks.causal.effects [coverage | real]"""

import sys

import numpy as np
import pandas as pd
from scipy import stats

import headwater as hw
from benchmarks.causal.graphs import EFFECTS, TIERS, draw_treated
from benchmarks.common import data_file


def coverage():
    """Each kind has its own seeds, since on the same ones two kinds would have the same errors."""
    for number, kind in enumerate(EFFECTS):
        covered, widths, errors = [], [], []
        for seed in range(3000 + 100 * number, 3100 + 100 * number):
            table, truth = draw_treated(seed, kind)
            result = hw.causal.effect(table, "treatment", "outcome", tiers=TIERS)
            low, high = result.interval
            covered.append(low <= truth <= high)
            widths.append(high - low)
            errors.append(result.value - truth)
        print(
            f"{kind:10} covers in {np.mean(covered):.0%} of {len(covered)}; median width "
            f"{np.median(widths):.2f}; bias {np.mean(errors):+.3f} ± {stats.sem(errors):.3f}",
            flush=True,
        )


def said(result):
    return f"{result.value:.4g} ({result.interval[0]:.4g} to {result.interval[1]:.4g})"


def in_order(table, cause, outcome):
    tiers = [list(table.columns.drop([cause, outcome])), [cause], [outcome]]
    return hw.causal.effect(table, cause, outcome, tiers=tiers)


def real():
    from statsmodels.formula import api as models
    from statsmodels.treatment.treatment_effects import TreatmentEffect

    for name, cause, outcome in (("nsw", "treat", "re78"), ("thornton", "any", "got")):
        table = pd.read_csv(data_file(f"tables/{name}.csv"))
        untreated, treated = (rows for _, rows in table.groupby(cause)[outcome])
        low, high = stats.ttest_ind(treated, untreated, equal_var=False).confidence_interval()
        randomised = hw.causal.effect(table, cause, outcome, randomised=True)
        print(
            f"{name}: difference in means {treated.mean() - untreated.mean():.4g} ({low:.4g} to "
            f"{high:.4g}); randomised {said(randomised)}"
            f"; as observations, with tiers {said(in_order(table, cause, outcome))}"
        )
    table = pd.read_csv(data_file("tables/nhefs.csv"))
    curved = [f"{k} + I({k} ** 2)" for k in ("age", "smokeintensity", "smokeyrs", "wt71")]
    terms = " + ".join(["sex + race + C(education) + C(exercise) + C(active)", *curved])
    selection = models.logit(f"qsmk ~ {terms}", table).fit(disp=0)
    outcome = models.ols(f"wt82_71 ~ {terms}", table)
    peer = TreatmentEffect(outcome, table.qsmk.to_numpy(), results_select=selection)
    print(
        f"nhefs: statsmodels' AIPW {peer.aipw(return_results=False)[0]:.4g}; with tiers "
        f"{said(in_order(table, 'qsmk', 'wt82_71'))}"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["coverage", "real"]:
        {"coverage": coverage, "real": real}[part]()
