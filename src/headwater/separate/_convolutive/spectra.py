"""What a fit listens to: the microphones that work, excerpts of them, and their white spectra."""

from dataclasses import dataclass

import numpy as np
from numpy.random import default_rng

from headwater.core.arrays import Array, release
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.validation import Observed
from headwater.kernels import bins
from headwater.kernels.stft import OVERLAP, frame_near, istft, power, stft
from headwater.separate.spectrograms import heard_bins

_WEAKEST = 1e-6  # of a bin's directions, relative to its strongest


def directions(white: Array) -> Array:
    """Each time-frequency point at unit length."""
    return white / np.sqrt(power(white).sum(axis=1) + 1e-20)[:, None, None]


@dataclass(frozen=True)
class Spectra:
    first: Array  # the first microphone's own
    whitening: Array  # (bins, directions, microphones), the strongest direction first
    white: Array
    samples: int
    heard: int  # how many bins lie in the speech band

    @property
    def frame(self) -> int:
        return 2 * (len(self.white) - 1)

    def masked(self, masks: Array) -> Array:
        """The signals that these masks leave of the first microphone."""
        return istft(masks[:, :, None] * self.first, self.samples)


@dataclass(frozen=True)
class Sound:
    """What a fit learns from."""

    signals: Array  # (microphones, samples) of float32
    rate: float

    def width(self, count: int) -> int:
        """How many of each bin's directions to use for so many sources. More would overfit."""
        microphones, samples = self.signals.shape
        return min(microphones, max(count + 1, min(3 + int(samples / self.rate / 5), 6)))

    def frame(self, seconds: float, count: int) -> int:
        """The samples in a frame this long, or in the longest that the recording allows."""
        most = min(seconds * self.rate, self.signals.shape[1] / (8 + 1.5 * self.width(count)))
        return frame_near(most)

    def spectra(self, seconds: float, count: int) -> Spectra:
        frame = self.frame(seconds, count)
        raw = stft(self.signals, frame)
        strengths, axes = np.linalg.eigh(bins.covariances(raw)[:, 0] / raw.shape[3])
        sizes = np.sqrt(strengths.clip(0) + _WEAKEST * strengths[:, -1:] + 1e-20)
        whitening = (axes.conj() / sizes[:, None]).mT[:, ::-1][:, : self.width(count)]
        white = bins.filtered(whitening, raw)
        heard = heard_bins(frame, self.rate)
        return Spectra(raw[:, :1].copy(), whitening, white, self.signals.shape[1], heard)


MOST_MICROPHONES = 16
# A fit listens to at most so many seconds and values, in so many excerpts.
_MOST_SECONDS = 120
_MOST_CELLS = 2**24
_EXCERPTS = 12
_FADE = 0.01  # seconds, at either end of an excerpt
_SILENT = 1e-3  # of the energy of a loud excerpt
_COPY = 2e-4  # the share of its power, above any rumble, by which a filtered copy differs
# A dead microphone hisses: it is unrelated to the others, and much quieter or steadier.
_UNRELATED = 0.15  # the share of it that another explains
_QUIET = 0.2  # of the loudest one's level
_STEADY = 0.25  # of the most that another's loudness varies


def _pieces(data: Observed, rate: float) -> list[Array]:
    """All the runs, or excerpts that are spread evenly over what is not silent."""
    most = min(round(_MOST_SECONDS * rate), _MOST_CELLS // data.values.shape[1])
    if len(data.values) <= most:
        return data.runs()
    length = max(most // _EXCERPTS, 1)  # long, since echoes do not follow across a join
    pieces = [run[at : at + length] for run in data.runs() for at in range(0, len(run), length)]
    energy = np.empty(len(pieces))
    for k, piece in enumerate(pieces):
        energy[k] = len(piece) * piece[::7].var(axis=0, dtype=float).sum()
        release(piece)
    heard = np.flatnonzero(energy >= _SILENT * np.quantile(energy[energy >= energy.mean()], 0.5))
    wanted = min(len(heard), most * len(heard) // sum(len(pieces[k]) for k in heard))
    rng = default_rng(0)  # a fixed stride could lock on to a loop
    return [pieces[rng.choice(near)] for near in np.array_split(heard, max(wanted, 1))]


def excerpts(data: Observed, mean: Array, unit: float, rate: float) -> Array:
    """(channels, samples) in that unit. Pieces fade out and in, so that no join clicks."""
    parts = []
    pieces = _pieces(data, rate)
    for piece in pieces:
        part = np.ascontiguousarray(((piece - mean) / unit).T, np.float32)
        parts.append(part)
        release(piece)
        if len(pieces) > 1:
            at = np.arange(1, len(piece) + 1)
            inside = np.minimum(at, at[::-1])
            part *= np.minimum(inside / max(min(_FADE * rate, len(piece) / 8), 1), 1)
    return np.hstack(parts)


def _relatedness(spectra: Array) -> Array:
    """[i, j]: the share of channel i that a filter of channel j explains."""
    cross = bins.covariances(spectra)[:, 0]
    powers = np.einsum("fii->fi", cross).real + 1e-30
    explained = (np.abs(cross) ** 2 / powers[:, None]).sum(axis=0) / powers.sum(axis=0)[:, None]
    return explained * (1 - np.eye(len(explained)))


def _hissing(spectra: Array, frames: int, level: Array) -> Array:
    energies = power(spectra).sum(axis=0)[:, OVERLAP : frames - OVERLAP] + 1e-30
    changes = np.log(energies).std(axis=1) if energies.size else np.ones_like(level)
    odd = (level < _QUIET * level.max()) | (changes < _STEADY * min(changes[level > 0].max(), 1))
    return odd & (_relatedness(spectra).max(axis=1) < _UNRELATED)


def check_microphones(count: int) -> None:
    if count < 2:
        raise InputError(
            "The recording is mono (n_features = 1). Sources are told apart by where they are, "
            "which takes at least 2 microphones. Pass channels that were recorded together."
        )
    if count > MOST_MICROPHONES:
        raise InputError(
            f"There are {count:,} channels, and the limit is {MOST_MICROPHONES} microphones. "
            "Choose some that are far apart."
        )


def working(signals: Array, rate: float, labels: list[str]) -> list[int]:
    """The microphones that are neither dead nor copies of another."""
    level = signals.std(axis=1, dtype=float)
    if not level.any():
        raise InputError("The recording is silent: every channel is constant. Check the file.")
    frame = frame_near(min(0.128 * rate, signals.shape[1] / 64))
    spectra = stft(signals, frame)[frame // 160 :]
    dead = (level == 0) | _hissing(spectra, OVERLAP * signals.shape[1] // frame, level)
    same = _relatedness(spectra) > 1 - _COPY
    faults = list[str]()
    kept = list[int]()
    for k, label in enumerate(labels):
        if dead[k]:
            faults.append(f"{label} is {'constant' if level[k] == 0 else 'only noise'}")
        elif same[k, kept].any():
            faults.append(f"{label} is a copy of {labels[kept[same[k, kept].argmax()]]}")
        else:
            kept.append(k)
    if len(kept) < 2:
        mono = "" if dead.any() else ", as in a mono file that was saved as stereo"
        raise InputError(
            f"Only one microphone works: {listing(faults)}{mono}. Sources are told apart by where "
            "they are, which takes at least 2. Use a recording from separate microphones."
        )
    if faults:
        first = f" Sources are given as {labels[kept[0]]} hears them." if kept[0] else ""
        warn(f"The fit uses {counted(len(kept), 'microphone')}, since {listing(faults)}.{first}")
    return kept
