"""Random problems with known sources: laws, sizes, time structure, and ways to break the theory.

The audit's calibration is fitted on the families in DEVELOPMENT, and never sees those in HELD_OUT.
Each family draws the true sources and the data from a generator.
"""

from functools import cache, partial

import numpy as np
from scipy import signal
from scipy.io import wavfile
from scipy.stats import zscore

import headwater as hw
from benchmarks.common import data_file
from headwater.datasets._networks import smooth_mixing

LAWS = {
    "laplace": lambda rng, n: rng.laplace(size=n),
    "uniform": lambda rng, n: rng.uniform(size=n),
    "bimodal": lambda rng, n: rng.choice([-1.0, 1.0], n) + 0.4 * rng.normal(size=n),
    "exponential": lambda rng, n: rng.exponential(size=n),
}
OTHER_LAWS = {
    "student": lambda rng, n: rng.standard_t(rng.uniform(4, 8), n),
    "gamma": lambda rng, n: rng.gamma(rng.uniform(0.5, 2), size=n),
    "arcsine": lambda rng, n: rng.beta(0.5, 0.5, n),
    "sparse": lambda rng, n: rng.normal(size=n) * (rng.random(n) < rng.uniform(0.1, 0.4)),
    "autoregressive": lambda rng, n: signal.lfilter(
        [1], [1, -rng.uniform(0.2, 0.7)], rng.laplace(size=n)
    ),
    "modulated": lambda rng, n: (
        rng.normal(size=n)
        * np.exp(np.interp(np.arange(n), np.linspace(0, n, 60), rng.normal(size=60)) * 0.7)
    ),
}
# The file of measured responses, the talkers and the microphones.
ROOMS = [
    ("surrey_office", 2, 2),
    ("reverb_small1", 2, 2),
    ("reverb_medium1", 2, 4),
    ("reverb_large1", 2, 4),
    ("polimi_office", 3, 4),
]


@cache
def recordings(n=120_000):
    """Five talkers, then two pieces of music."""
    names = ["librispeech_198", "librispeech_3436", "librispeech_5703", "*_aew_*", "*_axb_*"]
    files = [sorted(data_file("audio").glob(f"{x}.wav")) for x in (*names, "trumpet", "vibe_ace")]
    clips = [np.concatenate([wavfile.read(path)[1] for path in paths]) for paths in files]
    return zscore(np.column_stack([np.resize(clip, n) for clip in clips]).astype(float))


def talkers(rng, d):
    return recordings()[:, rng.permutation(5)[:d]]


def with_music(rng, d):
    return recordings()[:, [rng.integers(5, 7), *rng.permutation(5)[: d - 1]]]


def draws(rng, d, n=20_000):
    return zscore(np.column_stack([[*LAWS.values()][k % 4](rng, n) for k in range(d)]))


def others(rng, d):
    n, laws = int(np.geomspace(3000, 60_000, 20)[rng.integers(20)]), [*OTHER_LAWS.values()]
    return zscore(np.column_stack([laws[k](rng, n) for k in rng.integers(len(laws), size=d)]))


def imperfect(sources, cases, rng):
    """`cases` hold the numbers of sources and of channels, and the noise in dB."""
    d, channels, snr = cases[rng.integers(len(cases))]
    truth = sources(rng, d)
    x = truth @ rng.normal(size=(d, channels))
    return truth, x + (snr is not None) * x.std() * 10 ** (-(snr or 0) / 20) * rng.normal(
        size=x.shape
    )


def clean(rng):
    """Most of these have Gaussian sources, which give the wrong components."""
    d = rng.integers(4, 13)
    gaussians = rng.choice([0, 1, 2, 3, d - 2, d - 1, d - 1, d])
    return hw.datasets.linear(d, 20_000, gaussians=gaussians, random_state=rng)[:2]


def heard(sources, responses, rng):
    images = signal.fftconvolve(sources.T[:, None], responses, axes=-1)[..., : len(sources)]
    images /= images.std(axis=(1, 2), keepdims=True)
    x = images.sum(axis=0).T
    # A talker as any microphone hears it counts as a true source.
    return images.reshape(-1, len(sources)).T, x + 0.01 * rng.normal(size=x.shape)


def measured_room(rng):
    name, d, microphones = ROOMS[rng.integers(len(ROOMS))]
    responses = np.load(data_file(f"rooms/{name}.npz"))["rir"]
    places = rng.permutation(len(responses))[:d]
    if name.startswith("reverb"):  # even and odd places lie in two directions
        places = 2 * rng.integers(2, size=2) + [0, 1]
    chosen = responses[places][:, :: responses.shape[1] // microphones][:, :microphones]
    return heard(talkers(rng, d), chosen, rng)


def simulated_room(rng):
    import pyroomacoustics as pra

    size, centre = rng.uniform([4, 4, 2.5], [8, 6, 3.2]), np.array([2.0, 2.0, 1.3])
    absorption, order = pra.inverse_sabine(rng.uniform(0.15, 0.5), size)
    room = pra.ShoeBox(size, 16_000, max_order=min(order, 20), materials=pra.Material(absorption))
    for angle in rng.uniform(0, 2 * np.pi) + np.array([0, rng.uniform(0.8, 2.4)]):
        room.add_source(
            centre + rng.uniform(0.7, 1.6) * np.array([np.cos(angle), np.sin(angle), 0])
        )
    room.add_microphone_array(np.c_[centre, centre + np.array([rng.uniform(0.02, 0.08), 0, 0])])
    room.compute_rir()
    taps = min(len(response) for row in room.rir for response in row)
    responses = np.array([[response[:taps] for response in row] for row in room.rir])
    return heard(talkers(rng, 2), responses.swapaxes(0, 1), rng)


def mixed(rng, sources=others, extra=0, most=8):
    d = rng.integers(2, most + 1)
    truth = sources(rng, d + extra)
    return truth, truth @ rng.normal(size=(d + extra, d))


def noisy(sources, rng):
    """Coloured, and of unequal strength in the channels."""
    truth, x = mixed(rng, sources, most=4)
    noise = zscore(signal.lfilter([1], [1, -rng.uniform(0, 0.9)], rng.normal(size=x.shape), axis=0))
    return truth, x + x.std() * 10 ** -rng.uniform(0.5, 1.3) * rng.uniform(
        0.7, 1.4, x.shape[1]
    ) * noise


def delayed(rng):
    truth = [others, with_music][rng.integers(2)](rng, d := rng.integers(2, 5))
    weights, lags = rng.normal(size=(d, d)), rng.integers(rng.integers(2, 30), size=(d, d))
    copies = np.array(
        [[np.roll(s, lag) for lag in own] for s, own in zip(truth.T, lags, strict=True)]
    )
    return copies.reshape(d * d, -1).T, np.einsum("sc,scn->nc", weights, copies)


def drifting(rng):
    """The mixing turns slowly, and the channels wander."""
    truth, x = mixed(rng, most=6)
    change = truth @ rng.normal(size=(x.shape[1],) * 2) * np.linspace(-1, 1, len(x))[:, None]
    wander = zscore(rng.normal(size=x.shape).cumsum(axis=0))
    return truth, x + rng.uniform(0, 0.6) * change + rng.uniform(0, 0.5) * wander


def with_outliers(rng):
    truth, x = mixed(rng, most=6)
    hit = rng.random(x.shape) < 10 ** rng.uniform(-3.5, -2)
    return truth, x + hit * rng.normal(size=x.shape) * rng.uniform(3, 15) * x.std()


def nonlinear(rng):
    truth = others(rng, rng.integers(2, 7))
    return truth, smooth_mixing(truth, rng.integers(2, 4), rng)


# From here on, all is held out.


def shared(rng, dependent=False):
    """Linear views with noise of their own. Gaussian sources may also cause each other."""
    d, count, n = rng.integers(2, 5), rng.integers(2, 7), 4000
    truth = zscore(rng.normal(size=(n, d))) if dependent or rng.random() < 0.3 else draws(rng, d, n)
    if dependent:
        truth = zscore(truth @ (np.eye(d) + np.triu(rng.uniform(0, 1.2, (d, d)), 1)))
    levels = rng.uniform(0.1, rng.uniform(0.3, 1.5), (count, d))
    return truth, [
        (truth + level * rng.normal(size=(n, d))) @ rng.normal(size=(d, d)) for level in levels
    ]


NEW_LAWS = {
    "triangular": lambda rng, n: rng.triangular(0, rng.random(), 1, n),
    "lognormal": lambda rng, n: rng.lognormal(sigma=rng.uniform(0.4, 0.9), size=n),
    "counts": lambda rng, n: rng.poisson(rng.uniform(0.3, 3), n),
    "tone": lambda rng, n: np.sin(np.cumsum(rng.uniform(0.1, 1) + 0.1 * rng.normal(size=n))),
    "trimodal": lambda rng, n: rng.integers(3, size=n) + 0.2 * rng.normal(size=n),
    "weibull": lambda rng, n: rng.weibull(rng.uniform(0.8, 1.6), n),
    "bursts": lambda rng, n: signal.lfilter(
        [1], [1, -0.9], rng.laplace(size=n) * (rng.random(n) < 0.02)
    ),
}


def new(rng, d):
    n, laws = int(np.geomspace(3000, 30_000, 20)[rng.integers(20)]), [*NEW_LAWS.values()]
    return zscore(np.column_stack([laws[k](rng, n) for k in rng.integers(len(laws), size=d)]))


def with_noise(rng, correlated=False, tails=np.inf, spare=0):
    """Noise 8 to 25 dB down, which the channels may share, or which has Student's tails."""
    d = rng.integers(2, 7)
    truth = new(rng, d)
    x = truth @ rng.normal(size=(d, d + spare))
    noise = rng.standard_t(min(tails, 1e6), x.shape)
    if correlated:
        noise = noise @ rng.normal(size=(d + spare,) * 2)
    return truth, x + x.std() * 10 ** -rng.uniform(0.4, 1.25) * noise / noise.std()


def faint(rng):
    """One source hardly rises above the noise."""
    truth = new(rng, d := rng.integers(2, 6))
    x = truth * np.r_[rng.uniform(0.02, 0.3), np.ones(d - 1)] @ rng.normal(size=(d, d))
    return truth, x + 0.1 * rng.normal(size=x.shape)


def saturated(rng):
    """Sensors that clip, and round to a few bits."""
    truth, x = mixed(rng, new, most=5)
    step = rng.uniform(0.02, 0.3)
    return truth, np.round(zscore(x).clip(*np.array([-1, 1]) * rng.uniform(1, 2.5)) / step)


def jumping(rng):
    """Part of the way through, the sensors move."""
    truth, x = mixed(rng, new, most=5)
    late = np.arange(len(x))[:, None] > rng.uniform(0.3, 0.8) * len(x)
    return truth, x + late * rng.uniform(0.1, 0.8) * truth @ rng.normal(size=(x.shape[1],) * 2)


def loud_together(rng):
    """Nothing is wrong, but all the sources follow one envelope."""
    truth = draws(rng, d := rng.integers(3, 7), 10_000)
    truth = zscore(truth * np.exp(0.5 * rng.normal(size=(100, 1))).repeat(100, axis=0))
    return truth, truth @ rng.normal(size=(d, d))


def rhythms(rng):
    """Gaussian sources that differ in their spectra alone, under coloured noise."""
    poles = rng.permutation([-0.6, 0.1, 0.6, 0.95])[: rng.integers(2, 5)]
    truth = zscore(
        np.column_stack([signal.lfilter([1], [1, -a], rng.normal(size=10_000)) for a in poles])
    )
    x = truth @ rng.normal(size=(len(poles), len(poles) + rng.integers(3)))
    noise = zscore(signal.lfilter([1], [1, -rng.uniform(0, 0.9)], rng.normal(size=x.shape), axis=0))
    return truth, x + x.std() * 10 ** -rng.uniform(0.4, 1.5) * noise


def views_with_sensor_noise(rng):
    """The noise is added to each view's channels, and not to its sources."""
    truth = new(rng, d := rng.integers(2, 5))[:4000]
    views = [truth @ rng.normal(size=(d, d)) for _ in range(rng.integers(2, 6))]
    return truth, [x + rng.uniform(0.1, 0.6) * rng.normal(size=x.shape) for x in views]


NOISE = [(3, 3, 10), (3, 3, 20)]
EXTRA = [(3, 2, None), (4, 3, None), (5, 3, None), (5, 4, None)]
DEVELOPMENT = {
    "clean, 20,000 rows": lambda rng: hw.datasets.linear(6, 20_000, random_state=rng)[:2],
    "clean, 5,000 rows": lambda rng: hw.datasets.linear(6, 5000, random_state=rng)[:2],
    "clean, with Gaussian sources": clean,
    "other laws, clean": partial(mixed, most=12),
    "talkers, noise": partial(imperfect, talkers, NOISE),
    "talkers, extra sources": partial(imperfect, talkers, EXTRA),
    "music, extra source": partial(mixed, sources=with_music, extra=1, most=4),
    "music, coloured noise": partial(noisy, with_music),
    "independent draws, noise": partial(imperfect, draws, NOISE),
    "independent draws, extra sources": partial(imperfect, draws, EXTRA),
    "other laws, extra source": partial(mixed, extra=1, most=5),
    "other laws, coloured noise": partial(noisy, others),
    "echoes, measured": measured_room,
    "delays": delayed,
    "drift": drifting,
    "outliers": with_outliers,
    "nonlinear mixing": nonlinear,
}
HELD_OUT = {
    "new laws, clean": partial(mixed, sources=new),
    "new laws, two extra sources": partial(mixed, sources=new, extra=2, most=5),
    "correlated noise": partial(with_noise, correlated=True),
    "heavy-tailed noise": partial(with_noise, tails=3),
    "spare channels, noise": partial(with_noise, spare=2),
    "a faint source": faint,
    "saturated sensors": saturated,
    "sensors that jump": jumping,
    "loud together": loud_together,
    "echoes, simulated": simulated_room,
    "SOBI, coloured noise": rhythms,
    "views": shared,
    "views, dependent sources": partial(shared, dependent=True),
    "views, sensor noise": views_with_sensor_noise,
}
