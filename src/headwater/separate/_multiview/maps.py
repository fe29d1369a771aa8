"""A fitted multi-view model, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError
from headwater.separate._flows.frames import Frame
from headwater.separate._flows.reduction import Reduction, coder_for
from headwater.separate._multiview import linear
from headwater.separate.contract import Assumptions, State
from headwater.separate.views import View, ViewStack

if TYPE_CHECKING:
    from headwater.nets.algebra import Params

NOISELESS = 0.98  # a correlation between views whose shortfall may be all the encoders' own error
UNSEEN_NOISE = 1e6  # that of a source in a view that lacks it


@dataclass(frozen=True)
class EncodedView:
    """It takes the place of a `Frame`. The codes of `whole` are the shared sources, then the rest.

    Only the last of those codes come from its own encoder. The audit's refits do not train it.
    """

    whole: Reduction
    encoder: "Params"  # of the shared sources
    weights: Array  # (2, d): what to take from each output, then multiply by, to give its source

    @property
    def private(self) -> int:
        return self.whole.latent - self.weights.shape[1]

    def apply(self, x: Array) -> Array:
        centre, scale = self.weights
        shared = replace(self.whole, latent=len(scale), params={"encoder": self.encoder})
        return (shared.apply(x) - centre) * scale

    def private_sources(self, x: Array) -> Array:
        return self.whole.apply(x)[:, self.weights.shape[1] :]

    def undo(self, y: Array, private: Array | None = None) -> Array:
        """With the private sources at their means, unless they are given."""
        private = np.zeros((len(y), self.private)) if private is None else private
        return self.whole.undo(np.hstack([y * (self.weights[1] != 0), private]))

    def log_volume(self, x: Array, y: Array) -> Array:
        private = self.private_sources(x)
        prior = -(private**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        return self.whole.log_volume(x, np.hstack([y, private])) + prior

    def arrays(self, name: str) -> dict[str, Array]:
        from headwater.nets.flows import named

        shared = named({name: {"shared": self.encoder, "weights": self.weights}})
        return self.whole.arrays(name) | shared

    @classmethod
    def read(
        cls, state: State, name: str, shape: tuple[int, ...], d: int, private: int
    ) -> "EncodedView":
        from headwater.nets.flows import restored

        if type(private) is not int or private < 0:
            raise InputError(f"it claims {private!r} private sources")
        whole = Reduction.read(state, name, shape, d + private)
        template = {name: {"shared": coder_for(shape, d).init(np.random.default_rng(0))["encoder"]}}
        encoder = restored(template, state.array)[name]["shared"]
        return cls(whole, encoder, state.array(f"{name}.weights", (2, d)))


@dataclass(frozen=True)
class ViewMaps:
    """Each view's way to `source + noise`: an affine entry and perhaps a flow, or an encoder."""

    entries: list[Any]  # all `Frame`, or all `EncodedView`
    flows: "Params"  # stacked by view, or None
    density: "Params"  # the parameters of `nets.views.Shared`

    @property
    def noise(self) -> Array:
        return linear.noise_of(self.density["noise"])

    @property
    def encoded(self) -> bool:
        return isinstance(self.entries[0], EncodedView)

    @property
    def sees(self) -> Array | None:
        """(views, d): which components each view has, unless each has all."""
        return np.array([entry.weights[1] != 0 for entry in self.entries]) if self.encoded else None

    def _through(self, step: str, view: int, values: Array) -> Array:
        if self.flows is None or not len(values):
            return values
        from headwater.nets import flows
        from headwater.separate._multiview.nonlinear import FLOW

        run: Callable[..., Array] = getattr(flows, step)
        return run(FLOW, flows.unstacked(self.flows, view), values)

    def unmix(self, view: int, values: Array) -> Array:
        return self._through("forward", view, self.entries[view].apply(values))

    def mix(self, view: int, y: Array, values: Array | None = None) -> Array:
        """Any private sources are those of the rows `values`, or else at their means."""
        entry = self.entries[view]
        if self.encoded and values is not None:
            return entry.undo(y, entry.private_sources(values))
        return entry.undo(self._through("inverse", view, y))

    def logdet(self, view: int, values: Array) -> float:
        """Summed over the rows."""
        entry = self.entries[view]
        if not len(values):
            return 0.0
        if self.encoded:
            unseen = (entry.weights[1] == 0) * np.log(2 * np.pi * self.noise[view] ** 2) / 2
            return float((entry.log_volume(values, entry.apply(values)) + unseen.sum()).sum())
        if self.flows is None:
            return entry.logdet * len(values)
        jacobians = self._through("jacobian", view, entry.apply(values))
        return float((np.linalg.slogdet(jacobians)[1] + entry.logdet).sum())

    def adding(
        self, entry: Frame | EncodedView, noise: Array, flows: "Params" = None
    ) -> "ViewMaps":
        """With one more view, of these noise parameters. `flows` are those of all the views."""
        density = self.density | {"noise": np.concatenate([self.density["noise"], noise])}
        return ViewMaps([*self.entries, entry], flows, density)

    def centred_on(self, means: Sequence[Array]) -> "ViewMaps":
        pairs = zip(self.entries, means, strict=True)
        return replace(self, entries=[replace(entry, centre=mean) for entry, mean in pairs])

    def arrays(self) -> dict[str, Array]:
        arrays = {f"density.law.{part}": self.density["law"][part] for part in linear.MIXTURE_PARTS}
        arrays["density.noise"] = self.density["noise"]
        for k, entry in enumerate(self.entries):
            arrays |= entry.arrays(f"entry.{k}")
        if self.flows is not None:
            from headwater.nets.flows import named

            arrays |= named({"flow": self.flows})
        return arrays

    @classmethod
    def read(
        cls,
        state: State,
        shapes: list[tuple[int, ...]],
        d: int,
        is_linear: bool,
        private: list[int] | None,
    ) -> "ViewMaps":
        """Encoded views come with their numbers of `private` sources. Linear ones need no JAX."""
        flows, shape = None, (linear.MIXTURE_SIZE, d, 1)
        if not is_linear and private is None:
            from headwater.nets.flows import restored
            from headwater.separate._multiview.nonlinear import blank_flows

            template = {"flow": blank_flows(len(shapes), d)}
            flows = restored(template, state.array)["flow"]
        mixture = {part: state.array(f"density.law.{part}", shape) for part in linear.MIXTURE_PARTS}
        noise = state.array("density.noise", (len(shapes), d, 1))
        entries = [
            Frame.read(state, f"entry.{k}", prod(sample), d)
            if private is None
            else EncodedView.read(state, f"entry.{k}", sample, d, private[k])
            for k, sample in enumerate(shapes)
        ]
        return cls(entries, flows, {"law": mixture, "noise": noise})

    def stack(self, views: Sequence[View]) -> ViewStack:
        each = [self.unmix(k, view.values) for k, view in enumerate(views)]
        return replace(ViewStack.of(views, each), sees=self.sees)


@dataclass(frozen=True)
class OneView:
    """The map between one view's channels and the sources."""

    maps: ViewMaps
    exit: Frame
    index: int
    feature_names_in_: list[str]
    scale_: Array

    @property
    def n_components_(self) -> int:
        return len(self.exit.forward)

    @property
    def n_sources(self) -> int:
        """Those that it shares, and any of its own."""
        if (sees := self.maps.sees) is None:
            return self.n_components_
        return int(sees[self.index].sum() + self.maps.entries[self.index].private)

    @property
    def n_features_in_(self) -> int:
        return len(self.scale_)

    def assumptions(self) -> Assumptions:
        return Assumptions(frozenset({"views"}))

    def unmixed(self, run: Array) -> Array:
        sources, sees = self.exit.apply(self.maps.unmix(self.index, run)), self.maps.sees
        return sources if sees is None else sources * (self.exit.forward != 0).dot(sees[self.index])

    def mixed(self, sources: Array, run: Array | None = None) -> Array:
        return self.maps.mix(self.index, self.exit.undo(sources), run)

    def contribution(self, run: Array, components: list[int]) -> Array:
        sources = self.unmixed(run)
        kept = ~np.isin(np.arange(sources.shape[1]), components)
        return self.mixed(sources, run) - self.mixed(sources * kept, run)
