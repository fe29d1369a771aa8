"""What the estimators built on one flow share: entry, flow, exit; and saving all three."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, warn
from headwater.core.stats.whitening import Whitening, whiten
from headwater.core.validation import MAX_CHANNELS, Observed
from headwater.separate._flows.frames import Frame, standard_form
from headwater.separate._flows.reduction import Reduction, is_flat
from headwater.separate.base import BaseSeparator, Saved
from headwater.separate.contract import Assumptions, Cue, State
from headwater.separate.selection import Selected, component_count, warn_of_glitch

MAX_COMPONENTS = 32
ROWS_A_COMPONENT = 250
_CLIPPED_SHARE, _ROWS_FOR_A_REDUCTION = 0.02, 1000
OBJECTIVES = ("likelihood", "contrastive")


def has_likelihood(model: Any) -> bool:
    return bool(getattr(model, "_loss", model.objective) != "contrastive")


def describe_mixing(model: Any) -> str:
    kind = {"flow": "free-form"}.get(model.mixing_kind_, model.mixing_kind_)
    gain = f", which gains {model.gain_:.3f} ± {model.gain_stderr_:.3f} a held-out row over linear"
    return f"{kind} mixing{gain if kind != 'linear' else ''}"


def check_flow_size(rows: int, count: int, noun: str = "component") -> None:
    """A flow's cost grows as the cube of its width, and it has many weights for each component."""
    if count > MAX_COMPONENTS:
        raise InputError(
            f"A nonlinear model takes at most {MAX_COMPONENTS} {noun}s, and this one would have "
            f"{count}. Ask for fewer {noun}s, or use linear mixing."
        )
    if rows < ROWS_A_COMPONENT * count and count > 1:
        warn(
            f"{counted(rows, 'row')} are too few to trust a nonlinear model of "
            f"{counted(count, noun)}; at least {ROWS_A_COMPONENT * count:,} are advised. Record "
            "more samples, or use linear mixing."
        )


def _warn_of_clipping(data: Array, labels: list[str]) -> None:
    tied = np.maximum(
        *((data == edge).mean(axis=0) for edge in (data.min(axis=0), data.max(axis=0)))
    )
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
    _entry: Frame | Reduction

    @property
    def _learned(self) -> bool:
        return isinstance(self._entry, Reduction)

    def _objective(self) -> Any:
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
        self, observed: Observed, rng: np.random.Generator, flat: bool = False
    ) -> tuple[Array, Whitening, int, Reduction | None]:
        """As `_survey`, with the sources counted; and a reduction to train, if one is needed."""
        from headwater.nets.dimension import dimension

        data, white, count = self._survey(observed)
        if self.n_components is None and (found := dimension(data, rng.spawn(1)[0])):
            count = found.count if found.clear else count
        if self._fixed_learned is not None:
            flat = not self._fixed_learned
        elif not flat:
            small = len(data) < _ROWS_FOR_A_REDUCTION
            flat = small or count > MAX_COMPONENTS or is_flat(data, white, count)
        if flat:
            return data, white, count, None
        return data, white, count, Reduction(data.shape[1:], count, white.mean, white.scale)

    def _keep(
        self, data: Array, white: Whitening, count: int, entry: Frame | Reduction, fit: Selected
    ) -> None:
        """Store a finished fit. Whatever `_objective` reads must be stored already."""
        from headwater.nets import flows

        self.mixing_kind_, self._params, self._entry = fit.kind, fit.params, entry
        found = flows.forward(self._objective().flow, fit.params["flow"], entry.apply(data))
        self._exit, self.patterns_ = standard_form(data, white.mean, found, count)
        self.mean_, self.scale_, self.rank_ = white.mean, white.scale, white.rank
        self.gain_, self.gain_stderr_, self.n_iter_ = fit.gain.value, fit.gain.stderr, fit.steps
        self.n_components_ = count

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

    def _mixing_jacobian(self, sources: Array) -> Array:
        """(rows, channels, components)."""
        from headwater.nets import flows

        sources = self._sources(sources)
        x = self._through(flows.inverse, self._exit.undo(sources))
        inner = np.linalg.solve(self._through(flows.jacobian, x), self._exit.backward)
        return self._entry.jacobian(x) @ inner

    def _plain_score(self, X: Any) -> float:
        values = self.read(X).usable_values()
        return self._log_likelihood(values, {"x": self._entry.apply(values).T})

    def _log_likelihood(self, values: Array, batch: dict[str, Array]) -> float:
        """Of the rows `values`, whose codes are the batch's "x"."""
        from headwater.nets import flows

        losses = flows.losses(self._objective(), self._params, batch)
        return float(np.mean(self._entry.log_volume(values, batch["x"].T) - losses))

    def _unfitted(self) -> Self:
        """It fits the same kind of mixing, from unrelated starts."""
        copy = super()._unfitted()
        copy._fixed_kind, copy._fixed_learned = self.mixing_kind_, self._learned
        return copy

    def _assuming(self, *cues: Cue, **details: Any) -> Assumptions:
        """Linear mixing is identified by the sources' shapes too, whatever else the model uses."""
        if self.mixing_kind_ == "linear":
            cues = tuple(cue for cue in cues if cue != "geometry")
            lags = details.get("lags", ())
            return Assumptions(frozenset({"shape", *cues}), lags=lags, trained=True)
        notes = (
            "Refits started from unrelated solutions, and were compared by rank: a nonlinear model "
            "finds each source only up to a monotone map.",
            *details.pop("notes", ()),
        )
        details["reduces"] = self._width() < self.rank_
        return Assumptions(frozenset(cues), "monotone", trained=True, notes=notes, **details)

    def describe(self) -> str:
        learned = f"; a learned reduction of {counted(self.n_features_in_, 'channel')}"
        return describe_mixing(self) + learned * self._learned

    def _parameters(self) -> dict[str, Array]:
        from headwater.nets import flows

        return self._entry.arrays("entry") | self._exit.arrays("exit") | flows.named(self._params)

    def state(self) -> State:
        state = super().state()
        return replace(state, values={**state.values, "_learned": self._learned})

    def restore(self, state: State) -> None:
        from headwater.nets import flows

        super().restore(state)
        channels, width, count = self.n_features_in_, self._width(), self.n_components_
        if not (1 <= count <= width <= MAX_COMPONENTS and width <= channels <= MAX_CHANNELS):
            raise InputError(f"it claims {count} components of {channels} channels")
        if state.values.get("_learned"):
            self._entry = Reduction.read(state, "entry", (channels,), width)
        else:
            self._entry = Frame.read(state, "entry", channels, width)
        self._exit = Frame.read(state, "exit", width, count)
        template = self._objective().init(width, np.random.default_rng(0))
        self._params = flows.filled(template, state.shaped_like(flows.named(template)))
