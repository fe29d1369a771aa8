"""Scalp maps. MNE's own set up a head for every map, which takes longer than all the rest."""

from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Circle
from scipy.interpolate import RBFInterpolator

from headwater.core import eeg
from headwater.core.arrays import Array

_PIXELS = 64
# The outline of a head, as complex numbers: skull, nose and ears.
_ROUND = np.exp(2j * np.pi * np.linspace(0, 1, 65))
_EAR = 1.05 + 0.05 * _ROUND.real + 0.17j * _ROUND.imag
_HEAD = [_ROUND, np.array([-0.17 + 0.985j, 1.15j, 0.17 + 0.985j]), _EAR, -_EAR]


@dataclass(frozen=True)
class Scalp:
    """The commonest kind of sensor, seen from above with the nose up."""

    picks: Array  # the channels that are drawn
    sites: Array  # which of the places each is at; planar gradiometers come in pairs
    places: Array
    radius: float
    spline: Array  # from values at the places to pixels

    @classmethod
    def of(cls, info: "eeg.Info | None") -> "Scalp | None":
        """Of the sensors that have positions; None if those make no map."""
        placed = info and eeg.placed_part(info)
        if not placed:
            return None
        kinds = placed.get_channel_types()
        kind = "mag" if "mag" in kinds else max(sorted(set(kinds)), key=kinds.count)
        drawn = np.array(kinds) == kind
        picks = eeg.placed_channels(info)[drawn]
        places, sites = np.unique(
            eeg.flattened(placed)[drawn].round(3), axis=0, return_inverse=True
        )
        if len(places) < max(4, len(picks) * (kind != "grad")):
            return None
        radius = max(1.0, 1.03 * np.hypot(*places.T).max())
        side = np.linspace(-radius, radius, 2 * _PIXELS + 1)[1::2]
        sharpness = np.sqrt(2 * len(places))  # a smoother spline would overshoot its electrodes
        spline = RBFInterpolator(
            places, np.eye(len(places)), kernel="multiquadric", epsilon=sharpness
        )
        grid = np.dstack(np.meshgrid(side, side)).reshape(-1, 2)
        return cls(picks, sites.ravel(), places, radius, spline(grid))

    def pixels(self, weights: Array) -> Array:
        """Over the largest weight. Sensors in one place give their combined size."""
        values = weights[self.picks]
        paired = len(self.places) < len(values)
        values = np.bincount(self.sites, values**2 if paired else values)
        values = np.sqrt(values) if paired else values
        return (self.spline @ values / (abs(values).max() or 1.0)).reshape(_PIXELS, _PIXELS)

    @property
    def reach(self) -> float:
        """How far a drawing extends from its centre."""
        return max(self.radius, 1.17)

    def draw(
        self, axes: Axes, weights: Array, centre: tuple[float, float] = (0, 0)
    ) -> list[Artist]:
        """The image and what lies over it. Zero is white, whatever the weights' signs."""
        x, y = centre
        radius = self.radius
        image = axes.imshow(
            self.pixels(weights),
            "RdBu_r",
            vmin=-1,
            vmax=1,
            origin="lower",
            extent=(x - radius, x + radius, y - radius, y + radius),
            interpolation="bilinear",
        )
        image.set_clip_path(Circle(centre, radius, transform=axes.transData))
        lines = [np.column_stack([x + line.real, y + line.imag]) for line in _HEAD]
        head = axes.add_collection(LineCollection(lines, colors="black", lw=0.8), autolim=False)
        (sensors,) = axes.plot(*(self.places + centre).T, "k.", markersize=1)
        limits = -self.reach, self.reach
        axes.set(xlim=limits, ylim=limits)
        axes.set_axis_off()
        return [image, head, sensors]
