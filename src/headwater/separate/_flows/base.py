"""What the estimators built on one flow share: entry, flow, exit; and saving all three."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.random import default_rng

from headwater.core.arrays import Array, Arrays, extremes, means_and_scales
from headwater.core.errors import InputError, counted, warn
from headwater.core.result import Notes
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.validation import MAX_CHANNELS, Observed
from headwater.separate._flows.counts import CountEncoder
from headwater.separate._flows.frames import Frame, standard_form
from headwater.separate._flows.reduction import Reduction, is_flat
from headwater.separate.base import BaseSeparator, Saved
from headwater.separate.contract import Assumptions, Cue, Premise, State
from headwater.separate.selection import Selected, component_count, warn_of_glitch

if TYPE_CHECKING:
    from headwater.nets.objectives import FlowObjective

Entry = Frame | Reduction | CountEncoder

MAX_COMPONENTS = 32  # a flow's time grows as the cube of its width
ROWS_A_COMPONENT = 250  # with fewer, a fit warns
_CLIPPED_SHARE = 0.02  # of a channel's values at one end of its range, above which a fit warns
_ROWS_FOR_A_REDUCTION = 1000  # with fewer, the principal subspace is used
OBJECTIVES = ("likelihood", "contrastive")


def describe_mixing(kind: str, gain: float, stderr: float) -> str:
    if kind == "linear":
        return "linear mixing"
    name = "free-form" if kind == "flow" else kind
    return f"{name} mixing, which gains {gain:.3f} ± {stderr:.3f} a held-out row over linear"


def check_flow_size(rows: int, count: int) -> None:
    """A flow's cost grows as the cube of its width, and it has many weights for each component."""
    if count > MAX_COMPONENTS:
        raise InputError(
            f"A nonlinear model takes at most {MAX_COMPONENTS} components, and this one would have "
            f"{count}. Ask for fewer components, or use linear mixing."
        )
    if rows < ROWS_A_COMPONENT * count and count > 1:
        warn(
            f"{counted(rows, 'row')} are too few to trust a nonlinear model of "
            f"{counted(count, 'component')}; at least {ROWS_A_COMPONENT * count:,} are advised. "
            "Record more samples, or use linear mixing."
        )


def _warn_of_clipping(data: Array, labels: list[str]) -> None:
    tied = np.maximum(*((data == edge).mean(axis=0) for edge in extremes(data)))
    k = int(np.where(tied < 1, tied, 0).argmax())
    if max(_CLIPPED_SHARE, 10 / len(data)) < tied[k] < 1:
        warn(
            f"{tied[k]:.0%} of the values in {labels[k]} equal its lowest or its highest, and over "
            f"{_CLIPPED_SHARE:.0%} misleads a nonlinear model: no invertible mixing makes ties. If "
            "the sensor clips, leave out those rows."
        )


class FlowSeparator(BaseSeparator):
    """Sources are `exit(flow(entry(X)))`, where exit is affine.

    So is entry, unless the sources lie on a curved surface in more channels: then it is learned.
    """

    _SAVED: ClassVar[Saved] = {
        **BaseSeparator._SAVED,
        "rank_": int,
        "mixing_kind_": str,
        "gain_": float,
        "gain_stderr_": float,
        "patterns_": ("n_features_in_", "n_components_"),
    }

    n_components: int | None
    n_init: int
    max_iter: int
    _fixed_kind: str | None = None
    _fixed_learned: bool | None = None
    _entry: Entry

    @property
    def _learned(self) -> bool:
        return isinstance(self._entry, Reduction)

    def _objective(self) -> "FlowObjective":
        """What the fitted parameters belong to."""
        raise NotImplementedError

    def _width(self) -> int:
        return self.n_components_

    def _survey(self, observed: Observed) -> tuple[Array, Whitening, int]:
        """The rows to learn from, their whitening, and how many components to fit."""
        data = observed.usable_values()
        white = whiten(data)
        warn_of_glitch(data, white, observed.labels())
        _warn_of_clipping(data, observed.labels())
        return data, white, component_count(self.n_components, white, observed.labels())

    def _reduction(
        self, observed: Observed, flat: bool = False
    ) -> tuple[Array, Whitening, int, Reduction | None]:
        """As `_survey`, with the sources counted; and a reduction to train, if one is needed."""
        from headwater.nets.dimension import dimension

        data, white, count = self._survey(observed)
        surface = dimension(data) if self.n_components is None else None
        if surface and surface.clear:
            count = surface.count
        if self._fixed_learned is not None:
            flat = not self._fixed_learned
        elif not flat:
            small = len(data) < _ROWS_FOR_A_REDUCTION
            flat = small or count > MAX_COMPONENTS or is_flat(data, white, count)
        if flat:
            return data, white, count, None
        return data, white, count, Reduction(data.shape[1:], count, white.mean, white.scale)

    def _keep(
        self,
        data: Array,
        rank: int,
        count: int,
        entry: Entry,
        fit: Selected,
        codes: Array | None = None,
    ) -> None:
        """Store a finished fit. `codes` are what the entry makes of the data, if that is known."""
        from headwater.nets import flows

        codes = entry.apply(data) if codes is None else codes
        outputs = flows.forward(fit.flow, fit.params["flow"], codes)
        self.mean_, self.scale_ = means_and_scales(data)
        self._exit, self.patterns_ = standard_form(data, self.mean_, outputs, count)
        self.mixing_kind_ = fit.kind
        self._params = fit.params
        self._entry = entry
        self.gain_ = fit.gain.value
        self.gain_stderr_ = fit.gain.stderr
        self.n_iter_ = fit.steps
        self.n_components_ = count
        self.rank_ = rank

    @property
    def explained_variance_ratio_(self) -> Array:
        """The share of the channels' variance that each source explains linearly."""
        return (self.patterns_**2).sum(axis=0) / (self.scale_**2).sum()

    def _through(self, step: Callable[..., Array], values: Array) -> Array:
        return step(self._objective().flow, self._params["flow"], values)

    def unmixed(self, run: Array) -> Array:
        from headwater.nets import flows

        return self._exit.apply(self._through(flows.forward, self._entry.apply(run)))

    def mixed(self, sources: Array) -> Array:
        from headwater.nets import flows

        return self._entry.undo(self._through(flows.inverse, self._exit.undo(sources)))

    def rebuilt(self, run: Array) -> Array:
        """The flow loses nothing, and is slow to invert."""
        return self._entry.undo(self._entry.apply(run))

    def _mixing_jacobian(self, sources: Array) -> Array:
        """(rows, channels, components)."""
        from headwater.nets import flows

        sources = self._sources(sources)
        x = self._through(flows.inverse, self._exit.undo(sources))
        inner = np.linalg.solve(self._through(flows.jacobian, x), self._exit.backward)
        return self._entry.jacobian(x) @ inner

    def _score_rows(self, observed: Observed, **given: Array) -> float:
        values = observed.usable_values()
        return self._log_likelihood(values, {"x": self._entry.apply(values).T, **given})

    def _log_likelihood(self, values: Array, batch: Arrays) -> float:
        """Of the rows `values`, whose codes are the batch's "x"."""
        from headwater.nets import flows

        assert not isinstance(self._entry, CountEncoder)
        losses = flows.losses(self._objective(), self._params, batch)
        return float(np.mean(self._entry.log_volume(values, batch["x"].T) - losses))

    def _unfitted(self) -> Self:
        """The same kind of mixing, from unrelated starts. Half the rows get half the work."""
        copy = super()._unfitted()
        copy.set_params(n_init=ceil(self.n_init / 2), max_iter=ceil(self.max_iter / 2))
        copy._fixed_kind = self.mixing_kind_
        copy._fixed_learned = self._learned
        return copy

    def _assuming(
        self,
        *cues: Cue,
        premises: tuple[Premise, ...] = (),
        lags: tuple[int, ...] = (),
        restricted: bool = False,
        notes: Notes = (),
    ) -> Assumptions:
        """Linear mixing is identified by the sources' shapes too, whatever else the model uses."""
        if self.mixing_kind_ == "linear":
            return Assumptions(frozenset({"shape", *cues}), lags=lags, trained=True)
        by_rank = (
            "Refits started from unrelated solutions, and were compared by rank: a nonlinear model "
            "finds each source only up to a monotone map."
        )
        return Assumptions(
            frozenset(cues),
            "monotone",
            lags=lags,
            trained=True,
            restricted=restricted,
            reduces=self._width() < self.rank_,
            premises=premises,
            notes=(by_rank, *notes),
        )

    def describe(self) -> str:
        mixing = describe_mixing(self.mixing_kind_, self.gain_, self.gain_stderr_)
        if self._learned:
            return f"{mixing}; a learned reduction of {counted(self.n_features_in_, 'channel')}"
        return mixing

    def _parameters(self) -> Arrays:
        from headwater.nets import flows

        return self._entry.arrays("entry") | self._exit.arrays("exit") | flows.named(self._params)

    def state(self) -> State:
        state = super().state()
        return replace(state, values={**state.values, "_learned": self._learned})

    def _read_entry(self, state: State) -> None:
        if state.values["_learned"]:
            self._entry = Reduction.read(state, "entry", (self.n_features_in_,), self._width())
        else:
            self._entry = Frame.read(state, "entry", self.n_features_in_, self._width())

    def restore(self, state: State) -> None:
        from headwater.nets import flows

        super().restore(state)
        channels = self.n_features_in_
        width = self._width()
        count = self.n_components_
        if not (1 <= count <= min(width, MAX_COMPONENTS) and width <= channels <= MAX_CHANNELS):
            raise InputError(f"it claims {count} components of {channels} channels")
        self._read_entry(state)
        self._exit = Frame.read(state, "exit", width, count)
        template = self._objective().init(width, default_rng(0))
        self._params = flows.restored(template, state.array)
