"""Whether a restricted nonlinear model has left dependence that a free-form flow can find.

Sensor curves can make a wrong model's components nearly independent, far more so than a linear map
can. The limits for linear models would pass them, so this check is stricter.
"""

import numpy as np

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.result import LimitCheck
from headwater.core.stats.marginals import normal_scores
from headwater.nets.densities import Normal
from headwater.nets.layers import Chain, Linear, Ridges
from headwater.nets.objectives import Likelihood
from headwater.nets.training import Plan, Rows, train
from headwater.separate.contract import Premise
from headwater.separate.selection import Gain

_PROBE = Likelihood(Chain((Linear(), Ridges()) * 2), Normal())


def misfit(sources: Array, criteria: Criteria, rng: np.random.Generator) -> Premise:
    """The total correlation of two or more sources, as a flow finds it on held-out rows."""
    count, d = sources.shape
    scores = normal_scores(sources)
    odd = np.arange(count) * 32 // count % 2 == 1
    independent, probed = [], []
    for seen in (odd, ~odd):
        unseen = rng.permutation(np.flatnonzero(~seen))[:8192]
        rows = Rows(lambda numbers: {"x": scores[numbers].T}, np.flatnonzero(seen), unseen)
        probed.append(train(_PROBE, _PROBE.init(d, rng), rows, Plan(1000, 0.02), rng).losses)
        independent.append((scores[unseen] ** 2 + np.log(2 * np.pi)).sum(axis=1) / 2)
    left = Gain.of(np.concatenate(independent), np.concatenate(probed))
    limit = max(criteria.misfit * (d - 1), 2 * left.stderr)
    return Premise(
        LimitCheck.at_most("misfit", left.value, limit),
        f"A flow finds {left.value:.3f} nats of dependence left among the components, and the "
        f"limit is {limit:.3f}. So the mixing is not of this kind, and such a model can fit nearly "
        "as well with wrong sources.",
        "Try another model.",
    )
