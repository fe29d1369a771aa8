"""Known sources, and what linear, nonlinear and convolutive mixing make of them."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import signal
from scipy.stats import ortho_group

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.core.validation import RandomState, check_count, check_positive, generator


class Mixed(NamedTuple):
    """Sources and their mixture. Rows are samples.

    Attributes
    ----------
    sources : (n, d) array
        The truth.
    observed : (n, channels) array
        What a method is given; for `sprites`, images.
    auxiliary : (n,) array or None
        A variable that the sources' distribution depends on.
    """

    sources: Array
    observed: Array
    auxiliary: Array | None = None


def linear(
    d: int = 8, n: int = 20_000, *, gaussians: int = 0, random_state: RandomState = None
) -> Mixed:
    """Heavy-tailed, flat, bimodal and skewed sources in turn, through a random matrix.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    gaussians : int
        How many of the last sources are Gaussian; two or more cannot be told apart.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n, d). The sources have mean 0 and variance 1.

    Examples
    --------
    >>> import headwater as hw
    >>> sources, observed, _ = hw.datasets.linear(d=3, n=500, random_state=0)
    >>> observed.shape
    (500, 3)
    """
    check_count("gaussians", gaussians, 0, check_count("d", d))
    rng = generator(random_state)
    n = check_count("n", n, 2)
    samplers = [
        lambda: rng.laplace(size=n),
        lambda: rng.uniform(size=n),
        lambda: rng.choice([-1.0, 1.0], n) + 0.4 * rng.normal(size=n),
        lambda: rng.exponential(size=n),
    ]
    columns = [samplers[i % 4]() for i in range(d - gaussians)]
    columns += [rng.normal(size=n) for _ in range(gaussians)]
    sources = standardise(np.column_stack(columns))
    return Mixed(sources, sources @ rng.normal(size=(d, d)))


def signals(*, random_state: RandomState = None) -> Mixed:
    """Forty seconds at 250 Hz: a pulse, a hum, a sawtooth, bursts and two Gaussian noises.

    The first four can be recovered from the six channels; the two noises cannot.

    Parameters
    ----------
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (10000, 6).
    """
    rng = generator(random_state)
    time = np.arange(10_000) / 250

    def phase(hertz: float) -> Array:
        return np.cumsum(hertz / 250 * (1 + 0.3 * rng.normal(size=len(time)))) % 1

    pulse = np.exp(-(((phase(1.2) - 0.5) / 0.02) ** 2))
    hum = np.sin(2 * np.pi * 50.03 * time)
    bursts = (phase(0.37) < 0.3) * rng.normal(size=len(time))
    clean = standardise(np.column_stack([pulse, hum, phase(2.9), bursts]))
    noise = rng.normal(size=(len(time), 6))
    sources = standardise(np.column_stack([clean + 0.05 * noise[:, :4], noise[:, 4:]]))
    return Mixed(sources, sources @ rng.normal(size=(6, 6)))


def moebius(
    d: int = 5, n: int = 10_000, *, near_pole: bool = False, random_state: RandomState = None
) -> Mixed:
    """Uniform sources through a conformal map.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    near_pole : bool
        Put the pole 0.25 off one face of the unit cube. Otherwise it is drawn as in Gresele et al.
        (2021), which for d ≥ 5 is so far away that the mixture is nearly linear.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n, d).
    """
    rng = generator(random_state)
    d = check_count("d", d, 2)
    n = check_count("n", n, 2)
    if near_pole:
        pole = rng.uniform(-0.5, 0.5, d)
        pole[rng.integers(d)] = 0.75
    else:
        pole = rng.normal(size=d)
        while np.abs(pole).min() <= 0.5:
            inside = np.abs(pole) <= 0.5
            pole[inside] = rng.normal(size=inside.sum())
    sources = rng.uniform(-0.5, 0.5, (n, d))
    offset = sources - pole
    x = offset / (offset**2).sum(1, keepdims=True) @ ortho_group.rvs(d, random_state=rng)
    return Mixed(sources, x - x.mean(0))


def curvilinear(d: int = 2, n: int = 10_000, *, random_state: RandomState = None) -> Mixed:
    """Uniform sources read as polar (d=2) or spherical (d=3) coordinates.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n, d).
    """
    check_count("d", d, 2, 3)
    rng = generator(random_state)
    s = rng.uniform(size=(check_count("n", n, 2), d))
    if d == 2:
        radius = 0.6 + s[:, 0]
        angle = 2.8 * s[:, 1]
        direction = [np.cos(angle), np.sin(angle)]
    else:
        radius = 0.6 + 1.2 * s[:, 0]
        tilt = 0.6 + 1.9 * s[:, 1]
        turn = 2.4 * s[:, 2]
        direction = [np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)]
    x = radius[:, None] * np.column_stack(direction)
    return Mixed(s, x @ ortho_group.rvs(d, random_state=rng))


def post_nonlinear(d: int = 3, n: int = 10_000, *, random_state: RandomState = None) -> Mixed:
    """The sources of `linear`, rotated, at sensors that saturate, expand and compress in turn.

    Parameters
    ----------
    d, n : int
        The numbers of sources and of rows.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` and `observed` are (n, d).
    """
    rng = generator(random_state)
    sources = linear(check_count("d", d, 2), n, random_state=rng).sources
    x = standardise(sources @ ortho_group.rvs(d, random_state=rng))
    curves = (lambda v: np.tanh(0.7 * v), lambda v: v + 0.15 * v**3, lambda v: np.arcsinh(3 * v))
    return Mixed(sources, np.column_stack([curves[k % 3](x[:, k]) for k in range(d)]))


_ROOM = np.array([6.0, 4.5, 2.8])  # metres
_SPEED = 343.0  # of sound, in metres a second
_PITCHES = (110, 210, 150, 260, 90, 180, 130, 235)  # of each talker, in hertz
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))  # formants
_LONGEST_ECHO = 1.0  # seconds; the reflections to add up grow as its cube
_LOWEST_RATE = 8000  # which still holds the highest formant
_FINER = 4  # times the rate, for the reflections' times of arrival


def _syllable(pitch: float, rate: float, rng: Generator) -> Array:
    """A gliding vowel, which may follow a hiss."""
    samples = round(rng.uniform(0.12, 0.32) * rate)
    first, last = pitch * rng.uniform(0.8, 1.25, 2)
    cycles = np.cumsum(np.linspace(first, last, samples) / rate)
    glottis = cycles % 1 - 0.5 + 0.05 * rng.normal(size=samples)
    formants = np.multiply(_VOWELS[rng.integers(len(_VOWELS))], rng.uniform(0.9, 1.15))
    peaks = (signal.iirpeak(hertz, hertz / 110, rate) for hertz in formants)
    vowel = 0.15 * glottis + sum(signal.lfilter(*peak, glottis) for peak in peaks)
    hiss = 0.03 * np.diff(rng.normal(size=round(0.08 * rate * rng.integers(2)) + 1))
    parts = (part * signal.windows.tukey(len(part), 0.6) for part in (hiss, vowel))
    return rng.uniform(0.4, 1) * np.concatenate(list(parts))


def _voice(pitch: float, samples: int, rate: float, rng: Generator) -> Array:
    parts = [np.zeros(round(rng.uniform(0, 0.1) * min(rate, samples)))]
    while sum(map(len, parts)) < samples:
        pause = rng.uniform(0.15, 0.5) if rng.random() < 0.25 else 0.02
        parts += [_syllable(pitch, rate, rng), np.zeros(round(pause * rate))]
    return np.concatenate(parts)[:samples]


def _response(talker: Array, microphone: Array, seconds: float, rate: float) -> Array:
    """By the image method (Allen and Berkley, 1979), with Eyring's formula for the walls."""
    reach = _SPEED * seconds + np.linalg.norm(_ROOM)
    area = 2 * (_ROOM * np.roll(_ROOM, 1)).sum()
    kept = np.exp(-0.161 * _ROOM.prod() / (2 * area * seconds)) if seconds else 0.0
    orders = np.ix_(*(np.arange(-int(reach / side), int(reach / side) + 1) for side in _ROOM))
    offsets = (
        k * side + np.where(k % 2, side - at, at) - to
        for k, side, at, to in zip(orders, _ROOM, talker, microphone, strict=True)
    )
    distance = np.sqrt(sum(offset**2 for offset in offsets))
    gain = kept ** sum(map(np.abs, orders)) / distance
    near = distance < reach
    arrivals = (distance[near] / _SPEED * rate * _FINER).round().astype(int)
    taps = np.bincount(arrivals, gain[near], int(reach / _SPEED * rate * _FINER) + 2)
    # Reflections are all positive, and would pile up into a hum below any voice.
    return signal.lfilter(
        *signal.butter(2, 80, "high", fs=rate), signal.resample_poly(taps, 1, _FINER)
    )


def room(
    n_talkers: int = 2,
    n_microphones: int = 2,
    *,
    seconds: float = 8.0,
    reverberation: float = 0.2,
    rate: float = 16_000,
    random_state: RandomState = None,
) -> Mixed:
    """Synthetic voices around a ring of microphones in a room, with noise 40 dB down.

    Parameters
    ----------
    n_talkers, n_microphones : int
        Up to 8 talkers, who are equally loud.
    seconds : float
    reverberation : float
        The seconds in which echoes fade by 60 dB, from 0 to 1.
    rate : float
        Samples a second, from 8,000.
    random_state : int or Generator, optional

    Returns
    -------
    Mixed
        `sources` is each talker as the first microphone hears them.
    """
    rng = generator(random_state)
    count = check_count("n_talkers", n_talkers, most=len(_PITCHES))
    rate = check_positive("rate", rate)
    reverberation = check_positive("reverberation", reverberation, or_zero=True)
    if rate < _LOWEST_RATE or reverberation > _LONGEST_ECHO:
        raise InputError(
            f"reverberation is {reverberation:g} and rate {rate:g}. The limits are "
            f"{_LONGEST_ECHO:g} s and at least {_LOWEST_RATE:,} Hz."
        )
    samples = max(round(check_positive("seconds", seconds) * rate), 2)

    def around(angles: Array, radius: float) -> Array:
        return [2.7, 2.0, 1.3] + radius * np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)

    ring = np.linspace(0, 2 * np.pi, check_count("n_microphones", n_microphones), endpoint=False)
    seats = np.pi * (np.arange(count) + rng.uniform(0.35, 0.65, count)) / count
    talkers = around(seats, 1.2)
    microphones = around(ring, 0.08)
    voices = standardise(np.column_stack([_voice(p, samples, rate, rng) for p in _PITCHES[:count]]))
    images = np.empty((count, n_microphones, samples))
    for k, m in product(range(count), range(n_microphones)):
        response = _response(talkers[k], microphones[m], reverberation, rate)
        images[k, m] = signal.oaconvolve(voices[:, k], response)[:samples]
    images /= images.std(axis=(1, 2), keepdims=True) + 1e-300
    return Mixed(images[:, 0].T, images.sum(axis=0).T + 0.01 * rng.normal(size=images.shape[:0:-1]))
