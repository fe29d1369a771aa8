"""`hw.WAE`."""

from dataclasses import replace
from typing import Any, Self, final

import numpy as np

from headwater.core.criteria import Criteria
from headwater.core.errors import InputError
from headwater.core.result import LimitCheck
from headwater.core.validation import Observed, check_choice, check_positive
from headwater.measure.terms import Generator, check_finite_at_zero, checked_generator
from headwater.separate._autoencoders.base import FIXED_PRIORS, Autoencoder, no_conditions
from headwater.separate.base import DEFAULT_CRITERIA
from headwater.separate.contract import Assumptions, Premise

# Each penalty's usual weight and f-divergence.
_PENALTIES = {"mmd": (10.0, None), "adversarial": (0.3, "js"), "ram-mc": (0.03, "kl")}


def _check_trainable(penalty: str, generator: Generator) -> None:
    if penalty == "ram-mc":
        check_finite_at_zero(generator)
    elif generator.custom and np.diff(generator.slope(np.array([0.1, 0.5]))) < 1e-6:
        raise InputError(
            "f is straight just above 1, which leaves the critic no gradient. Use a convex f, or "
            'for total variation f="tv".'
        )


@final
class WAE(Autoencoder):
    """A Wasserstein autoencoder (Tolstikhin et al., 2018), with a Gaussian encoder.

    It minimises the share of variance that reconstruction misses, plus `strength` times a
    divergence between the aggregate posterior and the prior. That gives a code to compress and
    sample with. It does not identify sources: `hw.audit` supports none of its units.

    Parameters
    ----------
    penalty : {"mmd", "adversarial", "ram-mc"}
        MMD², an f-GAN critic's lower bound on an f-divergence, or RAM-MC's estimate of one.
    f, alpha, beta
        As for `hw.measure.divergence`; a function must be written with `jax.numpy`, and is not
        saved. By default "js" for the critic and "kl" for RAM-MC.
    strength : float, optional
        By default 10, 0.3 and 0.03 for the three penalties.
    prior : {"normal", "laplace", "uniform"}
    n_components, network, width, n_init, max_iter, random_state
        As for `VAE`.

    Attributes
    ----------
    n_active_, kl_, error_, prior_, mean_, scale_, n_components_, n_iter_
        As for `VAE`.

    Examples
    --------
    >>> import headwater as hw
    >>> from sklearn.datasets import load_digits
    >>> wae = hw.WAE(8, penalty="ram-mc", random_state=0).fit(load_digits().data)  # doctest: +SKIP
    >>> new_digits = wae.sample(10)  # doctest: +SKIP
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        penalty: str = "mmd",
        f: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        strength: float | None = None,
        prior: str = "normal",
        network: str = "auto",
        width: int | None = None,
        n_init: int = 2,
        max_iter: int = 4000,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.penalty = penalty
        self.f = f
        self.alpha = alpha
        self.beta = beta
        self.strength = strength
        self.prior = prior
        self.network = network
        self.width = width
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def _divergence(self) -> Any:
        return _PENALTIES[self.penalty][1] if self.f is None else self.f

    def _strength(self) -> float:
        usual = _PENALTIES[self.penalty][0]
        return check_positive("strength", usual if self.strength is None else self.strength, True)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on `X`: a table, or images as for `VAE`.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y : ignored

        Returns
        -------
        self
        """
        kind = check_choice("prior", self.prior, FIXED_PRIORS)
        if check_choice("penalty", self.penalty, list(_PENALTIES)) != "mmd":
            _check_trainable(
                self.penalty, checked_generator(self._divergence(), self.alpha, self.beta)
            )
        elif any(value is not None for value in (self.f, self.alpha, self.beta)):
            raise InputError(
                'MMD is no f-divergence, so it takes no f, alpha or beta. Set penalty="ram-mc" or '
                '"adversarial".'
            )
        self._strength()

        def prepare(draft: Self, observed: Observed) -> Any:
            draft._prior_kind = kind
            return no_conditions

        return self._fit_draft(X, prepare)

    def _objective(self) -> Any:
        from headwater.nets.priors import FIXED
        from headwater.separate._autoencoders.objectives import Wasserstein

        divergence = self._divergence(), self.alpha, self.beta
        return Wasserstein(self._coder(), FIXED[self._prior_kind], self.penalty, *divergence)

    def _plan(self, stage: str, plan: Any) -> Any:
        return replace(plan, strength=self._strength(), keep_last=self.penalty == "adversarial")

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the mean squared error of reconstructing a value of `X` from the posterior mean.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y : ignored

        Returns
        -------
        float
        """
        values = self.read(X).usable_values()
        return -float(((self.mixed(self.unmixed(values)) - values) ** 2).mean())

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        never = Premise(
            LimitCheck.at_least("identifiable model", 0, 1),
            "A WAE is equally content with every code that reconstructs the data and follows the "
            "prior, so its units say nothing of the true sources.",
            "To separate sources, use a VAE.",
        )
        return self._assuming("geometry", never)

    def describe(self) -> str:
        return f"{self.penalty} penalty, {super().describe()}"
