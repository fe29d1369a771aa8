"""Any prior as one type: a mixture, a SciPy or PyTorch distribution, or a function."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.random import Generator, default_rng
from scipy import stats

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.core.pytorch import evaluating, seeded
from headwater.core.validation import as_real, unwrapped
from headwater.measure._mixture import Mixture
from headwater.measure._mixture.components import Components
from headwater.measure._mixture.encoders import TorchDensity, is_distribution, plain

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike
    from scipy.stats.distributions import rv_frozen
    from torch.distributions import Distribution

Prior: TypeAlias = "Mixture | Distribution | rv_frozen | Callable[[Array], ArrayLike] | None"

# Stands for log 0, outside the prior's support, so that differences stay numbers.
OUTSIDE = -1e100


def _default_prior(q: Mixture) -> Prior:
    space = q._parts.space
    if space == "real":
        return Mixture(np.zeros((1, q.dim)), std=1.0)
    if q._parts.encoder.categories:
        return stats.randint(0, q._parts.encoder.categories)
    raise InputError(
        f"The posteriors lie on a {space.replace('discrete', 'discrete set')}, so N(0, I) cannot "
        "be their prior. Pass prior=, over the same values."
    )


class PriorDensity:
    """The prior of the posteriors `q`; by default N(0, I), or uniform over their categories.

    `gaussian` holds it if it is one Gaussian and they are Gaussian too, which gives closed forms.
    """

    def __init__(self, q: Mixture, prior: Any) -> None:
        prior = _default_prior(q) if prior is None else prior
        if isinstance(prior, Mixture) and prior.dim != q.dim:
            raise InputError(
                f"The prior has {prior.dim} dimensions and q has {q.dim}; they must match."
            )
        if is_distribution(getattr(prior, "__self__", None)):  # its `log_prob`
            prior = prior.__self__
        self._prior = prior
        self._dim = q.dim
        names = (name for name in ("log_prob", "logpdf", "logpmf") if hasattr(prior, name))
        self._density: Any = getattr(prior, next(names, ""), prior)
        if is_distribution(prior):
            self._prior = plain(prior)
            self._density = TorchDensity(self._prior)
        if not callable(self._density):
            raise InputError(
                f"The prior is a {type(prior).__name__}. It must be a Mixture, an object with "
                "log_prob or logpdf, or a function from points to their log-density."
            )
        self._normal: Components | None = None
        if isinstance(prior, Mixture) and len(prior) == 1 and prior._gaussian:
            self._normal = prior._parts.take(np.arange(1))
        self.gaussian = self._normal if q._gaussian else None
        self.can_sample = hasattr(prior, "sample") or hasattr(prior, "rvs")
        if self.can_sample and not (q._gaussian and isinstance(prior, Mixture)):
            self._check_space(q._parts.space)

    def _check_space(self, space: str) -> None:
        """Densities over different spaces have no ratio."""
        discrete = (self.sample(16, default_rng(0)) % 1 == 0).all()
        if discrete != (space == "discrete"):
            ours, theirs = ("discrete", "continuous") if discrete else ("continuous", "discrete")
            raise InputError(
                f"The prior is {ours} and the posteriors are {theirs}. They must be alike."
            )

    def check_normalised(self, log_ratio: Array) -> None:
        """`log_ratio` is log p/q at draws from q, and the mean of p/q cannot exceed 1."""
        ratio = np.exp(np.minimum(log_ratio, 3.0))
        if ratio.mean() - 6 * ratio.std() / np.sqrt(len(ratio)) > 1.01 and len(ratio) >= 1000:
            raise InputError(
                f"The prior's density integrates to at least {ratio.mean():.2g}, and must to 1. "
                "Pass a log-density, with its normalising constant."
            )

    def _evaluate(self, points: Array) -> Array:
        """One log-density a point, or one a coordinate."""
        try:
            with evaluating(self._density):
                values = np.asarray(unwrapped(self._density(points)), dtype=np.float64)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"The prior's log-density failed on points of shape {points.shape}: {error}"
            ) from error
        if values.shape == (len(points), 1) and self._dim > 1:
            values = values[:, 0]
        if values.shape not in (points.shape, points.shape[:1]) or not (values < np.inf).all():
            raise InputError(
                f"For points of shape {points.shape}, the prior's log-density has shape "
                f"{values.shape} or is NaN. It must give one number a point, or one a coordinate."
            )
        return np.maximum(values, OUTSIDE)

    def log_prob(self, points: Array) -> Array:
        values = self._evaluate(points)
        return values if values.ndim == 1 else values.sum(axis=1)

    def coordinate_log_probs(self, points: Array) -> Array:
        """(points, d), for a prior whose coordinates are independent."""
        if self._dim == 1:
            return self.log_prob(points)[:, None]
        normal = self._normal
        if normal and not (normal.full and np.tril(normal.root, -1).any()):
            return normal.own_marginals(points, np.zeros(len(points), int))
        values = self._evaluate(points)
        if values.ndim == 2:
            return values
        raise InputError(
            "This needs a prior with independent coordinates: one diagonal Gaussian, or a "
            "log-density that gives one number a coordinate."
        )

    def sample(self, count: int, random_state: Generator) -> Array:
        prior = self._prior
        shape = (count, self._dim)
        if isinstance(prior, Mixture):
            return prior.sample(count, random_state=random_state)
        with evaluating(prior), seeded(random_state):
            if is_distribution(prior):
                whole = prior.batch_shape.numel() * prior.event_shape.numel() == self._dim
                drawn = prior.sample((count,) if whole else shape)
            elif hasattr(prior, "rvs"):
                by_coordinate = self._evaluate(np.zeros((self._dim + 1, self._dim))).ndim == 2
                drawn = prior.rvs(size=shape if by_coordinate else count, random_state=random_state)
            elif type(prior).__module__.startswith("scipy."):
                drawn = prior.sample(shape, rng=random_state)
            else:
                drawn = prior.sample(count)
        points = as_real("the prior's sample", drawn)
        if points.size != count * self._dim:
            raise InputError(
                f"The prior's sample has shape {points.shape}, where {shape} is needed."
            )
        return points.reshape(shape)
