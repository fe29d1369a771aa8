"""`hw.AutoICA`: try models cheapest first, and move on only for evidence from held-out rows."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, final

import numpy as np
import pandas as pd
from scipy.signal import stft
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.parallel import serial_blas
from headwater.core.progress import OutOfTimeError, deadline
from headwater.core.shards import gathered
from headwater.core.validation import Data, Observed, RandomState, check_positive, generator
from headwater.separate.base import DEFAULT_CRITERIA, BaseSeparator
from headwater.separate.conditions import Coding, auxiliary_table
from headwater.separate.contract import Assumptions, State, sources_of, unmet
from headwater.separate.registry import Candidate, Method, methods
from headwater.separate.runs import are_counts_in_time, as_runs, has_memory, having_past, stretches
from headwater.separate.selection import Gain
from headwater.trust._audit import audit, examine
from headwater.trust._case import check_auditable
from headwater.trust._result import Audit

MOST_COMPONENTS = 16  # for which a network is tried
ROWS_A_COMPONENT = 500  # that a network needs, so that each half of the audit has 250
_MOST_ROWS = 100_000  # in which symptoms are looked for
_USUALLY_SHARED = 8  # sources of views, assumed until they are counted
_FREE_FORM_COST = 20  # from which a candidate is a flow that can make any data independent
# In nats a row for each source: a gain that shows real curvature, whatever the audit then says.
_LARGE_GAIN = 0.1
_MOST_FILTERED = 8  # sources, which is the convolutive model's limit
_FEWEST_FILTERED_ROWS = 10_000  # for a quarter of them to show dependence across frequencies
_LEAST_COHERENCE = 0.2  # in nats: less dependence than this is not worth a filter
_LOWEST_SOUND_RATE = 4000  # Hz
_LIKELY_RATES = (16_000.0, 1000.0)  # of sound and of body signals, tried if the rate is unknown


@dataclass(frozen=True)
class Choice:
    """The best model so far, and what was tried on the way to it."""

    method: Method
    model: Any  # any of the registry's estimators
    audit: Audit
    reasons: tuple[str, ...] = ()

    @classmethod
    def of_counts(
        cls,
        X: Data,
        u: Data,
        asked: int | None,
        seed: int,
        splits: int | Literal["full"] | None = None,
        groups: Data = None,
    ) -> Self | None:
        """The encoder of counts, for counts in order of time, if it gains on held-out rows.

        It comes before linear ICA, which takes minutes to return such cells one by one.
        """
        if not are_counts_in_time(as_runs(X).values):
            return None
        method = methods(views=False)["temporal" if u is None else "auxiliary"]
        with silenced() as raised:
            model = method.estimator(asked, random_state=seed).fit(X, u)
        if not Gain(model.gain_, model.gain_stderr_).beats(max(model.control_gain_, 0)):
            return None
        for message in raised:
            warn(message)
        reasons = (
            f"These are sparse counts, such as spikes, so they got {model.describe()}.",
            f"So the choice is {method.title}. Linear ICA was not tried; ask for it by name.",
        )
        verdicts = audit(model, X, u, groups=groups, n_splits=splits, random_state=seed)
        return cls(method, model, verdicts, reasons)

    @property
    def usable(self) -> int:
        return len(self.audit.usable)

    @property
    def settled(self) -> bool:
        return self.usable == len(self.audit.findings)

    def noting(self, reason: str) -> "Choice":
        return replace(self, reasons=(*self.reasons, reason))

    def tally(self) -> str:
        passed = f"the audit passes {self.usable} of {len(self.audit.findings)}"
        stable = sum(group.stable for group in self.audit.groups)
        return f"{passed}, and finds {counted(stable, 'stable group')}" if stable else passed

    def mostly(self, cause: str) -> bool:
        """Whether the audit blames most failures on this."""
        causes: list[str] = [f.cause for f in self.audit.findings if f.cause]
        return 2 * causes.count(cause) > len(causes)


def _coherence(sources: Array) -> float:
    """How much the sources depend on each other, in nats, whatever filter each has passed through.

    It is the mutual information of Gaussians within a short block at one frequency (Pham, 2001),
    in the median block, less what the same sources give once they are shifted apart.
    """
    d = sources.shape[1]
    frames = 16
    spectra = stft(sources.T, nperseg=256 if len(sources) > 12_000 else 64)[2]
    power = (np.abs(spectra) ** 2).mean(axis=2) + 1e-300
    weights = (power / power.sum(axis=1, keepdims=True)).mean(axis=0)
    count = spectra.shape[2] // frames
    blocks = spectra[..., : count * frames].reshape(d, -1, count, frames)
    blocks /= np.linalg.norm(blocks, axis=3, keepdims=True) + 1e-300
    shifted = np.stack([np.roll(source, k, axis=1) for k, source in enumerate(blocks)])

    def information(blocks: Array) -> float:
        correlations = np.einsum("ifbt,jfbt->fbij", blocks, blocks.conj()) + 1e-3 * np.eye(d)
        return -float(np.median(weights @ np.linalg.slogdet(correlations)[1]))

    return max(information(blocks) - information(shifted), 0.0)


@dataclass(frozen=True)
class _Search:
    linear: Choice
    prepared: Data  # for linear models
    X: Data  # for the others
    data: Observed  # the same, read and compact
    u: Data
    seed: int
    splits: int | Literal["full"] | None
    groups: Data
    rate: float | None
    asked: int | None  # how many components

    def symptoms(self) -> set[str]:
        """What the audit of the linear model leaves for another model to try."""
        findings = self.linear.audit.findings
        symptoms = {"any"} if self.u is None else {"any", "auxiliary variable"}
        dependent = "dependent" in self.linear.audit.verdicts
        if dependent or any(f.cause == "blend" for f in findings):
            symptoms.add("dependence")
        if self.linear.method.takes == "views":
            return symptoms
        filterable = self.data.kinds is None  # the mixing of EEG and MEG is instantaneous
        if filterable and self.linear.mostly("delays"):
            return {"delays"}  # which no other model undoes
        picks = stretches(len(self.data.values), _MOST_ROWS)
        some = self.data.take(picks)
        sources = sources_of(self.linear.model, some)[:, [not f.usable for f in findings]]
        if self.u is not None:  # a level that a label sets is no autocorrelation
            table = auxiliary_table(self.u, self.linear.model.read(self.prepared))
            labels = Coding.of(table).read(table).label[picks]
            sources = sources - pd.DataFrame(sources).groupby(labels).transform("mean").to_numpy()
        rows = having_past(some, 1)
        enough = max(sources.shape[1] - 1, 1)
        if len(rows) > len(sources) / 2 and has_memory(sources, rows, 1).sum() >= enough:
            symptoms.add("autocorrelation")
            if not dependent and sum(f.looks_gaussian for f in findings) > 1:
                symptoms.add("autocorrelated Gaussians")
            small = len(findings) <= _MOST_FILTERED and len(picks) >= _FEWEST_FILTERED_ROWS
            if filterable and small and dependent and not self.linear.mostly("noise"):
                symptoms.add("delays")
        return symptoms

    def source_count(self) -> int | None:
        """How many sources the channels hold, if the rest is clearly noise."""
        from headwater.nets.dimension import dimension

        with serial_blas():
            surface = dimension(self.data.values)
        return surface.count if surface and surface.clear else None

    def against_networks(self, d: int) -> str | None:
        """Why no nonlinear model of `d` components is worth training, if none is."""
        rows, channels = self.data.values.shape
        if d > MOST_COMPONENTS:
            return f"that is done for at most {MOST_COMPONENTS} components"
        if rows < ROWS_A_COMPONENT * d:
            return (
                f"there are {counted(rows, 'row')}, and this many components need "
                f"{ROWS_A_COMPONENT * d:,}"
            )
        if self.linear.mostly("delays"):
            return "sources reach the channels with delays, which none of them undoes"
        if d <= self.linear.usable:
            return "the linear model has found that many"
        if self.linear.mostly("noise") and d >= channels:
            return "the trouble is sensor noise, which none of them removes without spare channels"
        return None

    def _audited(self, best: Choice, method: Method, model: Any, needed: int, said: str) -> Choice:
        """The model if the audit passes `needed` components, and otherwise the best so far."""
        X = self.prepared if method.linear else self.X
        criteria = self.linear.audit.criteria
        begun = examine(
            model, X, self.u, groups=self.groups, criteria=criteria, random_state=self.seed
        )
        if begun.hopeful < needed:
            objection = begun.objection or f"The audit can pass at most {begun.hopeful}."
            return best.noting(f"{said}. {objection}")
        new = Choice(method, model, begun.conclude(self.splits), best.reasons)
        return (best if new.usable < needed else new).noting(f"{said}, and {new.tally()}.")

    def with_filters(self, best: Choice, method: Method, title: str) -> Choice:
        """Filters must remove half of the dependence that the linear model leaves in unseen rows.

        Where the audit has blamed delays already, they need only do no worse.
        """
        rate = self.rate
        d = self.linear.model.n_components_
        needed = best.usable
        blamed = self.linear.mostly("delays")
        left: dict[float, float] = {}  # the held-out dependence, by the rate assumed
        said = f"{title} was fitted for the delays"
        if not blamed or rate is None:
            picks = stretches(len(self.data.values), _MOST_ROWS, 1)
            seen, unseen = (self.data.take(rows) for rows in np.split(picks, [len(picks) * 3 // 4]))
            for option in [rate] if rate else _LIKELY_RATES:
                with suppress(InputError):  # too many channels, or too short at this rate
                    trial = method.estimator(d, rate=option).fit(seen)
                    left[option] = _coherence(sources_of(trial, unseen))
            rate = min(left, key=left.__getitem__, default=rate)
            if not blamed:
                before = _coherence(sources_of(self.linear.model, unseen))
                after = min(left.values(), default=before)
                said = (
                    f"{title} leaves {after:.2f} nats of dependence in held-out rows, where linear "
                    f"ICA leaves {before:.2f}"
                )
                if before < _LEAST_COHERENCE or after > before / 2:
                    return best.noting(f"{said}, which is no clear gain.")
                needed = 0
        # Talkers are counted by where they stand, which body signals do not show.
        is_sound = rate is None or rate >= _LOWEST_SOUND_RATE
        model = method.estimator(self.asked if is_sound else d, rate=rate).fit(self.X)
        new = self._audited(best, method, model, needed, said)
        slow = _LIKELY_RATES[1]
        nearly_as_good = left.get(slow, np.inf) < min(left.values(), default=0) + _LEAST_COHERENCE
        failed = not new.usable or (not new.settled and model.n_components_ < d)
        if is_sound and nearly_as_good and failed:  # so it was probably no sound after all
            new = self._audited(
                best, method, method.estimator(d, rate=slow).fit(self.X), needed, said
            )
        return new

    def attempt(
        self, best: Choice, method: Method, candidate: Candidate, count: int | None
    ) -> Choice:
        """The candidate if it is better than the best so far, and otherwise that."""
        if candidate.symptom == "delays":
            return self.with_filters(best, method, candidate.title)
        count = count if candidate.cost else self.linear.model.n_components_
        model = method.estimator(
            count, **method.settings, **candidate.settings, random_state=self.seed
        )
        model.fit(self.prepared if method.linear else self.X, self.u)
        said = f"{candidate.title} was fitted"
        must_pass_more = not best.settled
        if candidate.cost:  # a more flexible model has to earn its place
            gain = Gain(model.gain_, model.gain_stderr_)
            said = (
                f"{candidate.title}: {gain.value:+.3f} ± {gain.stderr:.3f} nats a held-out row "
                "over linear"
            )
            if not gain.beats(getattr(best.model, "gain_", 0.0)):
                return best.noting(f"{said}, which is no clear gain on the best so far.")
            # A free-form flow gains on any data, a narrow family only if it is nearer the truth.
            if candidate.cost < _FREE_FORM_COST and gain.value > _LARGE_GAIN * model.n_components_:
                must_pass_more = False
        premise = unmet(model.assumptions(self.linear.audit.criteria).premises)
        if premise:
            return best.noting(f"{said}. {premise.meaning}")
        needed = min(best.usable + must_pass_more, max(model.n_components_, best.usable))
        if best.method.timed:  # filters have held out well, so only a full success displaces them
            needed = model.n_components_
        return self._audited(best, method, model, needed, said)


def choose(
    linear: Choice,
    prepared: Data,
    X: Data,
    u: Data,
    seed: int,
    *,
    seconds: float | None = None,
    splits: int | Literal["full"] | None = None,
    groups: Data = None,
    filtered: bool = False,
    rate: float | None = None,
    asked: int | None = None,
) -> Choice:
    """Go on from the linear model. Linear models get `prepared`, and the others `X`."""
    views = linear.method.takes == "views"
    best = linear.noting(f"Linear {'mixing' if views else 'ICA'}: {linear.tally()}.")
    if best.settled:
        return best.noting("Nothing more flexible is needed.")
    data = linear.model.read(prepared).compact()
    d = linear.model.n_components_
    search = _Search(linear, prepared, X, data, u, seed, splits, groups, rate, asked)
    symptoms = search.symptoms()
    entries = [
        (m, c) for m in methods(views).values() for c in m.candidates if c.symptom in symptoms
    ]
    entries.sort(key=lambda entry: entry[1].cost)
    count = None if views and asked is None else d  # views count their own sources
    countable = asked is None and not (views or filtered or data.kinds)
    if countable and any(candidate.cost for _, candidate in entries):
        count = min(search.source_count() or d, d)
        if count < d:
            best = best.noting(f"The channels seem to hold {counted(count, 'source')} and noise.")
    obstacle = search.against_networks(count or min(d, max(_USUALLY_SHARED, linear.usable + 1)))
    obstacle = "a filter does not pass through nonlinear mixing" if filtered else obstacle
    if obstacle:
        best = best.noting(f"Nonlinear models were not tried: {obstacle}.")
        entries = [entry for entry in entries if not entry[1].cost]
    elif not entries:
        best = best.noting(
            "Nonlinear mixing would have left dependence, and there is neither an auxiliary "
            "variable nor autocorrelation to tell the rest apart, so nothing else was tried."
        )
    if not entries:
        return best

    warnings = list[str]()
    skipped = []
    end = time.monotonic() + (np.inf if seconds is None else seconds)
    for method, candidate in entries:
        if best.settled and method.name not in best.method.mimics:
            continue
        if best.method.timed and candidate.cost >= _FREE_FORM_COST:  # no flow undoes a filter
            continue
        try:
            with silenced() as raised, serial_blas(), deadline(end):
                new = search.attempt(best, method, candidate, count)
        except OutOfTimeError:
            skipped.append(candidate.title)
        except InputError as error:
            best = best.noting(f"{candidate.title} cannot be fitted: {error}")
        else:
            best, warnings = new, warnings if new.model is best.model else raised
    for message in warnings:
        warn(message)
    if skipped:
        best = best.noting(
            f"The time budget of {seconds:g} s ran out, so these were skipped: {listing(skipped)}."
        )
    title = "the linear model" if best.model is linear.model else best.method.title
    return best.noting(f"So the choice is {title}.")


@final
class AutoICA(BaseSeparator):
    """Try the models that the data allow, cheapest first, and keep the best by held-out evidence.

    After linear ICA come SOBI, adaptive and convolutive ICA (for rows in time order), conformal
    IMA, post-nonlinear ICA, auxiliary ICA (given `u`), temporal ICA and free-form IMA. A nonlinear
    model must clearly gain held-out likelihood, and a free-form one must also have more components
    that pass the audit, as supported or plausible. The search stops once all of them pass.

    Nonlinear models are tried for at most 16 components, with 500 rows for each, and not where
    the audit blames delays or sensor noise. Sparse counts in order of time, such as spikes, go to
    the encoder of `TemporalICA` or `AuxiliaryICA` first, and stay there if it gains.

    Parameters
    ----------
    n_components : int, optional
        How many sources to find. By default the rank of the data.
    rate : float, optional
        Samples a second, for convolutive ICA. By default 16,000 and 1,000 are both tried.
    time_budget : float, optional
        The most seconds to spend after the linear model and its audit. A choice that ran out of
        time depends on the machine, so by default there is no limit.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    best_estimator_
        The chosen model, fitted.
    method_ : str
        Its name, as `--method` takes it.
    explanation_ : str
        What was tried, how it did and what was skipped, a line each.
    audit_ : Audit or None
        The chosen model's audit; None if there are too few rows for one. It is not saved.

    Examples
    --------
    >>> import headwater as hw
    >>> X = hw.datasets.linear(d=3, random_state=0).observed
    >>> print(hw.AutoICA(random_state=0).fit(X).explanation_)
    Linear ICA: the audit passes 3 of 3.
    Nothing more flexible is needed.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rate: float | None = None,
        time_budget: float | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.n_components = n_components
        self.rate = rate
        self.time_budget = time_budget
        self.random_state = random_state

    def fit(self, X: Data, y: Data = None, *, u: Data = None) -> Self:
        """Choose and fit a model.

        Parameters
        ----------
        X : (samples, channels)
            An array, a DataFrame, a list of them, or an MNE `Raw` or `Epochs`.
        y, u : (samples,) or (samples, columns), optional
            An auxiliary variable, under either name.

        Returns
        -------
        self
        """
        u = y if u is None else u
        seed = int(generator(self.random_state).integers(2**31))
        if self.time_budget is not None:
            check_positive("time_budget", self.time_budget, or_zero=True)
        rate = None if self.rate is None else check_positive("rate", self.rate)
        method = methods(views=False)["linear"]
        X = gathered(X)
        choice = Choice.of_counts(X, u, self.n_components, seed)
        if choice is None:
            linear = method.estimator(self.n_components, random_state=seed).fit(X)
            try:
                check_auditable(*linear.read(X).compact().values.shape)
            except InputError as error:
                self._take(linear, method.name, f"Only linear ICA was fitted. {error}")
                return self
            first = Choice(method, linear, audit(linear, X, u, random_state=seed))
            choice = choose(
                first, X, X, u, seed, seconds=self.time_budget, rate=rate, asked=self.n_components
            )
        self._take(choice.model, choice.method.name, "\n".join(choice.reasons))
        self.audit_: Audit | None = choice.audit
        return self

    def _take(self, model: Any, method: str, explanation: str) -> None:
        self.best_estimator_ = model
        self.method_ = method
        self.explanation_ = explanation
        self.audit_ = None
        self.__dict__.pop("feature_names_in_", None)
        for name in ("n_features_in_", "feature_names_in_", "n_components_", "patterns_"):
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))

    @property
    def _chosen(self) -> Any:
        check_is_fitted(self)
        return self.best_estimator_

    @available_if(lambda self: hasattr(getattr(self, "best_estimator_", None), "score"))
    def score(self, X: Data, y: Data = None) -> float:
        """The chosen model's mean log-likelihood, if it has one.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        float
        """
        return float(self._chosen.score(X, y))

    def assumptions(self, criteria: Criteria = DEFAULT_CRITERIA) -> Assumptions:
        return self._chosen.assumptions(criteria)

    def unmixed(self, run: Array) -> Array:
        return self._chosen.unmixed(run)

    def contribution(self, run: Array, components: list[int]) -> Array:
        return self._chosen.contribution(run, components)

    def state(self) -> State:
        values = {"method_": self.method_, "explanation_": self.explanation_}
        return State(values, chosen=self._chosen)

    def restore(self, state: State) -> None:
        if not isinstance(state.chosen, BaseSeparator):
            raise InputError("it holds no chosen model")
        self._take(state.chosen, state.value("method_", str), state.value("explanation_", str))
