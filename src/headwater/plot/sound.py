"""Spectrograms of a mixture and its sources, and when each sounds."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from headwater.core.arrays import Array
from headwater.kernels.stft import OVERLAP, frame_near, power, stft
from headwater.plot.style import INK, blank, tidy
from headwater.separate.spectrograms import heard_bins

_FRAME = 0.032  # seconds
_DECIBELS = 70  # the range of the colours


def draw_spectrograms(
    sounds: Mapping[str, Array], rate: float, start: int, figure: Figure | None
) -> Figure:
    """One above another, each against its own loudest point. They begin at row `start`."""
    figure = blank(figure, 10, 0.5 + 1.5 * len(sounds))
    rows = figure.subplots(len(sounds), sharex=True, squeeze=False)[:, 0]
    frame = frame_near(_FRAME * rate)
    for axes, (title, sound) in zip(rows, sounds.items(), strict=True):
        clean = np.nan_to_num(sound - np.nanmean(sound))
        powers = power(stft(clean[None] / (np.abs(clean).max() or 1), frame))
        powers = powers[: heard_bins(frame, rate), 0, 1 : OVERLAP * len(sound) // frame + 2] + 1e-20
        span = start / rate, (start + len(sound)) / rate, 0, (len(powers) - 1) * rate / frame / 1000
        level = 10 * np.log10(powers / powers.max())
        image = axes.imshow(
            level, "magma", vmin=-_DECIBELS, vmax=0, origin="lower", aspect="auto", extent=span
        )
        tidy(axes, title, "time (s)" if axes is rows[-1] else "", "kHz")
    tidy(figure.colorbar(image, ax=rows, aspect=40, pad=0.01).ax, ylabel="dB")
    return figure


def draw_turns(turns: Sequence[Array], seconds: float, figure: Figure | None) -> Figure:
    """A lane for each source, with a bar for each of its (start, end) pairs."""
    figure = blank(figure, 10, 0.7 + 0.35 * len(turns))
    axes = figure.subplots()
    for k, (starts, ends) in enumerate(map(np.transpose, turns)):
        axes.barh(k, ends - starts, 0.6, starts, color=INK)
    axes.set(xlim=(0, seconds), ylim=(len(turns) - 0.5, -0.5), yticks=range(len(turns)))
    tidy(axes, "", "time (s)", "component")
    return figure
