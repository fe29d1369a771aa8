"""Choices that the data decide: how many components they allow, and which of two nested models."""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Protocol

import numpy as np

from headwater.core.arrays import Array, blocks_of
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.stats.whitening import Whitening
from headwater.core.validation import check_count

if TYPE_CHECKING:
    from headwater.nets.algebra import Params
    from headwater.nets.layers import Layer

# In nats a row. Better source densities alone can gain about half of this.
CLEAR_GAIN = 0.02


class Trainable(Protocol):
    max_iter: int
    n_init: int
    _fixed_kind: str | None


@dataclass(frozen=True)
class Effort:
    steps: int
    starts: int
    # For the audit's refits: fit this kind of mixing without selection, from unrelated starts.
    kind: str | None = None

    @classmethod
    def of(cls, model: Trainable) -> "Effort":
        steps = check_count("max_iter", model.max_iter)
        starts = check_count("n_init", model.n_init)
        return cls(steps, starts, model._fixed_kind)

    @property
    def refitting(self) -> bool:
        return self.kind is not None

    def share(self, share: float) -> int:
        """This share of the steps."""
        return ceil(share * self.steps)


@dataclass(frozen=True)
class Gain:
    """How much better one model does than another on held-out rows."""

    value: float
    stderr: float

    @classmethod
    def of(cls, simpler: Array, richer: Array) -> "Gain":
        """From the two models' losses on the same rows."""
        # A few wild rows, far outside what was trained on, must not decide.
        change = np.nan_to_num(simpler - richer, nan=0.0).clip(-50, 50)
        return cls(float(change.mean()), float(change.std() / np.sqrt(len(change))))

    def beats(self, other: float = 0.0) -> bool:
        return self.value - other > max(CLEAR_GAIN, 3 * self.stderr)


@dataclass(frozen=True)
class Selected:
    """The flow that held-out rows chose."""

    kind: str
    flow: "Layer"
    params: "Params"
    gain: Gain  # over linear ICA's sources, under the same kind of density
    steps: int


NO_GAIN = Gain(0.0, 0.0)


def _why_deficient(white: Whitening, labels: list[str]) -> str:
    causes = []
    dead = [labels[k] for k in np.flatnonzero(white.scale == 0)]
    if dead:
        causes.append(f"{listing(dead)} never change{'s' if len(dead) == 1 else ''}")
    if white.average_referenced:
        causes.append("the channels sum to zero, as after an average reference")
    if len(white.redundant) > white.average_referenced:
        share = np.linalg.norm(white.redundant, axis=0)
        involved = [labels[k] for k in np.flatnonzero(share > 0.5 * share.max())]
        causes.append(
            f"there are copies or combinations of other channels among {listing(involved, 6)}"
        )
    return "; ".join(causes)


def warn_of_glitch(data: Array, white: Whitening, labels: list[str]) -> None:
    """One wild value takes a component for itself, and leaves the others blended."""
    k = int(white.peak_share.argmax())
    if len(data) >= 200 and white.peak_share[k] > 0.4:
        distances = [np.abs(block[:, k] - white.mean[k]) for block in blocks_of(data)]
        row = int(np.concatenate(distances).argmax())
        warn(
            f"One value, {data[row, k]:g} in {labels[k]} at row {row} of those fitted, makes up "
            f"{white.peak_share[k]:.0%} of that channel's variance and will distort the fit. If "
            "it is a glitch or a code for missing data, remove it."
        )


def checked_count(asked: int, channels: int) -> int:
    if check_count("n_components", asked) > channels:
        raise InputError(
            f"{asked} components were asked for, but {counted(channels, 'channel')} can give at "
            f"most {channels}. Ask for fewer."
        )
    return int(asked)


def component_count(asked: int | None, white: Whitening, labels: list[str]) -> int:
    """How many components to fit; warns when the rank allows fewer than were asked for."""
    channels = len(labels)
    wanted = channels if asked is None else checked_count(asked, channels)
    if white.rank == 0:
        raise InputError("Every channel is constant, so there is nothing to separate.")
    if white.rank < wanted:
        warn(
            f"The {channels} channels have rank {white.rank}: {_why_deficient(white, labels)}. "
            f"Fitting {counted(white.rank, 'component')} instead of {wanted}."
        )
    return min(wanted, white.rank)
