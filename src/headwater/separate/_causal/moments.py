"""Each condition's mean and covariance, which are all that the linear model needs of the rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from headwater.core.arrays import Array

LEVEL = 0.01  # the chance that sampling alone fails some condition
_RIDGE = 1e-10  # of a column's variance, for a variable that a condition holds constant
_LEAST_SIGNAL = 0.1  # of a direction's variance, which is left when the noise is taken out
# In nats a row. A smaller departure from the model is too small to matter.
TOLERANCE = 0.02


def fewest_rows(width: int) -> int:
    return 2 * width + 10


@dataclass(frozen=True)
class ConditionMoments:
    """The control comes first."""

    rows: Array  # (conditions,): how many Gaussian rows would be as informative
    means: Array  # (conditions, d)
    covariances: Array  # (conditions, d, d)
    noise: Array  # (d, d): the sensors' part of each covariance

    @classmethod
    def of(cls, values: Array, label: Array) -> "ConditionMoments":
        parts = [values[label == k] for k in range(label.max() + 1)]
        means = np.array([part.mean(axis=0) for part in parts])
        centred = [part - mean for part, mean in zip(parts, means, strict=True)]
        covariances = np.array([part.T @ part / len(part) for part in centred])
        covariances += _RIDGE * np.diag(values.var(axis=0))
        return cls(np.bincount(label).astype(float), means, covariances, 0 * covariances[0])

    @property
    def width(self) -> int:
        return self.means.shape[1]

    @cached_property
    def precisions(self) -> Array:
        return np.linalg.inv(self.covariances)

    @property
    def squares(self) -> Array:
        """The second moments about 0."""
        return self.covariances + self.means[:, :, None] * self.means[:, None]

    @property
    def usable(self) -> Array:
        """Which conditions have enough rows for a covariance, if the control has too."""
        enough = self.rows >= fewest_rows(self.width)
        return enough & enough[0]

    def kurtoses(self, values: Array, label: Array) -> Array:
        """Mardia's kurtosis of each condition's rows, as a multiple of the Gaussian's."""
        fourth = []
        for k, (mean, precision) in enumerate(zip(self.means, self.precisions, strict=True)):
            centred = values[label == k] - mean
            fourth.append(np.mean((centred @ precision * centred).sum(axis=1) ** 2))
        return np.array(fourth) / (self.width * (self.width + 2))

    def pooled(self) -> Array:
        """The covariance of all the rows together."""
        mean = np.average(self.means, axis=0, weights=self.rows)
        return np.average(self.squares, axis=0, weights=self.rows) - np.outer(mean, mean)

    def most_central(self) -> int:
        """The condition with the least symmetric KL divergence from the others.

        If each differs from a control in a way of its own, that is the control.
        """
        gaps = self.means[:, None] - self.means
        divergences = np.einsum("jab,kab->jk", self.precisions, self.covariances)
        divergences += (gaps @ self.precisions * gaps).sum(axis=2)
        return int((divergences + divergences.T).sum(axis=1).round(6).argmin())

    def through(self, matrix: Array, centre: Array | float = 0.0) -> "ConditionMoments":
        """Those of `matrix @ (x - centre)`."""
        return ConditionMoments(
            self.rows,
            (self.means - centre) @ matrix.T,
            matrix @ self.covariances @ matrix.T,
            matrix @ self.noise @ matrix.T,
        )

    def denoised(self) -> "ConditionMoments":
        """Without the sensors' noise, or without as much of it as leaves a covariance."""
        shares = np.linalg.eigvals(self.precisions @ self.noise).real.max(axis=1)
        taken = np.minimum(1, (1 - _LEAST_SIGNAL) / shares.clip(1e-12))[:, None, None]
        return replace(self, covariances=self.covariances - taken * self.noise)

    def divergences(self) -> Array:
        """Each condition's KL divergence from the standard normal distribution."""
        traces = np.trace(self.squares, axis1=1, axis2=2)
        return (traces - self.width - np.linalg.slogdet(self.covariances)[1]) / 2

    def chance(self, parameters: float | None = None) -> Array:
        """The most nats that sampling puts between a condition and the control.

        By default that is over all the means and covariances. Bartlett's correction takes off
        about half a row for each dimension.
        """
        parameters = parameters or self.width * (self.width + 3) / 2
        errors = 1 / (self.rows - self.width / 2).clip(1)
        return chdtri(parameters, LEVEL / len(self.rows)) * (errors + errors[0]) / 2
