"""`hw.IMA`, independent mechanism analysis; and when orthogonal columns cannot be trusted."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, Self, final

import numpy as np

from headwater.core.arrays import Array, ArrayFunction
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import LimitCheck
from headwater.core.validation import Data, RandomState, check_choice, check_positive, generator
from headwater.measure.terms import pointwise_contrast
from headwater.separate._flows.base import Entry, FlowSeparator, check_flow_size
from headwater.separate._flows.frames import principal_frame
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.contract import Assumptions, Premise
from headwater.separate.selection import Effort

if TYPE_CHECKING:
    from headwater.nets.objectives import FlowObjective

_UNITS_RATIO = 10  # between two channels' standard deviations, above which a fit warns


ASSUMED_ORTHOGONAL = (
    "The verdicts assume that the true mixing's Jacobian has orthogonal columns. A fit that has "
    "them makes that likely, and does not prove it."
)
# The width of the outer 2% of a source over that of the next 18%: uniform 0.1, Gaussian 0.7.
_EDGE_RATIO = 0.3


def edged(sources: Array, mix: ArrayFunction) -> Array:
    """For each source, whether the rows end abruptly along it, rather than thinning out."""
    d = sources.shape[1]
    levels = np.quantile(sources, [0.5, 0.002, 0.02, 0.2, 0.998, 0.98, 0.8], axis=0)
    points = np.where(np.eye(d, dtype=bool)[:, None], levels[1:], levels[0]).reshape(-1, d)
    outer, inner = np.linalg.norm(np.diff(mix(points).reshape(2 * d, 3, -1), axis=1), axis=2).T
    return (outer < _EDGE_RATIO * inner).reshape(d, 2).all(axis=1)


def pair_contrasts(jacobians: Array) -> Array:
    """[i, j]: the mean contrast of two sources, from Jacobians (rows, channels, sources)."""
    unit = jacobians / (np.linalg.norm(jacobians, axis=1, keepdims=True) + 1e-300)
    cosines = (unit.swapaxes(1, 2) @ unit).clip(-0.999999, 0.999999)
    return (-np.log1p(-(cosines**2)) / 2).mean(axis=0) * (1 - np.eye(jacobians.shape[2]))


def low_contrast(contrast: float, d: int, criteria: Criteria, free_form: bool = False) -> Premise:
    """A flow makes any two sources nearly orthogonal, so there "nearly" counts for little."""
    limit = criteria.contrast * (0.5 if free_form and d == 2 else max(d * (d - 1) / 2, 2))
    return Premise(
        LimitCheck.at_most("IMA contrast", contrast, limit),
        f"The fitted IMA contrast is {contrast:.2g}, and the limit is {limit:.2g}: "
        "the fit found no mixing with orthogonal columns, which IMA relies on.",
        "Check that the channels share one unit, or use another model.",
    )


def _warn_of_units(scale: Array, labels: list[str]) -> None:
    live = np.flatnonzero(scale > 0)
    small = live[scale[live].argmin()]
    large = live[scale[live].argmax()]
    ratio = scale[large] / scale[small]
    if ratio > _UNITS_RATIO:
        warn(
            f"{labels[large]} varies {ratio:.3g} times as much as {labels[small]}, and over "
            f"{_UNITS_RATIO} suggests different units. IMA measures angles in the channels as "
            "given, so convert them to one unit first."
        )


@final
class IMA(FlowSeparator):
    """Independent mechanism analysis: nonlinear mixing whose Jacobian has orthogonal columns.

    It maximises `log p(x) - strength * c(x)`, where the IMA contrast c is zero exactly when the
    columns of the mixing Jacobian are orthogonal (Gresele et al., 2021). Angles are those of the
    channels as given, so all must be in one unit, and must not be whitened.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default they are counted: the rank, unless some directions
        are clearly noise. With fewer sources than channels, a reduction is learned if needed.
    strength : float
        The weight of the contrast. At 0 a flow is not identifiable.
    principle : {"orthogonality", "distortion"}
        What a flow's penalty is: the contrast, or the error of the best linear map from the sources
        to the channels, for minimal nonlinear distortion (Zhang and Chan, 2008).
    mixing : {"auto", "linear", "conformal", "flow"}
        Linear maps, Möbius maps or a free-form flow. By default the simplest of these that no
        other clearly beats on held-out rows.
    n_init, max_iter : int
        How many starts a flow has, and how many steps the best ones take.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    mixing_kind_ : {"linear", "conformal", "flow"}
    contrast_ : float
        The fitted mixing's mean IMA contrast. Far from 0, the data defy the model.
    gain_, gain_stderr_ : float
        The log-likelihood gained over linear ICA, in nats for each held-out row.
    patterns_ : (channels, n_components_)
        Each source's covariance with each channel, which sets its sign and place in the order.
    mean_, scale_, explained_variance_ratio_, n_components_, rank_, n_iter_

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.moebius(2, near_pole=True, random_state=0)
    >>> model = hw.IMA(mixing="conformal", random_state=0).fit(X)
    >>> hw.measure.mcc(truth, model.transform(X)) > 0.999
    True
    """

    _SAVED: ClassVar[Saved] = {
        **FlowSeparator._SAVED,
        "contrast_": float,
        "_penalised": bool,
        "_edged": bool,
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        strength: float = 1.0,
        principle: str = "orthogonality",
        mixing: str = "auto",
        n_init: int = 8,
        max_iter: int = 4000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.strength = strength
        self.principle = principle
        self.mixing = mixing
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None) -> Self:
        """Find the sources of `X`, (samples, channels).

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y : ignored

        Returns
        -------
        self
        """
        from headwater.separate._flows import fitting

        principle = check_choice("principle", self.principle, ("orthogonality", "distortion"))
        free_form = replace(fitting.FREE_FORM, distortion=principle == "distortion")
        mixing = check_choice("mixing", self.mixing, ("auto", "linear", "conformal", "flow"))
        strength = check_positive("strength", self.strength, or_zero=True)
        effort = Effort.of(self)
        rng = generator(self.random_state)
        observed = self._training_data(X)
        entry: Entry
        with serial_blas():
            flat = mixing in ("linear", "conformal") or effort.kind == "conformal"
            data, white, count, blank = self._reduction(observed, flat)
            check_flow_size(len(data), count)
            _warn_of_units(white.scale, observed.labels())
            if blank is None:
                entry = principal_frame(white, count)
                kind = effort.kind or mixing
                fit = fitting.fit_ima(entry.apply(data), kind, free_form, strength, effort, rng)
            else:
                rows = np.arange(len(data))
                entry, fit = fitting.fit_reduced(
                    free_form, blank, data, lambda x, k: {"x": x[k].T}, rows, effort, rng, strength
                )
            self._keep(data, white.rank, count, entry, fit)
            self._remember_channels(X, observed)
            self.contrast_ = self._contrast(data[rng.permutation(len(data))[:2048]])
        self._penalised = strength > 0 and principle == "orthogonality"
        self._edged = (
            count != 2 or fit.kind != "flow" or bool(edged(self.unmixed(data), self.mixed).all())
        )
        if self._penalised:
            self._warn_if_unidentified()
        return self

    def _contrast(self, data: Array) -> float:
        from headwater.nets import flows

        codes = self._entry.apply(data)
        mixing = np.linalg.inv(self._through(flows.jacobian, codes))
        mixing = self._entry.jacobian(codes) @ mixing if self._learned else mixing
        return float(pointwise_contrast(mixing).mean())

    def score(self, X: Data, y: Data = None) -> float:
        """The mean log-likelihood of a row, within any flat subspace fitted, without the penalty.

        Parameters
        ----------
        X : (samples, channels)
            As for `fit`.
        y : ignored

        Returns
        -------
        float
        """
        return self._score_rows(self.read(X))

    def _objective(self) -> "FlowObjective":
        from headwater.separate._flows import fitting

        if self.mixing_kind_ not in ("linear", "conformal", "flow"):
            raise InputError(f"its mixing is {self.mixing_kind_!r}")
        free_form = self.mixing_kind_ == "flow" or self._learned
        return fitting.FREE_FORM if free_form else fitting.CONFORMAL

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        free_form = self.mixing_kind_ == "flow"
        contrast = low_contrast(self.contrast_, self.n_components_, criteria, free_form)
        if not free_form:
            return self._assuming("shape", restricted=True, premises=(contrast,))
        penalised = Premise(
            LimitCheck.at_least("IMA penalty", self._penalised, self.n_components_ > 1),
            "Without the IMA penalty, endlessly many flows make independent components of the "
            "same data, so this one says nothing of the true sources.",
            "Set strength above 0 with the principle of orthogonality, or use an auxiliary "
            "variable, time or a second view.",
        )
        edges = Premise(
            LimitCheck.at_least("hard edges", self._edged, 1),
            "Almost any two channels can be written as two independent sources with orthogonal "
            "columns, in many ways, unless hard edges to the data fix them. These have none.",
            "Use IMA's conformal mixing, an auxiliary variable, time or a second view.",
        )
        premises = (penalised, edges, contrast)
        return self._assuming("geometry", premises=premises, notes=(ASSUMED_ORTHOGONAL,))

    def describe(self) -> str:
        return f"{super().describe()}; IMA contrast {self.contrast_:.3f}"
