"""Real talkers in measured and simulated rooms, and the score of their separation.

A scene is the talkers as the first microphone hears them, and the microphones. The constants for
sound and the audit's calibration were set on STANDARD and HARDER, with seeds under 200. Only those
of crowding and of counting one talker were also set on rooms of HELD_OUT.
"""

from functools import partial

import numpy as np
import soundfile
from scipy import linalg, signal

from benchmarks.common import data_file
from benchmarks.separate.grammar import recordings, talkers, with_music

RATE = 16_000


def measured(rng, file, count, microphones):
    """(talkers, microphones, taps)."""
    responses = np.load(data_file(f"rooms/{file}.npz"))["rir"]
    if file.startswith("reverb") and count == 2:  # even and odd places lie in two directions
        places = 2 * rng.integers(2, size=2) + [0, 1]
    elif count + 1 < len(responses) // 2:
        spacing = len(responses) // (count + 1)
        places = rng.integers(spacing) + (spacing + 1) * np.arange(count)
    else:
        places = rng.permutation(len(responses))[:count]
    return responses[places][:, np.arange(microphones) * (responses.shape[1] // microphones)]


def simulated(rng, count, microphones):
    import pyroomacoustics as pra

    size, centre = rng.uniform([4, 4, 2.5], [8, 6, 3.2]), np.array([2.0, 2.0, 1.3])
    absorption, order = pra.inverse_sabine(rng.uniform(0.15, 0.6), size)
    room = pra.ShoeBox(size, RATE, max_order=min(order, 24), materials=pra.Material(absorption))
    for angle in rng.uniform(0, 2 * np.pi) + np.cumsum(rng.uniform(0.5, 1.8, count)):
        room.add_source(
            centre + rng.uniform(0.7, 1.7) * np.array([np.cos(angle), np.sin(angle), 0])
        )
    ring = pra.circular_2D_array(centre[:2], microphones, 0, rng.uniform(0.02, 0.1))
    room.add_microphone_array(np.vstack([ring, np.full(microphones, centre[2])]))
    room.compute_rir()
    taps = min(len(response) for row in room.rir for response in row)
    return np.array([[response[:taps] for response in row] for row in room.rir]).swapaxes(0, 1)


def images(sources, responses):
    """(talkers, samples, microphones), equally loud."""
    made = signal.fftconvolve(sources.T[:, None], responses, axes=-1)[..., : len(sources)]
    return (made / made.std(axis=(1, 2), keepdims=True)).transpose(0, 2, 1)


def scene(file, count, microphones, seed, sounds=talkers, noise=0.01, seconds=7.5, quiet=1.0):
    rng = np.random.default_rng(seed)
    responses = (partial(measured, rng, file) if file else partial(simulated, rng))(
        count, microphones
    )
    heard = images(sounds(rng, count)[: round(seconds * RATE)], responses)
    heard[-1] *= quiet
    return heard[..., 0].T, heard.sum(axis=0) + noise * rng.normal(size=heard.shape[1:])


def moving(file, seed):
    """Half way through, the first of two talkers goes to another place."""
    rng = np.random.default_rng(seed)
    responses, both = measured(rng, file, 3, 2), talkers(rng, 2)
    early = np.arange(len(both)) < len(both) / 2
    heard = images(both[:, [0, 0, 1]] * np.c_[early, ~early, early | ~early], responses)
    heard = np.stack([(heard[0] + heard[1]) / np.sqrt(2), heard[2]])
    return heard[..., 0].T, heard.sum(axis=0) + 0.01 * rng.normal(size=heard.shape[1:])


def in_turns(rng, count):
    turn = np.arange(len(recordings())) // round(1.25 * RATE) % count
    return talkers(rng, count) * (turn[:, None] == np.arange(count))


def with_pauses(rng, count):
    return talkers(rng, count) * (np.arange(len(recordings())) / RATE % 2.5 < 1.7)[:, None]


def at_length(rng, count, repeats):
    """Each talker starts over at a random place, so that no stretch of the mixture recurs."""
    clips = talkers(rng, count)
    fade = signal.windows.tukey(len(clips), 0.007)[:, None]
    shifts = rng.integers(len(clips), size=(repeats, 1, count))
    rows = (np.arange(len(clips))[:, None] + shifts) % len(clips)
    return (clips[rows, np.arange(count)] * fade).reshape(-1, count)


STANDARD = {
    "office": partial(scene, "surrey_office", 2, 2),
    "small": partial(scene, "reverb_small1", 2, 2),
    "medium": partial(scene, "reverb_medium1", 2, 4),
    "large": partial(scene, "reverb_large1", 2, 4),
    "array": partial(scene, "polimi_office", 3, 4),
}
HARDER = {
    "large, 2 microphones": partial(scene, "reverb_large1", 2, 2),
    "medium, 3 talkers": partial(scene, "reverb_medium1", 3, 4),
    "array, 4 talkers": partial(scene, "polimi_office", 4, 4),
    "3 talkers, 2 microphones": partial(scene, "surrey_office", 3, 2),
    "noise 10 dB down": partial(scene, "reverb_small1", 2, 2, noise=0.45),
    "noise 20 dB down": partial(scene, "reverb_medium1", 2, 4, noise=0.14),
    "pauses": partial(scene, "reverb_large1", 2, 4, sounds=with_pauses),
    "music": partial(scene, "reverb_medium1", 2, 2, sounds=with_music),
    "3 seconds": partial(scene, "reverb_medium1", 2, 2, seconds=3),
    "a talker 12 dB down": partial(scene, "surrey_office", 2, 2, quiet=0.25),
    "a talker moves": partial(moving, "surrey_office"),
    "meeting room, a talker moves": partial(moving, "air_meeting"),
    "hall": partial(scene, "air_aula", 2, 2),
    "large, 3 talkers, 2 microphones": partial(scene, "reverb_large1", 3, 2),
}
HELD_OUT = {
    "meeting room": partial(scene, "air_meeting", 2, 2),
    "lecture room": partial(scene, "air_lecture", 2, 2),
    "simulated, 2 by 2": partial(scene, None, 2, 2),
    "simulated, 3 by 3": partial(scene, None, 3, 3),
    "simulated, 3 by 6": partial(scene, None, 3, 6),
    "simulated, 3 by 2": partial(scene, None, 3, 2),
    "simulated, turns": partial(scene, None, 2, 3, sounds=in_turns),
    "simulated, music": partial(scene, None, 3, 3, sounds=with_music),
    "array, a talker moves": partial(moving, "polimi_office"),
}
# More talkers than microphones. The Wiener filter's constants were set on seed 20 of these.
TOO_FEW = {
    "office, 3 by 2": partial(scene, "surrey_office", 3, 2),
    "office, 4 by 2": partial(scene, "surrey_office", 4, 2),
    "small, 3 by 2": partial(scene, "reverb_small1", 3, 2),
    "meeting room, 3 by 2": partial(scene, "air_meeting", 3, 2),
    "lecture room, 3 by 2": partial(scene, "air_lecture", 3, 2),
    "array, 3 by 2": partial(scene, "polimi_office", 3, 2),
    "array, 4 by 3": partial(scene, "polimi_office", 4, 3),
}


def sisec(taps=4096):
    """Four talkers, recorded in stereo. Least squares filters the dry ones to the first channel."""
    folder = data_file("sisec/2mix4src130ms")
    x = np.column_stack([soundfile.read(folder / f"mix_ch{k}.wav")[0] for k in (1, 2)])
    dry = [soundfile.read(folder / f"src{k}.wav")[0] for k in (1, 2, 3, 4)]
    heard = np.zeros((4, len(x)))
    for k, source in [*enumerate(dry)] * 6:  # Gauss-Seidel sweeps towards the joint solution
        target = x[:, 0] - heard.sum(axis=0) + heard[k]
        auto, cross = (signal.correlate(y, source)[len(x) - 1 :][:taps] for y in (source, target))
        heard[k] = signal.fftconvolve(source, linalg.solve_toeplitz(auto, cross))[: len(x)]
    return heard.T, x


def improvements(found, truth, x):
    """For each source found, the gain in SDR on the first microphone for its talker, in dB."""
    from fast_bss_eval.numpy import sdr

    after, order = sdr(truth.T, found.T + 1e-12, return_perm=True)
    before = np.array([sdr(own[None], x[None, :, 0])[0] for own in truth.T])
    return (after - before)[np.argsort(order)]
