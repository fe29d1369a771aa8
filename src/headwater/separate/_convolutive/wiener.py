"""More sources than microphones: full-rank spatial covariances, and a multichannel Wiener filter.

Each time-frequency point is Gaussian. Its covariance is the sum over sources of a variance, which
is the point's own, times a matrix that is fixed for its frequency (Duong et al., 2010).
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwater.core.arrays import Array
from headwater.kernels import bins
from headwater.kernels.stft import istft, power, stft
from headwater.separate._convolutive.clustering import LONG_FRAME, masked, posterior
from headwater.separate._convolutive.spectra import Sound, directions
from headwater.separate.spectrograms import heard_bins, nearby, shares_of

# These were set on SiSEC's four talkers, and on ten scenes of benchmarks/separate/scenes.py.
STEPS = 8  # both in the fit, and for the variances of new frames
_OTHER_FRAMES = (0.128, 0.096, 0.064, LONG_FRAME)  # seconds
_SOFTENING = 0.75  # the power to which the first estimates' shares are raised
_NEIGHBOURS = 4  # bins to either side, towards whose shares a point's are drawn half way
_LOADING = 3e-5  # of a source's matrix, at each step
_LEAST = 1e-15  # of a variance, where the mixture's is 1


def _pooled(sound: Sound, estimates: Array) -> Array:
    """The sum of what masks find at several frame lengths, which go wrong in different bands."""
    for seconds in _OTHER_FRAMES:
        more = masked(sound, len(estimates), seconds)
        estimates = estimates + more[linear_sum_assignment(estimates @ more.T, maximize=True)[1]]
    return estimates


def _normalised(shapes: Array) -> tuple[Array, Array]:
    """Hermitian and invertible, with a mean diagonal of 1; and what that was."""
    sizes = np.einsum("fkii->fki", shapes).real.mean(axis=2, keepdims=True) + _LEAST
    shapes = (shapes + shapes.conj().mT) / (2 * sizes[..., None])
    return shapes + _LOADING * np.eye(shapes.shape[2]), sizes.astype(np.float32)


def _stepped(variances: Array, ratio: Array) -> Array:
    """A step up the likelihood (Sawada et al., 2013). Neighbours keep it from fitting the noise."""
    variances = variances * np.sqrt(ratio.clip(0)) + _LEAST
    around = nearby(shares_of(variances), _NEIGHBOURS).clip(0) * variances.sum(
        axis=1, keepdims=True
    )
    return (variances + around) / 2


class Room(NamedTuple):
    whitening: Array  # (bins, directions, microphones)
    shapes: Array  # (bins, sources, directions, directions)
    steps: int = STEPS  # with none, the clusters' masks do the separating

    @classmethod
    def of(cls, sound: Sound, estimates: Array) -> "Room":
        estimates = _pooled(sound, estimates)
        spectra = sound.spectra(LONG_FRAME, len(estimates))
        white = spectra.white
        shares = shares_of(power(stft(estimates, spectra.frame)) ** _SOFTENING + _LEAST)
        variances = shares * power(white).mean(axis=1, keepdims=True) + _LEAST
        shapes = _normalised(bins.covariances(directions(white), shares**2))[0]
        for _ in range(STEPS):
            _, ratio, slope = bins.wiener(white, shapes, variances)
            shapes, sizes = _normalised(shapes + shapes @ slope @ shapes / white.shape[3])  # by EM
            variances = _stepped(variances * sizes, ratio)
        return cls(spectra.whitening, shapes)

    def images(self, signals: Array, rate: float) -> Array:
        """(sources, microphones, samples): the parts that add up to these signals.

        Masks share out what the filter does not see, such as a microphone that is a copy.
        """
        frame = 2 * (len(self.shapes) - 1)
        spectra = stft(signals, frame)
        white = bins.filtered(self.whitening, spectra)
        masks = posterior(white, self.shapes, heard_bins(frame, rate))
        variances = masks * power(white).mean(axis=1, keepdims=True) + _LEAST
        for _ in range(self.steps):
            variances = _stepped(variances, bins.wiener(white, self.shapes, variances)[1])
        solved = bins.wiener(white, self.shapes, variances)[0]
        back = np.linalg.pinv(self.whitening) * bool(self.steps)
        unseen = spectra - bins.filtered(back, white)
        images = np.empty((masks.shape[1], *signals.shape), np.float32)
        for k in range(len(images)):
            seen = bins.filtered(back @ self.shapes[:, k], solved) * variances[:, k, None, None]
            images[k] = istft(seen + masks[:, k, None, None] * unseen, signals.shape[1])
        return images
