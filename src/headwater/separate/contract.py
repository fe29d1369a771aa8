"""What the audit, the reports, the plots, saving and the commands may ask of a separator.

It is not public yet: docs/architecture.md says how to write a method against it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from headwater.core.arrays import Array, Shape, release, row_blocks
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted
from headwater.core.result import LimitCheck, Notes
from headwater.core.storage.scratch import Spool
from headwater.core.validation import Data, Observed
from headwater.separate.views import ViewStack

Cue = Literal["shape", "time", "auxiliary", "views", "geometry", "position", "mechanisms"]

# Why a component is neither supported nor plausible. docs/audit.md says what to do about each.
Cause = Literal[
    "delays",
    "noise",
    "reduction",
    "blend",
    "dependence",
    "indistinguishable",
    "unstable",
    "changing mixing",
    "brief",
    "unshared",
    "model",
    "collapsed",
    "untouched",
    "soft",
    "disputed",
]


class Premise(NamedTuple):
    """A condition of the theorem behind a model, and what to say if the fit does not meet it."""

    check: LimitCheck
    meaning: str
    remedy: str
    cause: Cause = "model"
    exempt: tuple[int, ...] = ()  # the components that do without it


class Measured(NamedTuple):
    """What a model measures of its own sources, where the audit's usual signs do not apply."""

    table: str  # of the audit's calibration, which has a weight for each sign
    # Each source's signs of impurity, and their cause; None for one that says only what could hide.
    signs: Mapping[str, tuple[Array, Cause | None]]
    dependence: Array  # [i, j], in nats beyond chance
    premises: Sequence[Premise]
    steps: Mapping[Cause, str]  # what to do about a cause, in place of the usual advice
    n_sources: int | None  # if the data seem to hold another number than the model


class Identified(NamedTuple):
    """What interventions show of each component of a causal model."""

    touched: Array  # whether it is the one target of some condition
    cut: Array  # whether such a condition cuts it off from a cause
    sure: Array  # whether it does, and those causes are all targets, and explain most of it
    soft: Array  # whether none cuts it, and too few others are cut for it to be taken as a root
    agreement: Array  # its least correlation with another answer that fits as well
    noise: Array  # the share of its variance that is measured to be noise
    most_noise: Array  # and that could be


@dataclass(frozen=True)
class Assumptions:
    """What a model's sources rest on. The audit chooses its probes by this alone."""

    identified_by: frozenset[Cue]  # any one of these tells two sources apart
    # Sources that are fixed up to a monotone map are compared by rank. One that is fixed up to a
    # filter must come out as some channel hears it, and is then compared as it is.
    up_to: Literal["scale", "monotone", "filter"] = "scale"
    context: int = 0  # the rows to either side that unmixing a row needs
    lags: tuple[int, ...] = ()  # the earlier rows that a source's model looks at
    rate: float = 0.0  # of sources that are told apart by position, and judged by spectrograms
    trained: bool = False  # each fit trains a network, so refits are few
    restricted: bool = False  # a nonlinear family so narrow that a wrong fit can look independent
    reduces: bool = False  # a nonlinear model with channels to spare, which `mixed` rebuilds
    collapsed: int = 0  # how many of the last components encode nothing
    pinned: tuple[int, ...] = ()  # components with hard edges, and orthogonal to all the others
    independent: bool = True  # False if the sources may depend on each other, as causes do
    refits_decide: bool = True  # False if a fit to half of the rows is far worse than one to all
    # From the sources, the channels and what the sources leave of those, in consecutive rows.
    measure: Callable[[Array, Array, Array], Measured] | None = field(default=None, compare=False)
    premises: tuple[Premise, ...] = ()
    notes: Notes = ()


def right_count(seen: int, fitted: int, verb: Literal["hold", "share"] = "hold") -> Premise:
    """A nonlinear model of too few sources blends them, and one of too many splits them."""
    check = LimitCheck.at_most("miscounted sources", abs(seen - fitted), 0)
    opening = (
        f"The {'views' if verb == 'share' else 'data'} seem to {verb} {counted(seen, 'source')}"
    )
    if seen > fitted:
        meaning = (
            f"{opening}, so the reduction to {fitted} loses some, or blends them into the rest."
        )
        return Premise(check, meaning, f"Fit {seen} components.", "reduction")
    meaning = (
        f"{opening} above the noise, and the model has {fitted}. Any others are lost in the noise, "
        "or move together with these. The spare components hold noise, or parts of real sources."
    )
    if not seen:
        return Premise(check, meaning, "Check that row i is one moment in every view.", "unshared")
    remedy = f"Fit {counted(seen, 'component')}, or reduce the noise."
    return Premise(check, meaning, remedy, "noise" if verb == "hold" else "unshared")


def unmet(premises: Iterable[Premise]) -> Premise | None:
    return next((premise for premise in premises if not premise.check.passed), None)


@dataclass(frozen=True)
class State:
    """A fitted model as JSON values and arrays. Those of a file are checked as they are read."""

    values: Mapping[str, Any]
    arrays: Mapping[str, Any] = field(default_factory=dict)
    names: list[str] | None = None  # of the channels
    chosen: Any = None  # the fitted model that a search settled on

    def value(self, name: str, kind: type) -> Any:
        value = self.values[name]
        if type(value) is not kind:
            raise InputError(f"{name} is {value!r}")
        return value

    def array(self, name: str, shape: Shape) -> Array:
        array = self.arrays[name]
        if array is None or array.dtype.kind != "f" or array.shape != shape:
            raise InputError(f"{name} is not an array of floats of shape {shape}")
        if not np.isfinite(array).all():
            raise InputError(f"{name} is not finite")
        return array


@runtime_checkable
class Separator(Protocol):
    n_components_: int

    def read(self, X: Data) -> Observed:
        """The fitted channels of what a user passed, checked."""

    def assumptions(self, criteria: Criteria = ...) -> Assumptions: ...

    def unmixed(self, run: Array) -> Array:
        """The sources of consecutive rows."""

    def contribution(self, run: Array, components: list[int]) -> Array:
        """What these components add to the channels in consecutive rows."""

    def refit(self, data: Observed, side: Data, seed: int) -> "Separator":
        """A model of the same kind and size, fitted from starts that owe nothing to this one."""


@runtime_checkable
class Estimator(Separator, Protocol):
    """A separator of Headwater's own, which the commands can fit, describe and save."""

    def fit(self, X: Data, y: Data = None) -> Self: ...

    def get_params(self) -> dict[str, Any]: ...

    def describe(self) -> str:
        """How the fit went, to follow the method's name."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


@runtime_checkable
class ViewSeparator(Separator, Protocol):
    """One that is identified by views. Its rows hold them side by side, NaN where one is absent."""

    @property
    def n_views_(self) -> int: ...

    @property
    def noise_(self) -> Array: ...

    shared_by_: Array

    def by_view(self, run: Array) -> ViewStack:
        """Each view's own estimate of the sources."""

    def view(self, index: int) -> Any:
        """One view's map, with `unmixed`, `mixed`, `contribution` and its channels' names."""


class CausalSeparator(Separator, Protocol):
    """One that is identified by the mechanisms that its conditions change."""

    def identified(self, sources: Array, conditions: pd.DataFrame) -> Identified: ...


@runtime_checkable
class Decoding(Separator, Protocol):
    """An autoencoder."""

    n_active_: int
    mean_: Array
    scale_: Array

    @property
    def sample_shape(self) -> Shape: ...

    def mixed(self, sources: Array) -> Array:
        """The flat rows that the decoder makes."""


def in_blocks(
    model: Separator, data: Observed, removing: list[int] | None = None
) -> Iterator[Array]:
    """The sources, or the rows less some components, a block at a time.

    Each block is worked with the neighbouring rows that it needs, but never across a join.
    """
    context = model.assumptions().context
    for run in data.runs() if context else [data.values]:
        for rows in row_blocks(len(run), run.shape[1], 4 * context or 1):
            first = max(rows.start - context, 0)
            block = run[first : rows.stop + context]
            if removing is None:
                made = model.unmixed(block)
            else:  # a NaN in a BAD span must not spread to the other channels
                made = block - np.nan_to_num(model.contribution(block, removing), copy=False)
            yield made[rows.start - first : rows.stop - first]
            release(run)


def sources_of(
    model: Separator, data: Observed, dtype: DTypeLike = float, order: Literal["C", "F"] = "C"
) -> Array:
    shape = (len(data.values), model.n_components_)
    return Spool(shape, dtype, order).fill(in_blocks(model, data))


def cleaned(model: Separator, data: Observed, components: list[int]) -> Array:
    return Spool(data.values.shape, float).fill(in_blocks(model, data, components))
