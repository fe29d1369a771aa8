"""`hw.CausalICA`: variables that cause each other, found by the conditions that change them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import ceil
from typing import TYPE_CHECKING, ClassVar, Self, final

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from sklearn.utils import Tags

from headwater.core.arrays import Array, Arrays, means_and_scales
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.parallel import serial_blas
from headwater.core.result import LimitCheck
from headwater.core.validation import Data, RandomState, check_choice, generator
from headwater.separate._causal.mechanisms import UNEXPLAINED, TargetFit, fit_mechanisms, identify
from headwater.separate._causal.moments import ConditionMoments, fewest_rows
from headwater.separate._causal.subspace import MOST_VARIABLES, linear_subspace
from headwater.separate._flows.base import MAX_COMPONENTS, check_flow_size
from headwater.separate._flows.frames import Frame, peak_signs
from headwater.separate._flows.reduction import Reduction
from headwater.separate.base import DEFAULT_CRITERIA, ImageSeparator, Saved
from headwater.separate.conditions import auxiliary_table
from headwater.separate.contract import Assumptions, Identified, Premise, State, right_count
from headwater.separate.images import as_rows, check_features
from headwater.separate.selection import Effort, checked_count

if TYPE_CHECKING:
    from headwater.nets.algebra import Params

_MOST_CONDITIONS = 500
_ROWS_FOR_A_FLOW = 1000  # with fewer, "auto" tries none
_GAUSSIAN = 0.03  # how far the kurtosis may be from the Gaussian's, as a share of it


def _condition_labels(table: pd.DataFrame) -> list[Hashable]:
    """Each row's condition, as a number or text that a model file can hold."""
    if table.shape[1] != 1:
        raise InputError(f"The conditions have {table.shape[1]} columns. Give one label a row.")
    column = table.iloc[:, 0]
    return (column if column.dtype.kind in "biuf" else column.astype(str)).tolist()


def _control_first(labels: list[Hashable], control: Hashable) -> list[Hashable]:
    conditions = list(dict.fromkeys(labels))
    if not 2 <= len(conditions) <= _MOST_CONDITIONS:
        raise InputError(
            f"The {counted(len(labels), 'sample')} have {counted(len(conditions), 'condition')}, "
            f"and 2 to {_MOST_CONDITIONS} are needed: a control, and some that change a variable. "
            "Give each row its condition's name."
        )
    if control is None:
        return conditions
    named = [label for label in conditions if label == control or str(label) == str(control)]
    if not named:
        names = list(map(str, conditions))
        raise InputError(
            f"The control is {control!r}, which no row has. The conditions are {listing(names)}."
            + suggestion(str(control), names)
        )
    return list(dict.fromkeys([*named, *conditions]))


def _central_first(conditions: list[Hashable], moments: ConditionMoments) -> list[Hashable]:
    """For shuffled rows, where to come first means nothing."""
    control = conditions[moments.most_central()]
    if control != conditions[0]:
        warn(
            f"The conditions' rows are shuffled, so {control!r} was taken as the control: it is "
            "the nearest to all the others. If it is not, name the control."
        )
    return _control_first(conditions, control)


@dataclass(frozen=True)
class _Fit:
    """A map from the channels to codes, and the linear model of those."""

    entry: Frame | Reduction
    flow: "Params"  # None for linear mixing
    codes: Array
    noise: Array
    seen: int
    mechanisms: TargetFit

    @property
    def explained(self) -> int:
        return int((self.mechanisms.target != UNEXPLAINED).sum())


@final
class CausalICA(ImageSeparator):
    """Any mixing of variables that cause each other, given conditions that each change one.

    The variables follow a linear causal model. Each condition but the control changes the
    mechanism of one of them, or of none, and which one is not known. A hard intervention cuts its
    variable off from its causes, and identifies it. A soft one leaves it blended with its
    ancestors, and a variable that no condition touches is known only within a subspace.
    `hw.audit(model, X, conditions)` says which holds.

    Linear mixing (Squires et al., 2023) is fitted from each condition's mean and covariance.
    Nonlinear mixing (Buchholz et al., 2023) also takes the variables to be Gaussian.

    Parameters
    ----------
    n_components : int, optional
        How many variables there are. By default they are counted. A linear model takes up to 128,
        and a nonlinear one 32.
    mixing : {"auto", "linear", "nonlinear"}
        By default a nonlinear model is tried if the linear one leaves something unexplained and
        the rows are not Gaussian. It is kept if it needs fewer variables, or explains more
        conditions.
    control : label, optional
        The condition without an intervention. By default it is the first; or, if the conditions'
        rows are shuffled together, the one that is nearest to all the others.
    n_init, max_iter : int
        For nonlinear mixing: how many starts there are, and how many steps the best one takes.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    targets_ : dict
        For each condition, the number of the component that it changes. It is None for the
        control, for a condition that changes nothing beyond chance, and for one in `unexplained_`.
    unexplained_ : list
        The conditions that no single target explains, as when one sets two variables. They take no
        part in the fit.
    conditions_ : list
        The control, and then the others in the order of their first rows. The components follow
        that order, and those that are no condition's target come last.
    mixing_kind_ : {"linear", "nonlinear"}
    patterns_ : (channels, n_components_)
        How far each channel moves with one standard deviation of a variable, while the other
        variables are held.
    mean_, scale_, n_components_
        As for `ICA`.

    Examples
    --------
    >>> import headwater as hw
    >>> truth, X, conditions, _ = hw.datasets.latent_causes(random_state=0)
    >>> model = hw.CausalICA().fit(X, conditions)
    >>> model.targets_
    {0: None, 1: 0, 2: 1, 3: 2, 4: 3, 5: 4}
    >>> hw.measure.mcc(truth, model.transform(X)) > 0.995
    True
    """

    _SAVED: ClassVar[Saved] = {
        **ImageSeparator._SAVED,
        "_shape": list,
        "conditions_": list,
        "_target": list,  # of each condition, as `TargetFit` has it
        "_small": list,  # the conditions with too few rows to be used
        "mixing_kind_": str,
        "_learned": bool,  # whether the entry is a learned reduction
        "_seen": int,  # how many variables the data seem to hold
        "_noise": ("n_components_", "n_components_"),  # the sensors', in the components
        "patterns_": ("n_features_in_", "n_components_"),
    }
    _fixed_kind: str | None = None  # for a refit: whether the entry is "flat" or "learned"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        mixing: str = "auto",
        control: Hashable = None,
        n_init: int = 1,
        max_iter: int = 3000,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.mixing = mixing
        self.control = control
        self.n_init = n_init
        self.max_iter = max_iter
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Data, y: Data = None) -> Self:
        """Find the variables and the targets, as `fit(X, conditions)`.

        Parameters
        ----------
        X : (samples, channels) or (images, height, width[, colours])
        y : (samples,)
            Each row's condition, as a number or a name.

        Returns
        -------
        self
        """
        mixing = check_choice("mixing", self.mixing, ("auto", "linear", "nonlinear"))
        effort = Effort.of(self)
        rng = generator(self.random_state)
        observed, shape = as_rows(X)
        labels = _condition_labels(auxiliary_table(y, observed))
        conditions = _control_first(labels, self.control)
        data = observed.usable_values()
        label = pd.Index(conditions).get_indexer(labels)
        check_features(data.shape[1])
        asked = self.n_components
        if asked is not None:
            asked = checked_count(asked, min(data.shape[1], MOST_VARIABLES))
        mean, scale = means_and_scales(data)
        if not scale.any():
            raise InputError("Every channel is constant, so there is nothing to separate.")
        blank = Reduction.blank(data, tuple(shape))
        standard = blank.standard(data)

        with serial_blas():
            entry, noise, seen = linear_subspace(
                data, label, standard, blank, asked, observed.labels()
            )
            codes = entry.apply(data)
            if self.control is None and np.count_nonzero(np.diff(label)) > len(label) / 10:
                conditions = _central_first(conditions, ConditionMoments.of(codes, label))
                label = pd.Index(conditions).get_indexer(labels)
            fit = _Fit(entry, None, codes, noise, seen, fit_mechanisms(codes, label, noise))
            may_try = mixing == "auto" and (asked or 0) <= MAX_COMPONENTS
            if mixing == "nonlinear" or (may_try and _may_be_curved(fit)):
                rival = _nonlinear_fit(fit, blank, data, label, asked, effort, rng)
                is_better = rival.seen < fit.seen or rival.explained > fit.explained
                fit = rival if mixing == "nonlinear" or is_better else fit
            self._keep(fit, standard, blank.scale)
        self.mean_ = mean
        self.scale_ = scale
        self._shape = shape
        self.conditions_ = conditions
        self.n_iter_ = 1 if fit.flow is None else effort.steps
        self._remember_channels(X, observed)
        self._note_small_conditions(np.bincount(label))
        self._warn_if_unidentified()
        return self

    def _keep(self, fit: _Fit, standard: Array, units: Array) -> None:
        """Give the variables unit variance, and ICA's sign."""
        unmixing = fit.mechanisms.unmixing()
        centre = fit.codes.mean(axis=0)
        variables = (fit.codes - centre) @ unmixing.T
        deviation = variables.std(axis=0)
        slopes = np.linalg.solve(variables.T @ variables, variables.T @ standard).T
        patterns = slopes * deviation * units[:, None]
        sign = peak_signs(patterns)
        unmixing *= (sign / deviation)[:, None]
        self._entry = fit.entry
        self._flow = fit.flow
        self._exit = Frame(centre, unmixing, np.linalg.inv(unmixing))
        self.patterns_ = patterns * sign
        self.n_components_ = len(unmixing)
        self.mixing_kind_ = "linear" if fit.flow is None else "nonlinear"
        self._target = fit.mechanisms.target.tolist()
        self._seen = fit.seen
        self._learned = isinstance(fit.entry, Reduction)
        self._noise = unmixing @ fit.noise @ unmixing.T

    def _note_small_conditions(self, rows: Array) -> None:
        fewest = fewest_rows(self.n_components_)
        sizes = {self.conditions_[k]: rows[k] for k in np.flatnonzero(rows < fewest)}
        self._small = list(sizes)
        if sizes:
            small = [f"{condition!r} ({size})" for condition, size in sizes.items()]
            warn(
                f"With {counted(self.n_components_, 'variable')}, a condition needs {fewest} rows, "
                f"so these could not be used: {listing(small, 6)}. Record more, or merge them."
            )

    @property
    def targets_(self) -> dict[Hashable, int | None]:
        """For each condition, the component that it changes, or None."""
        pairs = zip(self.conditions_, self._target, strict=True)
        return {condition: target if target >= 0 else None for condition, target in pairs}

    @property
    def unexplained_(self) -> list[Hashable]:
        """The conditions that no single target explains."""
        pairs = zip(self.conditions_, self._target, strict=True)
        return [condition for condition, target in pairs if target == UNEXPLAINED]

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each variable's direct part of the channels' variance. They need not add up to 1."""
        return (self.patterns_**2).sum(axis=0) / (self.scale_**2).sum()

    def unmixed(self, run: Array) -> Array:
        codes = self._entry.apply(run)
        if self._flow is not None:
            from headwater.nets import flows

            codes = flows.forward(flows.FREE_FORM, self._flow, codes)
        return self._exit.apply(codes)

    def mixed(self, sources: Array) -> Array:
        codes = self._exit.undo(sources)
        if self._flow is not None:
            from headwater.nets import flows

            codes = flows.inverse(flows.FREE_FORM, self._flow, codes)
        return self._entry.undo(codes)

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        # A condition that is too small to be used says nothing against the model.
        unexplained = [name for name in self.unexplained_ if name not in self._small]
        changed = len(unexplained) + sum(target >= 0 for target in self._target)
        which = f"No single target explains {listing(map(repr, unexplained), 6)}."
        premises = [
            Premise(
                LimitCheck.at_least("changed conditions", changed, 1),
                "No condition differs from the control by more than chance, or by enough to show "
                "a variable.",
                "Record more rows, above all of the control, or make stronger interventions.",
                "untouched",
            ),
            Premise(
                LimitCheck.at_most("unexplained conditions", len(unexplained), changed / 2),
                f"{which} That is {len(unexplained)} of the {changed} conditions that change "
                "anything, so the model does not hold. They may act on several variables each, or "
                "differ by batch; or the mixing or the mechanisms are not of the model's kind.",
                "Check that the control is the right one, and record conditions that act on one "
                "thing each, in one batch with it.",
            ),
        ]
        if self._seen > self.n_components_:
            premises.insert(0, right_count(self._seen, self.n_components_))
        nonlinear = self._flow is not None
        return Assumptions(
            frozenset({"mechanisms"}),
            "monotone" if nonlinear else "scale",
            trained=nonlinear,
            reduces=self._learned and len(self._shape) == 1,
            independent=False,
            premises=tuple(premises),
            notes=(f"{which} Such a condition takes no part in the fit.",) if unexplained else (),
        )

    def identified(self, sources: Array, conditions: pd.DataFrame) -> Identified:
        labels = _condition_labels(conditions)
        order = _control_first(labels, self.conditions_[0])
        return identify(sources, pd.Index(order).get_indexer(labels), self._noise)

    def _unfitted(self) -> Self:
        copy = super()._unfitted()
        copy._fixed_kind = "learned" if self._learned else "flat"
        copy.set_params(n_init=1, max_iter=ceil(self.max_iter / 2))  # half the rows, half the work
        return copy.set_params(mixing=self.mixing_kind_, control=self.conditions_[0])

    def describe(self) -> str:
        targets = len({target for target in self._target if target >= 0})
        return f"{self.mixing_kind_} mixing; the conditions have {counted(targets, 'target')}"

    def _parameters(self) -> Arrays:
        arrays = self._entry.arrays("entry") | self._exit.arrays("exit")
        if self._flow is not None:
            from headwater.nets import flows

            arrays |= flows.named({"flow": self._flow})
        return arrays

    def restore(self, state: State) -> None:
        super().restore(state)
        count = self.n_components_
        linear = self.mixing_kind_ == "linear"
        targets = all(type(k) is int and UNEXPLAINED <= k < count for k in self._target)
        sizes = len(self._target) == len(self.conditions_) and (linear or count <= MAX_COMPONENTS)
        if not (targets and sizes and np.prod(self._shape) == self.n_features_in_):
            raise InputError(f"it claims {count} variables with the targets {self._target}")
        if self._learned:
            self._entry = Reduction.read(state, "entry", self.sample_shape, count)
        else:
            self._entry = Frame.read(state, "entry", self.n_features_in_, count)
        self._exit = Frame.read(state, "exit", count, count)
        self._flow = None
        if not linear:
            from headwater.nets import flows

            template = {"flow": flows.FREE_FORM.init(count, default_rng(0))}
            self._flow = flows.restored(template, state.array)["flow"]


def _may_be_curved(fit: _Fit) -> bool:
    """A linear map of Gaussian variables is Gaussian, and a flow could add nothing to that."""
    mechanisms = fit.mechanisms
    rows, width = fit.codes.shape
    is_whole = fit.explained == len(mechanisms.target) and mechanisms.target.max() + 1 == width
    chance = 4 * np.sqrt(8 / (width * (width + 2) * rows))  # Mardia's standard error, four times
    is_gaussian = abs(mechanisms.kurtosis - 1) < _GAUSSIAN + chance
    return rows >= _ROWS_FOR_A_FLOW and not (is_whole or is_gaussian)


def _nonlinear_fit(
    linear: _Fit,
    blank: Reduction,
    data: Array,
    label: Array,
    asked: int | None,
    effort: Effort,
    rng: Generator,
) -> _Fit:
    from headwater.nets import flows
    from headwater.nets.dimension import dimension
    from headwater.separate._causal.nonlinear import fit_flow

    seen = linear.seen
    surface = None if effort.refitting else dimension(data, one_unit=len(blank.shape) > 1)
    if surface and (surface.clear or seen > MAX_COMPONENTS):
        seen = min(surface.count, seen)
    count = asked or seen
    check_flow_size(len(data), count)
    # Where the linear model needs no more variables, the surface is flat.
    is_flat = effort.kind == "flat" if effort.refitting else count >= linear.seen
    start = linear.entry if is_flat else replace(blank, latent=count)
    entry, flow = fit_flow(start, data, label, effort, rng)
    codes = flows.forward(flows.FREE_FORM, flow, entry.apply(data))
    noise = np.zeros((count, count))  # the audit measures what a reduction lets through
    return _Fit(entry, flow, codes, noise, seen, fit_mechanisms(codes, label, noise))
