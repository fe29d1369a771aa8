"""A fitted prior that is not Gaussian, in the form that `hw.measure` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.validation import as_table, generator


@dataclass(frozen=True, repr=False)
class IndependentPrior:
    """As a frozen SciPy distribution, but with a law of its own for each unit."""

    density: Any
    params: Any
    order: Array  # of the network's units, as the user sees them

    def logpdf(self, points: Any) -> Array:
        """One log-density for each coordinate of the (m, d) points."""
        from headwater.nets.priors import log_prior

        z = as_table("points", points, 1)[:, np.argsort(self.order)]
        return log_prior(self.density, self.params, z, {})[:, self.order]

    def rvs(self, size: Any = 1, random_state: Any = None) -> Array:
        """(m, d) draws; `size` is m or (m, d)."""
        count, rng = int(np.ravel(size)[0]), generator(random_state)
        return self.density.sample(self.params, len(self.order), count, rng).T[:, self.order]

    def __repr__(self) -> str:
        return f"<Prior of {len(self.order)} independent units>"
