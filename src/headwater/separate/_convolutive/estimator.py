"""`hw.ConvolutiveICA`: sources that reach the microphones with delays and echoes."""

from functools import partial
from typing import ClassVar, NamedTuple, Self, final

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, means_and_scales
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, silenced
from headwater.core.parallel import serial_blas
from headwater.core.progress import progress
from headwater.core.result import LimitCheck
from headwater.core.validation import Data, RandomState, check_count, check_positive
from headwater.separate._convolutive import filters
from headwater.separate._convolutive.clustering import LONG_FRAME, guided, masked
from headwater.separate._convolutive.evidence import measure
from headwater.separate._convolutive.filters import convolved, separating
from headwater.separate._convolutive.spectra import Sound, check_microphones, excerpts, working
from headwater.separate._convolutive.wiener import STEPS, Room
from headwater.separate.base import DEFAULT_CRITERIA, BaseSeparator, Saved
from headwater.separate.contract import Assumptions, Premise, State
from headwater.separate.spectrograms import (
    CROWDED,
    closest,
    crowding,
    turns,
    unexplained,
    without_pauses,
)

USUAL_RATE = 16_000.0
_FEWEST_SECONDS = 2.0
MOST_SOURCES = 8
# Correlations of envelopes, in the scenes of benchmarks/separate/scenes.py.
_ONE_SOURCE = 0.48  # a lone talker's two halves reach this, or less if one is faint
_SPLIT = 0.3  # the halves of one of several talkers reach this
_DISTINCT = 0.22  # well separated talkers stay below this
_LEFT_OVER = 0.006  # a share of the first microphone's power
_SLIVER = 0.6  # of the sources' mean power: masks can carve this much out of echoes and noise


class Fit(NamedTuple):
    filters: Array | None  # None if there are too few microphones for any
    frame: int
    sources: Array

    @classmethod
    def of(cls, sound: Sound, count: int, sweeps: int) -> "Fit":
        frame = sound.frame(LONG_FRAME, count)
        microphones = len(sound.signals)
        if count == 1:
            return cls(
                np.eye(1, microphones, dtype=np.float32)[..., None], frame, sound.signals[:1]
            )
        with progress(f"Separating {count} sources", 2) as advance:
            estimates = masked(sound, count)
            advance()
            if count > microphones:
                return cls(None, frame, estimates)
            filters, frame = separating(sound, guided(sound, estimates), sweeps)
            advance()
        return cls(filters, frame, convolved(filters, sound.signals))


def _explains_all(fit: Fit, sound: Sound) -> bool:
    """Only spare microphones can show that."""
    if len(fit.sources) >= len(sound.signals):
        return False
    first = sound.signals[:1]
    return unexplained(first - fit.sources.sum(axis=0), first, sound.rate) <= _LEFT_OVER


def _finds_another(more: Fit, fit: Fit, rate: float) -> bool:
    if closest(more.sources, rate) > (_DISTINCT if fit.filters is None else _SPLIT):
        return False
    if more.filters is not None or fit.filters is None:
        return True
    powers = more.sources.var(axis=1)
    substantial = powers.min() > _SLIVER * powers.mean()
    return substantial and crowding(fit.sources, more.sources, rate) > CROWDED


def counting(sound: Sound, sweeps: int) -> Fit:
    """Add sources while something may be left unexplained, and until one would be split in two."""
    fit = Fit.of(sound, 2, sweeps)
    powers = np.square(fit.sources).sum(axis=1)
    if closest(fit.sources, sound.rate) > min(_ONE_SOURCE, _DISTINCT + powers.min() / powers.sum()):
        return Fit.of(sound, 1, sweeps)
    while len(fit.sources) < MOST_SOURCES and not _explains_all(fit, sound):
        more = Fit.of(sound, len(fit.sources) + 1, sweeps)
        if not _finds_another(more, fit, sound.rate):
            break
        fit = more
    return fit


def _pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], axis=-1).astype(np.float32)


@final
class ConvolutiveICA(BaseSeparator):
    """Separate sources that reach the microphones with delays and echoes, as talkers in a room.

    It clusters time-frequency points by the direction that they come from, and refines the result
    into one fixed filter for each source by maximum likelihood. With more sources than microphones
    no such filter exists. Each then gets a spatial covariance at every frequency, and a Wiener
    filter that changes from frame to frame does the separating. Sources must stay in place.

    Parameters
    ----------
    n_components : int, optional
        How many sources, up to 8. By default it is estimated.
    rate : float, optional
        Samples a second. By default that of an MNE recording, and otherwise 16,000.
    dereverberate : bool
        Take out echoes that are later than about 50 ms. It needs a microphone for each source.
    max_iter : int
        How many sweeps refine the filters.
    random_state : ignored
        The fit is deterministic.

    Attributes
    ----------
    n_components_ : int
        Sources are in order of loudness, each as the first working microphone hears it.
    masked_ : bool
        Whether there are more sources than working microphones.
    filters_ : (n_components_, channels, taps) array
        Sources are the centred channels through these, with no delay at the middle tap. It is
        empty if `masked_`.
    responses_ : (channels, n_components_, taps) array
        The filters from the sources back to the channels.
    frame_ : int
        The frame length in samples, which follows the rate and the reverberation.
    rate_ : float
    patterns_ : (channels, n_components_) array
        The root mean square of each source at each microphone.
    explained_variance_ratio_ : (n_components_,) array

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, _ = hw.datasets.room(random_state=0)
    >>> hw.measure.mcc(truth, hw.ConvolutiveICA().fit_transform(X)) > 0.95
    True
    """

    _SAVED: ClassVar[Saved] = {
        **BaseSeparator._SAVED,
        "rank_": int,
        "rate_": float,
        "frame_": int,
        "_first": int,
        "_seconds": float,
        "_taps": int,
        "_response_taps": int,
        "_masked_bins": int,
        "_wiener_steps": int,
        "filters_": ("n_components_", "n_features_in_", "_taps"),
        "responses_": ("n_features_in_", "n_components_", "_response_taps"),
        "_whitening": ("_masked_bins", "rank_", "n_features_in_", "_parts"),
        "_shapes": ("_masked_bins", "n_components_", "rank_", "rank_", "_parts"),
        "patterns_": ("n_features_in_", "n_components_"),
        "explained_variance_ratio_": ("n_components_",),
    }
    _parts = 2  # of a complex number
    mixing_kind_ = "convolutive"
    patterns_: Array

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rate: float | None = None,
        dereverberate: bool = False,
        max_iter: int = 10,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.rate = rate
        self.dereverberate = dereverberate
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None) -> Self:
        """Find the sources.

        Parameters
        ----------
        X : (samples, microphones)
            An array, a DataFrame, or a list of them from one scene. Of a long recording, the fit
            uses up to two minutes of excerpts from all over it.
        y : ignored

        Returns
        -------
        self
        """
        sweeps = check_count("max_iter", self.max_iter)
        count = self.n_components
        count = count if count is None else check_count("n_components", count, 1, MOST_SOURCES)
        rate = X.info["sfreq"] if eeg.is_mne(X) else USUAL_RATE
        rate = float(rate if self.rate is None else check_positive("rate", self.rate))
        data = self._training_data(X).compact()
        check_microphones(data.values.shape[1])
        mean, scale = means_and_scales(data.values)
        with serial_blas():
            (signals,) = without_pauses(excerpts(data, mean, scale.max() or 1.0, rate), rate)
            live = working(signals, rate, data.labels())
            sound = Sound(signals[live], rate)
            fit = counting(sound, sweeps) if count is None else Fit.of(sound, count, sweeps)
            self._keep(sound, fit, signals, live)
        self._remember_channels(X, data)
        self.mean_ = mean
        self.scale_ = scale
        self.patterns_ = self.patterns_ * scale.max()
        self.n_iter_ = sweeps
        self._warn_if_unidentified()
        return self

    def _keep(self, sound: Sound, fit: Fit, signals: Array, live: list[int]) -> None:
        """Finish the fit and store it, for all the `signals` and not just the `live` ones."""
        unmixing, frame, sources = fit
        count = len(sources)
        rank = len(live)
        whitening = np.zeros((0, rank, rank))
        shapes = np.zeros((0, count, rank, rank))
        if unmixing is None:
            if self.dereverberate:
                raise InputError(
                    f"Dereverberation needs a microphone for each source, and there are {rank} for "
                    f"{count}. Do without it, or fit fewer sources."
                )
            unmixing = np.zeros((count, rank, 0), np.float32)
            whitening, shapes, _ = room = Room.of(sound, sources)
            sources = room.images(sound.signals, sound.rate)[:, 0]
        elif self.dereverberate:
            unmixing = filters.dereverberating(sound, unmixing)
            sources = convolved(unmixing, sound.signals)
        order = np.argsort(-sources.var(axis=1))
        among = np.eye(len(signals), dtype=np.float32)[live]
        self.filters_ = np.einsum("klt,lm->kmt", unmixing[order], among)
        self._whitening = _pairs(whitening @ among)
        self._shapes = _pairs(shapes[:, order])
        self.responses_ = filters.responses(sources[order], signals, frame)
        heard = (convolved(self.responses_[:, [k]], sources[[j]]) for k, j in enumerate(order))
        self.patterns_ = np.column_stack([image.std(axis=1, dtype=float) for image in heard])
        self.explained_variance_ratio_ = (self.patterns_**2).sum(axis=0) / signals.var(axis=1).sum()
        self._taps = unmixing.shape[2]
        self._response_taps = self.responses_.shape[2]
        self._masked_bins = len(shapes)
        self._first = live[0]
        self.frame_ = frame
        self.rate_ = sound.rate
        self._seconds = signals.shape[1] / sound.rate
        self.n_components_ = count
        self.rank_ = rank
        self._wiener_steps = STEPS

    @property
    def masked_(self) -> bool:
        return self.n_components_ > self.rank_

    def restore(self, state: State) -> None:
        super().restore(state)
        frames_agree = self._masked_bins == (self.frame_ // 2 + 1) * self.masked_
        sound = self.frame_ > 0 == self.frame_ % 4 and self.rate_ > 0 and self.rank_ > 0
        if not (
            frames_agree
            and sound
            and 0 <= self._wiener_steps <= STEPS
            and self._taps % 2 != self.masked_
        ):
            raise InputError("its filters do not match its frames")
        if not 0 <= self._first < self.n_features_in_ or not self._response_taps % 2:
            raise InputError("its responses do not match its channels")

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        long_enough = Premise(
            LimitCheck.at_least("seconds", self._seconds, _FEWEST_SECONDS),
            f"The recording has {self._seconds:.2g} s of sound at {self.rate_:g} Hz, which is too "
            "short to learn a room from.",
            f"Record at least {_FEWEST_SECONDS:g} s, and if possible 10, or correct the rate.",
        )
        masks = (
            f"There are {self.n_components_} sources for {self.rank_} microphones, so no fixed "
            "filter separates them. Where several sound at once, each takes some of the others."
        )
        return Assumptions(
            frozenset({"position"}),
            "filter",
            context=self.frame_ if self.masked_ else self._taps // 2 + self._response_taps // 2,
            rate=self.rate_,
            refits_decide=False,
            measure=partial(measure, rate=self.rate_, masked=self.masked_, crowding=self._crowding),
            premises=(long_enough,),
            notes=(masks,) if self.masked_ else (),
        )

    def _crowding(self, channels: Array) -> float:
        """The evidence of more sources than microphones, if the model has just as many.

        A dereverberating model is fitted afresh without that, as its sources would differ from
        masked ones.
        """
        if self.n_components_ != self.rank_ or self.rank_ == MOST_SOURCES:
            return 0.0
        centred = ((channels - channels.mean(axis=0)).T / self.scale_.max()).astype(np.float32)
        try:
            with silenced():
                plain = self._unfitted().set_params(dereverberate=False)
                filtered = (plain.fit(channels) if self.dereverberate else self).unmixed(channels)
                heard, filtered = without_pauses(centred, self.rate_, filtered.T)
                live = working(heard, self.rate_, [""] * len(heard))
        except InputError:  # microphones have died
            return 0.0
        return crowding(
            filtered, masked(Sound(heard[live], self.rate_), self.rank_ + 1), self.rate_
        )

    def describe(self) -> str:
        how = "changing filters" if self.masked_ else "filters"
        said = f"{how} from {counted(self.rank_, 'microphone')}"
        said += f", in frames of {1000 * self.frame_ / self.rate_:.0f} ms"
        if self.dereverberate:
            said += ", dereverberated"
        return said if self.n_components else f"{said}; the number of sources was estimated"

    def _images(self, run: Array) -> Array:
        """(sources, samples, channels): each source as each microphone hears it."""
        room = Room(self._whitening @ [1, 1j], self._shapes @ [1, 1j], self._wiener_steps)
        unit = self.scale_.max()
        return unit * room.images(np.nan_to_num(run - self.mean_).T / unit, self.rate_).mT

    def unmixed(self, run: Array) -> Array:
        if self.masked_:
            return self._images(run)[..., self._first].T
        return convolved(self.filters_, np.nan_to_num(run - self.mean_).T).T

    def speaking_times(self, X: Data) -> list[Array]:
        """Find when each source sounds, by its loudness. Speech is not told from other sound.

        Parameters
        ----------
        X : (samples, microphones)

        Returns
        -------
        list of (turns, 2) arrays
            For each source, the seconds at which its turns start and end. Gaps under 0.3 s are
            part of a turn.
        """
        return turns(np.asarray(self.transform(X)), self.rate_)

    def mixed(self, sources: Array) -> Array:
        return convolved(self.responses_, sources.T.astype(float)).T + self.mean_

    def contribution(self, run: Array, components: list[int]) -> Array:
        if not components:
            return np.zeros(run.shape)
        if self.masked_:
            return self._images(run)[components].sum(axis=0)
        return convolved(self.responses_[:, components], self.unmixed(run)[:, components].T).T

    def _unfitted(self) -> Self:
        return super()._unfitted().set_params(rate=self.rate_)
