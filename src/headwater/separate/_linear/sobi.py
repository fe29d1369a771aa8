"""`hw.SOBI`: linear sources that differ in their spectra."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self, final

import numpy as np

from headwater.core.arrays import Array, project, release, row_blocks
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.stats.whitening import Whitening
from headwater.core.validation import Data, Observed, RandomState, check_count, check_positive
from headwater.separate._linear.base import LinearSeparator
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.contract import Assumptions

USUAL_LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MOST_LAGS = 1000


def _checked_lags(lags: Any, longest: int) -> list[int]:
    if lags is None:
        chosen = [lag for lag in USUAL_LAGS if lag == 1 or lag <= longest / 4]
    elif np.ndim(lags) == 0:
        chosen = list(range(1, min(check_count("lags", lags), _MOST_LAGS + 1) + 1))
    else:
        chosen = sorted({check_count("Each lag", lag) for lag in lags})
    if not 1 <= len(chosen) <= _MOST_LAGS:
        raise InputError(f"lags is {lags!r:.40}; give 1 to {_MOST_LAGS:,} of them.")
    if chosen[-1] >= longest:
        raise InputError(
            f"The largest lag is {chosen[-1]:,}, and the longest unbroken run has {longest:,} "
            "rows. Use shorter lags, or longer runs."
        )
    return chosen


def lagged_covariances(data: Observed, white: Whitening, lags: list[int]) -> Array:
    """The whitened data's symmetrised covariance at each lag. No pair of rows spans a join."""
    sums = np.zeros((len(lags), *(len(white.forward),) * 2))
    pairs = np.zeros(len(lags))
    for run in data.runs():
        for rows in row_blocks(*run.shape):
            z = project(run[rows.start : rows.stop + lags[-1]], white.mean, white.forward)
            for k, lag in enumerate(lags):
                later = z[lag : lag + rows.stop - rows.start]
                sums[k] += z[: len(later)].T @ later
                pairs[k] += len(later)
            release(run)
    return (sums + sums.mT) / (2 * pairs[:, None, None])


def joint_diagonaliser(matrices: Array, tol: float, sweeps: int) -> tuple[Array, int, float]:
    """The rotation R that makes every R M Rᵀ most nearly diagonal; its sweeps and last angle.

    These are Jacobi rotations (Cardoso and Souloumiac, 1996), on many disjoint pairs at a time.
    """
    d = matrices.shape[1]
    rotation = np.eye(d)
    seats = np.arange(d + d % 2)
    with progress("Separating") as advance:
        for sweep in range(1, sweeps + 1):  # noqa: B007
            largest = 0.0
            for _ in range(len(seats) - 1):  # a round robin, in which every pair meets once
                pairs = np.stack([seats[: len(seats) // 2], seats[::-1][: len(seats) // 2]])
                i, j = pairs[:, pairs.max(axis=0) < d]
                gap = matrices[:, i, i] - matrices[:, j, j]
                twice = 2 * matrices[:, i, j]
                angle = np.arctan2(2 * (gap * twice).sum(0), (gap**2 - twice**2).sum(0)) / 4
                turn = np.eye(d)
                turn[i, i] = turn[j, j] = np.cos(angle)
                turn[i, j] = np.sin(angle)
                turn[j, i] = -np.sin(angle)
                matrices = turn @ matrices @ turn.T
                rotation = turn @ rotation
                largest = max(largest, float(np.abs(angle).max(initial=0)))
                seats[1:] = np.roll(seats[1:], 1)
            advance()
            if largest < tol:
                break
    return rotation, sweep, largest


@final
class SOBI(LinearSeparator):
    """Second-order blind identification: linear sources that are uncorrelated at every lag.

    It rotates the whitened data until their covariances at all the `lags` are nearly diagonal
    (Belouchrani et al., 1997). Sources may be Gaussian, but no two may have the same spectrum.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find, as for `ICA`.
    lags : int or sequence of int, optional
        In rows. A number n stands for 1 to n. The default is twelve lags from 1 to 64, or as many
        of them as the runs allow.
    tol : float
        The fit has converged when no rotation of a pair is larger, in radians.
    max_iter : int
        The most sweeps over all the pairs.
    random_state : ignored
        The fit is deterministic.

    Attributes
    ----------
    lags_ : list of int
    components_, mixing_, mean_, scale_, explained_variance_, explained_variance_ratio_
        As for `ICA`.
    n_components_, rank_, converged_, n_iter_
        As for `ICA`.

    Examples
    --------
    >>> import headwater as hw, numpy as np
    >>> from scipy.signal import lfilter
    >>> noise = np.random.default_rng(0).normal(size=(3, 20_000))
    >>> truth = np.array([lfilter([1], [1, -a], e) for a, e in zip((0.9, 0.4, -0.3), noise)]).T
    >>> X = truth @ [[1, 2, 0], [1, 1, 3], [2, 0, 1]]
    >>> hw.measure.mcc(truth, hw.SOBI().fit_transform(X)) > 0.99
    True
    """

    _SAVED: ClassVar[Saved] = {**LinearSeparator._SAVED, "lags_": list}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        lags: int | Sequence[int] | None = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.lags = lags
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: None = None) -> Self:
        """Find the sources.

        Parameters
        ----------
        X : (samples, channels)
            With rows in time order: an array, a DataFrame, a list of them, or an MNE `Raw` or
            `Epochs`. No lag reaches across a join or a BAD span.
        y : ignored

        Returns
        -------
        self
        """
        tol = check_positive("tol", self.tol)
        max_iter = check_count("max_iter", self.max_iter)
        data = self._training_data(X).compact()
        lags = _checked_lags(self.lags, max(map(len, data.runs())))
        with serial_blas():
            white = self._whitened(data)
            covariances = lagged_covariances(data, white, lags)
            rotation, sweeps, angle = joint_diagonaliser(covariances, tol, max_iter)
        self._keep(X, data, white, rotation)
        self.lags_ = lags
        self._conclude(sweeps, "the largest turn of a pair", angle, tol)
        return self

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        return self._assumptions("time", lags=self.lags_)

    def describe(self) -> str:
        return f"{len(self.lags_)} lags up to {self.lags_[-1]}; {super().describe()}"

    def _unfitted(self) -> Self:
        return super()._unfitted().set_params(tol=max(self.tol, 1e-3))
