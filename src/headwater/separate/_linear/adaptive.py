"""`hw.AdaptiveICA`: linear sources that differ in shape, in spectrum or in when they are loud."""

from typing import ClassVar, Self, final

import numpy as np

from headwater.core.arrays import project, take
from headwater.core.criteria import Criteria
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.validation import Data, RandomState, check_count, check_positive, generator
from headwater.separate._linear.base import LinearSeparator
from headwater.separate.base import DEFAULT_CRITERIA, Saved
from headwater.separate.contract import Assumptions
from headwater.separate.runs import stretches

_MOST_CELLS = 2**24  # values that the fit uses, unless that leaves too few rows
_ROWS_A_WEIGHT = 30  # the fewest for each entry of the unmixing, as is usual for EEG
_STRETCHES = 64  # in which those rows are taken, spread over the recording
_LAGS = (1, 2, 3, 4, 6, 8, 12, 16)  # at which the audit compares spectra


@final
class AdaptiveICA(LinearSeparator):
    """Linear ICA for time series, which learns each source's density, spectrum and loudness.

    Any one of the three identifies a source, so sources may be Gaussian. The fit sees the data
    through one filter that flattens their spectrum, with glitches scaled down. The sources that
    it gives are of the data as they are.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find, as for `ICA`.
    tol : float
        The fit has converged when no entry of the relative gradient is larger. It works in single
        precision, which resolves about 1e-6.
    max_iter : int
        The most steps to take.
    random_state : int, Generator, RandomState or None
        Seeds the starting rotation.

    Attributes
    ----------
    glitches_ : float
        The share of the rows that were scaled down.
    components_, mixing_, mean_, scale_, explained_variance_, explained_variance_ratio_
        As for `ICA`.
    n_components_, rank_, converged_, n_iter_
        As for `ICA`.

    Examples
    --------
    >>> import headwater as hw, numpy as np
    >>> from scipy.signal import lfilter
    >>> noise = np.random.default_rng(0).normal(size=(4, 20_000))
    >>> slow, fast = (lfilter([1], [1, -a], e) for a, e in zip((0.8, -0.4), noise))
    >>> swelling = noise[2] * np.sin(np.arange(20_000) / 500)
    >>> truth = np.column_stack([slow, fast, swelling, np.sign(noise[3])])
    >>> X = truth @ (np.eye(4) + 0.5)
    >>> hw.measure.mcc(truth, hw.AdaptiveICA(random_state=0).fit_transform(X)) > 0.99
    True
    """

    _SAVED: ClassVar[Saved] = {**LinearSeparator._SAVED, "glitches_": float}
    _tames_glitches = True

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float = 1e-4,
        max_iter: int = 2000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: None = None) -> Self:
        """Find the sources.

        Parameters
        ----------
        X : (samples, channels)
            With rows in time order: an array, a DataFrame, a list of them, or an MNE `Raw` or
            `Epochs`. Of more than 16 million values, the fit uses that many in 64 stretches.
        y : ignored

        Returns
        -------
        self
        """
        from headwater.separate._linear.composite import (
            Stages,  # Numba, which only fits need
            tamed,
        )

        tol = check_positive("tol", self.tol)
        max_iter = check_count("max_iter", self.max_iter)
        rng = generator(self.random_state)
        data = self._training_data(X).compact()
        with serial_blas(), progress("Separating") as advance:
            white = self._whitened(data)
            d = len(white.forward)
            most = max(_MOST_CELLS // data.values.shape[1], _ROWS_A_WEIGHT * d**2)
            rows = take(data.values, stretches(len(data.values), most, _STRETCHES))
            z = np.ascontiguousarray(project(rows, white.mean, white.forward).T, np.float32)
            z, forward, glitches = tamed(z)
            stages = Stages(tol, max_iter, advance)
            unmixing, gradient = stages.fit(z, np.linalg.qr(rng.normal(size=(d, d)))[0])
        self._keep(X, data, white, unmixing @ forward)
        self.glitches_ = glitches
        self._conclude(stages.steps, "the gradient", gradient, tol)
        return self

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        """Changes of loudness show in a source's shape."""
        return self._assumptions("shape", "time", lags=_LAGS)

    def describe(self) -> str:
        glitches = f"; {self.glitches_:.2%} of the rows were scaled down as glitches"
        return super().describe() + (glitches if self.glitches_ else "")

    def _unfitted(self) -> Self:
        return super()._unfitted().set_params(tol=max(self.tol, 2e-3))
