"""A fitted view's way to `source + noise`: an affine frame, a flow or an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.random import default_rng

from headwater.core.arrays import Array, Arrays, Shape
from headwater.core.errors import InputError, listing
from headwater.core.validation import Data, check_count
from headwater.separate._flows.frames import Frame
from headwater.separate._flows.reduction import Reduction, coder_for
from headwater.separate._multiview.canonical import Penalties
from headwater.separate.contract import Assumptions, State
from headwater.separate.selection import NO_GAIN, Gain
from headwater.separate.views import View, ViewStack, read_view

if TYPE_CHECKING:
    from headwater.nets.algebra import Params

NOISELESS = 0.98  # a correlation between views whose shortfall may be all the encoders' own error
UNSEEN_NOISE = 1e6  # that of a source in a view that lacks it


class ViewEntry(Protocol):
    """From a view's channels `x` to its `y`: a `Frame`, a `FlowView` or an `EncodedView`."""

    def apply(self, x: Array) -> Array: ...

    def undo(self, y: Array) -> Array: ...

    def log_volume(self, x: Array, y: Array) -> Array | float: ...

    def arrays(self, name: str) -> Arrays: ...


@dataclass(frozen=True)
class FittedViews:
    entries: Sequence[ViewEntry]
    density: "Params"  # of `nets.views.Shared`
    gain: Gain = NO_GAIN  # over linear maps
    steps: int = 0
    sharing: Array | None = None  # of linear views, on held-out data
    penalties: Penalties | None = None  # if they were regularised
    canonical: bool = False  # and too short to be turned from their canonical axes
    shared: int | None = None  # how many sources encoded views were found to share


@dataclass(frozen=True)
class EncodedView:
    """The codes of `whole` are the shared sources, and then the private ones.

    Only the last of those codes come from its own encoder. The audit's refits do not train it.
    """

    whole: Reduction
    encoder: "Params"  # of the shared sources
    centre: Array  # what to take from each of that encoder's outputs
    scale: Array  # and then to multiply by, to give its source; 0 for one that the view lacks

    @property
    def private(self) -> int:
        return self.whole.latent - len(self.scale)

    def apply(self, x: Array) -> Array:
        shared = replace(self.whole, latent=len(self.scale), params={"encoder": self.encoder})
        return (shared.apply(x) - self.centre) * self.scale

    def codes(self, y: Array, x: Array | None) -> Array:
        """With the private sources of the rows `x`, or else at their means."""
        codes = np.zeros((len(y), self.whole.latent)) if x is None else self.whole.apply(x)
        codes[:, : len(self.scale)] = y * (self.scale != 0)
        return codes

    def undo(self, y: Array, x: Array | None = None) -> Array:
        return self.whole.undo(self.codes(y, x))

    def log_volume(self, x: Array, y: Array) -> Array:
        """The private sources' prior joins it, and the density of any unseen source leaves."""
        codes = self.codes(y, x)
        prior = -(codes[:, len(self.scale) :] ** 2 + np.log(2 * np.pi)).sum(axis=1) / 2
        unseen = (self.scale == 0).sum() * np.log(2 * np.pi * UNSEEN_NOISE**2) / 2
        return self.whole.log_volume(x, codes) + prior + unseen

    def arrays(self, name: str) -> Arrays:
        from headwater.nets.flows import named

        shared = {"shared": self.encoder, "weights": np.stack([self.centre, self.scale])}
        return self.whole.arrays(name) | named({name: shared})

    @classmethod
    def read(cls, state: State, name: str, shape: Shape, d: int, private: int) -> "EncodedView":
        from headwater.nets.flows import restored

        whole = Reduction.read(state, name, shape, d + check_count("n_private_", private, 0))
        template = {name: {"shared": coder_for(shape, d).init(default_rng(0))["encoder"]}}
        encoder = restored(template, state.array)[name]["shared"]
        return cls(whole, encoder, *state.array(f"{name}.weights", (2, d)))


def stack_of(views: Sequence[View], entries: Sequence[ViewEntry]) -> ViewStack:
    """What each entry makes of its view."""
    pairs = zip(views, entries, strict=True)
    values = [view.spread(entry.apply(view.values), 0.0).T for view, entry in pairs]
    sees = [entry.scale != 0 for entry in entries if isinstance(entry, EncodedView)]
    present = np.stack([view.present for view in views])
    return ViewStack(np.stack(values), present, np.stack(sees) if sees else None)


@dataclass(frozen=True)
class OneView:
    """The map between one view's channels and the sources, as a model of one recording has it."""

    entry: ViewEntry
    exit: Frame  # to the sources' scale, order and sign; the same in every view
    shape: Shape  # of one sample
    feature_names_in_: list[str]
    patterns_: Array

    @property
    def n_components_(self) -> int:
        return self.patterns_.shape[1]

    @property
    def n_features_in_(self) -> int:
        return len(self.patterns_)

    @property
    def scale_(self) -> Array:
        return np.linalg.norm(self.patterns_, axis=1)

    def assumptions(self) -> Assumptions:
        return Assumptions(frozenset({"views"}))

    def read(self, data: Data, name: str) -> View:
        """New rows, which must have the fitted channels. Images may be given flat."""
        fitted = self.feature_names_in_
        view = read_view(data, name, fitted or None)
        if view.shape not in (self.shape, (self.n_features_in_,)):
            has, had = (" x ".join(map(str, shape)) for shape in (view.shape, self.shape))
            raise InputError(
                f"Each sample of {name} has {has} values, and it was fitted with {had}. Pass the "
                "fitted channels, and the views in the fitted order."
            )
        names = view.observed.names
        if names and fitted and names != fitted:
            raise InputError(
                f"{name.capitalize()} has the columns {listing(map(repr, names))}, and was fitted "
                f"with {listing(map(repr, fitted))}. Pass those, in that order."
            )
        return view

    def shaped(self, rows: Array) -> Array:
        return rows.reshape(len(rows), *self.shape)

    def unmixed(self, run: Array) -> Array:
        sources = self.exit.apply(self.entry.apply(run))
        if isinstance(self.entry, EncodedView):
            sources *= self.exit.forward @ self.entry.scale != 0
        return sources

    def mixed(self, sources: Array, run: Array | None = None) -> Array:
        """Any private sources are those of the rows `run`, or else at their means."""
        y = self.exit.undo(sources)
        if isinstance(self.entry, EncodedView):
            return self.entry.undo(y, run)
        return self.entry.undo(y)

    def contribution(self, run: Array, components: list[int]) -> Array:
        sources = self.unmixed(run)
        held = sources.copy()
        held[:, components] = 0
        return self.mixed(sources, run) - self.mixed(held, run)
