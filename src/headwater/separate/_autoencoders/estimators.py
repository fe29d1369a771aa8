"""`hw.VAE` and `hw.WAE`."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, log
from typing import TYPE_CHECKING, ClassVar, Self, final

import numpy as np
from numpy.random import default_rng
from sklearn.utils import Tags

from headwater.core.arrays import Array, ArrayFunction, Arrays, row_blocks
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted
from headwater.core.result import LimitCheck
from headwater.core.validation import Data, Observed, RandomState, check_choice, check_positive
from headwater.measure import Mixture
from headwater.measure.terms import (
    Generator,
    check_finite_at_zero,
    checked_generator,
    pointwise_contrast,
)
from headwater.separate._autoencoders.base import (
    FIXED_PRIOR_NAMES,
    Autoencoder,
    FittedDecoder,
    Given,
    IndependentPrior,
    no_conditions,
)
from headwater.separate._flows.ima import (
    ASSUMED_ORTHOGONAL,
    edged,
    low_contrast,
    pair_contrasts,
)
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.conditions import (
    Coding,
    Conditions,
    auxiliary_table,
    check_saved_coding,
    enough_variation,
    variation_rank,
)
from headwater.separate.contract import Assumptions, Premise, State

if TYPE_CHECKING:
    from headwater.nets.training import Plan
    from headwater.separate._autoencoders.objectives import Variational, WassersteinLoss

Precision = str | float | Sequence[float]

_PRIORS = (*FIXED_PRIOR_NAMES, "learned", "conditional")
# A learned precision, times the channels' mean variance, stays within these.
_LOWEST = 1e-3
_HIGHEST = 1e4
_MOST_GIVEN = 1e9  # the same for a precision that is given; float32 cannot train beyond it
# For each stage, how the precision's ceiling rises, as the data's variance over the noise's along
# a typical unit. Above about 1,000, errors of reconstruction drown the pull of the prior and of the
# contrast, and the axes drift. So only a last, gentle stage goes higher.
_SHARPNESS = {
    "pilot": (100, 100),
    "guide": (100, 100),
    "screen": (100, 300),
    "main": (200, 1000),
    "polish": (1000, np.inf),
}
_PRIOR_COMPONENTS = 256  # rows of u, over which a conditional prior is averaged
_JACOBIAN_CELLS = 2**22  # on which the contrast is measured


def _precisions(precision: Precision, unit: float) -> Array | None:
    """The first and last precision in standard units, or None if it is learned."""
    if isinstance(precision, str):
        check_choice("precision", precision, ("learned",))
        return None
    ends = list(precision) if isinstance(precision, tuple | list) else [precision] * 2
    if len(ends) != 2:
        raise InputError(f'precision is {precision!r}; give "learned", a number or (first, last).')
    standard = np.array([check_positive("precision", end) for end in ends]) * unit * unit
    if not (1 / _MOST_GIVEN <= standard.min() <= standard.max() <= _MOST_GIVEN):
        raise InputError(
            f"precision is {precision!r}, and the channels' mean variance is {unit * unit:.3g}. "
            f"Their product must lie between {1 / _MOST_GIVEN:g} and {_MOST_GIVEN:g}. The "
            "precision is one over the noise's variance, in the data's own units."
        )
    return standard


@final
class VAE(Autoencoder):
    """A variational autoencoder: x = f(z) + Gaussian noise, with a factorised Gaussian encoder.

    With little noise, the ELBO is the likelihood less the decoder's IMA contrast (Reizinger et
    al., 2022). So it finds a mixing with orthogonal columns, and all channels must share a unit.
    X is a table, or images of shape (n, height, width) with any colours last or first.

    Parameters
    ----------
    n_components : int, optional
        How many latent units there are; spare ones collapse. By default the features, up to 10.
    prior : {"normal", "laplace", "uniform", "learned", "conditional"}
        The last is iVAE (Khemakhem et al., 2020): Gaussian given the u of `fit(X, u)`.
    precision : "learned", a number or (first, last)
        γ², one over the noise's variance in the data's own units. A pair is a geometric schedule.
    beta, total_correlation : float
        The weight of the KL term, and of a further penalty on the codes' total correlation.
    network : {"auto", "dense", "image"}
    width : int, optional
        Of the hidden layers: by default 32 for up to 16 features, and otherwise 64.
    n_init, max_iter : int
        How many starts are from random weights, and how many steps the best two starts take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    n_active_ : int
        Units come in order of how much they encode, and those after this many have collapsed.
    precision_, prior_
    kl_ : (n_components_,)
        Each unit's mean KL to the prior.
    elbo_ : float
        For a training row: the decoder's expected log-density, less `kl_.sum()`.
    error_ : float
        The share of the held-out rows' variance that reconstruction misses.
    contrast_ : float
        The decoder's mean IMA contrast, over the active units.
    mean_, scale_, n_components_, n_iter_

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.moebius(3, 40_000, random_state=0)
    >>> vae = hw.VAE(3, prior="uniform", random_state=0).fit(X)  # doctest: +SKIP
    >>> print(hw.measure.total_correlation(vae.posterior(X[:2000])))  # doctest: +SKIP
    """

    _SAVED: ClassVar[Saved] = {
        **Autoencoder._SAVED,
        "elbo_": float,
        "contrast_": float,
        "_level": float,
        "_skew": float,
        "_blurred": int,
        "_edged_skews": list,
        "_variation": int,
        "_labelled": list,
        "_labels": list,
    }
    _labelled: list[bool]
    _labels: list[str]
    _covariates: Array
    _inherited: Coding | None = None  # for a refit; with all the labels, it needs no compiling
    # Each unit with hard edges, and its highest contrast with another.
    _edged_skews: list[tuple[int, float]]

    def __init__(
        self,
        n_components: int | None = None,
        *,
        prior: str = "normal",
        precision: Precision = "learned",
        beta: float = 1.0,
        total_correlation: float = 0.0,
        network: str = "auto",
        width: int | None = None,
        n_init: int = 2,
        max_iter: int = 4000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.prior = prior
        self.precision = precision
        self.beta = beta
        self.total_correlation = total_correlation
        self.network = network
        self.width = width
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.prior == "conditional"
        return tags

    def fit(self, X: Data, y: Data = None, *, u: Data = None) -> Self:
        """Train on `X`. Only a conditional prior takes u, which may be passed in y's place.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y, u : (samples,) or (samples, columns), optional
            The auxiliary variable, under either name.

        Returns
        -------
        self
        """
        kind = check_choice("prior", self.prior, _PRIORS)
        check_positive("beta", self.beta)
        check_positive("total_correlation", self.total_correlation, or_zero=True)
        if u is not None and kind != "conditional":
            raise InputError(f'u was given, and prior is {kind!r}. Set prior="conditional".')

        def prepare(draft: Self, observed: Observed) -> Given:
            _precisions(self.precision, draft._unit)
            draft._prior_kind = kind
            draft._labelled = []
            draft._labels = []
            draft._covariates = np.empty((2, 0))
            if kind != "conditional":
                return no_conditions
            table = auxiliary_table(y if u is None else u, observed)
            coding = self._inherited or Coding.of(table)
            draft._labelled = coding.labelled
            draft._labels = coding.labels
            draft._covariates = np.array([coding.centre, coding.scale])
            return coding.read(table).batch

        return self._fit_draft(X, prepare)

    def _objective(self) -> "Variational":
        from headwater.nets.densities import FIXED_PRIORS, Conditioned, Normal, Plateaus
        from headwater.separate._autoencoders.objectives import Variational

        conditional = Conditioned(Normal(), len(self._labels), self._labelled.count(False))
        priors = {**FIXED_PRIORS, "learned": Plateaus(), "conditional": conditional}
        return Variational(self._coder(), priors[self._prior_kind], self.total_correlation > 0)

    def _plan(self, stage: str, plan: "Plan") -> "Plan":
        features_a_unit = self.n_features_in_ / self.n_components_
        highest = np.minimum(np.array(_SHARPNESS[stage]) / features_a_unit, _HIGHEST)
        # An untrained decoder errs widely. If the precision followed that, units would collapse.
        lowest = np.minimum(highest, highest[0] if stage in ("pilot", "guide") else _LOWEST)
        given = _precisions(self.precision, self._unit)
        if given is not None:
            early = np.minimum(highest, given[0])
            lowest = highest = {"main": given, "polish": given[[1, 1]]}.get(stage, early)
        ramps = (
            ("lowest", log(lowest[0]), log(lowest[1])),
            ("highest", log(highest[0]), log(highest[1])),
            ("beta", self.beta, self.beta),
        )
        return replace(plan, ramps=plan.ramps + ramps, strength=self.total_correlation)

    def _summarise(self, x: Array, given: Arrays, error: float) -> None:
        from headwater.separate._autoencoders.objectives import gaussian_misfit

        network = self._network()
        features = self.n_features_in_
        ends = _precisions(self.precision, self._unit)
        best = np.clip(features / error, _LOWEST, _HIGHEST)
        self._level = float(np.log(best if ends is None else ends[1]))
        misfit = gaussian_misfit(error, self._level, features)
        self.elbo_ = float(-misfit - self.kl_.sum() - features * np.log(self._unit))

        sources = network.encode(x)[0]
        count = self.n_active_
        step = ceil(len(x) / max(_JACOBIAN_CELLS // (features * self.n_components_), 8))
        jacobians = self._mixing_jacobian(sources[::step])[..., :count]
        self.contrast_ = float(pointwise_contrast(jacobians).mean())
        skews = pair_contrasts(jacobians).max(axis=1, initial=0)
        active = sources[:, : max(count, 1)]
        edges = edged(active, self._mix_active)
        self._skew = float(skews.max(initial=0))
        self._blurred = int((~edges).sum())
        self._edged_skews = [(k, float(skews[k])) for k in range(count) if edges[k]]
        self._variation = count
        self._modulations = np.empty((0, self.n_components_))
        if given:
            covariates = given.get("covariates", np.empty((0, len(x)))).T
            conditions = Conditions(given["label"], covariates)
            # Shifts alone leave Gaussian sources free to rotate, so only scales are counted.
            self._variation = variation_rank(active, conditions, True)
            some = conditions.batch(np.linspace(0, len(x) - 1, _PRIOR_COMPONENTS).astype(int))
            self._modulations = network.modulations(some)

    @property
    def precision_(self) -> float:
        """γ², in the data's own units."""
        return float(np.exp(self._level - 2 * np.log(self._unit)))

    @property
    def prior_(self) -> Mixture | IndependentPrior:
        """The prior, as `hw.measure.divergence` takes it. A conditional one is averaged over u."""
        if getattr(self, "_prior_kind", None) != "conditional":
            return super().prior_
        mean, std = np.split(self._modulations, 2)
        return Mixture(mean, std=std)

    def _conditions(self, observed: Observed, u: Data) -> Given:
        if self._prior_kind != "conditional":
            return no_conditions
        coding = Coding(self._labelled, self._labels, *self._covariates)
        return coding.read(auxiliary_table(u, observed)).batch

    def score(self, X: Data, y: Data = None, *, u: Data = None) -> float:
        """The mean ELBO of a row, a lower bound on its log-likelihood, without β or any penalty.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y, u : (samples,) or (samples, columns), optional
            The auxiliary variable, under either name.

        Returns
        -------
        float
        """
        from headwater.separate._autoencoders.objectives import gaussian_misfit

        observed = self.read(X)
        rng = default_rng(0)
        values = observed.usable_values()
        given = self._conditions(observed, y if u is None else u)
        network = self._network()
        features = self.n_features_in_
        total = 0.0
        for rows in row_blocks(len(values), features, 2 * network.coder.batch):
            error, kl = network.terms(self._inward(values[rows]), given(rows), rng)
            total += gaussian_misfit(error, self._level, features).sum() + kl.sum()
        return float(-total / len(values) - features * np.log(self._unit))

    def _decoding(self, X: Data, u: Data) -> FittedDecoder:
        """What `hw.measure.elbo_gap` works on."""
        observed = self.read(X)
        return FittedDecoder(
            self, self._level, observed.usable_values(), self._conditions(observed, u)
        )

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._inherited = Coding(self._labelled, self._labels, *self._covariates)
        return copy

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        count = self.n_active_
        # No other unit is there to depend on a lone one, so no other check can expose a blend.
        complete = Premise(
            LimitCheck.at_most("reconstruction", self.error_, criteria.reconstruction),
            f"The one active unit misses {self.error_:.0%} of the variance, and the limit is "
            f"{criteria.reconstruction:.0%}. It may be a blend of several sources.",
            "Fit more units, or raise the precision to keep them from collapsing.",
        )
        lone = (complete,) if count == 1 else ()
        if self._prior_kind == "conditional":
            varied = enough_variation(self._variation, count, "scales")
            return self._assuming("auxiliary", varied, *lone)
        edges = Premise(
            LimitCheck.at_most("units without hard edges", self._blurred, min(count, 2) - 1),
            f"The data thin out gradually along {counted(self._blurred, 'unit')}. Without hard "
            "edges, blends can be independent and orthogonal too, as the principal components of "
            "Gaussian data are.",
            "Use linear ICA or IMA, or an auxiliary variable, time or a second view.",
        )
        pairs = Premise(
            LimitCheck.at_most("IMA contrast of a pair", self._skew, criteria.pair_contrast),
            f"One pair of units has the IMA contrast {self._skew:.2g}, and the limit is "
            f"{criteria.pair_contrast}. Their columns are not orthogonal, which a VAE relies on.",
            "Check that the channels share one unit, train longer, or use another model.",
        )
        premises = (edges, *lone, pairs, low_contrast(self.contrast_, count, criteria))
        pinned = tuple(k for k, skew in self._edged_skews if skew <= criteria.pair_contrast)
        assumed = self._assuming("geometry", *premises, notes=(ASSUMED_ORTHOGONAL,))
        return replace(assumed, pinned=pinned)

    def _parameters(self) -> Arrays:
        arrays = {"_covariates": self._covariates, "_modulations": self._modulations}
        return super()._parameters() | arrays

    def restore(self, state: State) -> None:
        check_saved_coding(state)
        super().restore(state)
        for k, skew in self._edged_skews:
            if k not in range(self.n_active_) or type(k) is not int or type(skew) is not float:
                raise InputError(f"_edged_skews is {self._edged_skews!r}")
        modes = 2 * _PRIOR_COMPONENTS if self._prior_kind == "conditional" else 0
        self._covariates = state.array("_covariates", (2, self._labelled.count(False)))
        self._modulations = state.array("_modulations", (modes, self.n_components_))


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
        f: str | ArrayFunction | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        strength: float | None = None,
        prior: str = "normal",
        network: str = "auto",
        width: int | None = None,
        n_init: int = 2,
        max_iter: int = 4000,
        random_state: RandomState = None,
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

    def _divergence(self) -> str | ArrayFunction | None:
        return _PENALTIES[self.penalty][1] if self.f is None else self.f

    def _strength(self) -> float:
        usual = _PENALTIES[self.penalty][0]
        return check_positive("strength", usual if self.strength is None else self.strength, True)

    def fit(self, X: Data, y: Data = None) -> Self:
        """Train on `X`: a table, or images as for `VAE`.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y : ignored

        Returns
        -------
        self
        """
        kind = check_choice("prior", self.prior, FIXED_PRIOR_NAMES)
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

        def prepare(draft: Self, observed: Observed) -> Given:
            draft._prior_kind = kind
            return no_conditions

        return self._fit_draft(X, prepare)

    def _objective(self) -> "WassersteinLoss":
        from headwater.nets.densities import FIXED_PRIORS
        from headwater.separate._autoencoders.objectives import WassersteinLoss

        divergence = self._divergence(), self.alpha, self.beta
        return WassersteinLoss(
            self._coder(), FIXED_PRIORS[self._prior_kind], self.penalty, *divergence
        )

    def _plan(self, stage: str, plan: "Plan") -> "Plan":
        return replace(plan, strength=self._strength(), keep_last=self.penalty == "adversarial")

    def score(self, X: Data, y: Data = None) -> float:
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
