"""Choose a model: the simplest first, and another only for a clear gain that the audit backs."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.parallel import serial_blas
from headwater.core.progress import OutOfTimeError, deadline
from headwater.core.validation import generator
from headwater.separate.conditions import Coding
from headwater.separate.contract import unmet
from headwater.separate.registry import Candidate, Method, methods
from headwater.separate.runs import has_memory, having_past
from headwater.separate.selection import Gain
from headwater.trust._audit import conclude, still_open
from headwater.trust._checks.conditional import within_labels
from headwater.trust._measuring import measure, source_count
from headwater.trust._result import Audit
from headwater.trust._subject import Subject

MOST_COMPONENTS = 16
ROWS_A_COMPONENT = 500
USUAL_SECONDS = 600.0
_MOST_ROWS, _USUALLY_SHARED = 100_000, 8


@dataclass(frozen=True)
class Choice:
    method: Method
    model: Any
    audit: Audit
    reasons: tuple[str, ...] = ()

    @property
    def supported(self) -> int:
        return self.audit.verdicts.count("supported")

    @property
    def settled(self) -> bool:
        return self.supported == len(self.audit.findings)

    def noting(self, reason: str) -> "Choice":
        return replace(self, reasons=(*self.reasons, reason))

    def tally(self) -> str:
        alone = f"supports {self.supported} of {len(self.audit.findings)}"
        if not (stable := sum(group.stable for group in self.audit.groups)):
            return f"the audit {alone}"
        groups = f"finds {counted(stable, 'stable group')}"
        return f"the audit {alone}, and {groups}" if self.supported else f"the audit {groups}"


def _mostly(audit: Audit, cause: str) -> bool:
    causes: list[str] = [f.cause for f in audit.findings if f.cause]
    return 2 * causes.count(cause) > len(causes)


def _symptoms(linear: Choice, subject: Subject) -> set[str]:
    """What the audit of the linear model leaves for another model to try."""
    findings = linear.audit.findings
    symptoms = {"any"} | ({"auxiliary variable"} if subject.side is not None else set())
    if any(f.verdict == "dependent" or f.cause == "blend" for f in findings):
        symptoms.add("dependence")
    if subject.views is not None:
        return symptoms
    if _mostly(linear.audit, "delays") and subject.data.kinds is None:
        return symptoms | {"delays"}  # which no other model undoes
    ordered = subject.in_order(_MOST_ROWS)
    sources = ordered.sources[:, [f.verdict != "supported" for f in findings]]
    if subject.side is not None:  # a level that a label sets is no memory
        labels = Coding.of(subject.side).read(subject.side).label
        sources = within_labels(sources, labels[ordered.picks])
    present = having_past(ordered.compared, 1)
    enough = max(sources.shape[1] - 1, 1)
    if len(present) > len(sources) / 2 and has_memory(sources, present, 1).sum() >= enough:
        symptoms.add("memory")
        if "dependent" not in linear.audit.verdicts and sum(f.looks_gaussian for f in findings) > 1:
            symptoms.add("Gaussian with memory")
    return symptoms


def _against_networks(linear: Choice, subject: Subject, d: int, filtered: bool) -> str | None:
    """Why no nonlinear model of `d` components is worth training, if none is."""
    audit, rows = linear.audit, subject.rows
    if filtered:
        return "a filter does not pass through nonlinear mixing"
    if d > MOST_COMPONENTS:
        return f"that is done for at most {MOST_COMPONENTS} components"
    if rows < ROWS_A_COMPONENT * d:
        return (
            f"there are {counted(rows, 'row')}, and this many components need "
            f"{ROWS_A_COMPONENT * d:,}"
        )
    if _mostly(audit, "delays"):
        return "sources reach the channels with delays, which none of them undoes"
    if d <= linear.supported:
        return "the linear model has found that many"
    if _mostly(audit, "noise") and d >= subject.data.values.shape[1]:
        return "the trouble is sensor noise, which none of them removes without spare channels"
    return None


def _counted(linear: Choice, subject: Subject, rng: np.random.Generator) -> int | None:
    """Fewer sources than the linear model has components, if the data clearly hold fewer."""
    if subject.data.kinds or _mostly(linear.audit, "delays"):
        return None
    with serial_blas():
        count = source_count(subject, rng.spawn(1)[0])
    return count if count and count < linear.model.n_components_ else None


@dataclass(frozen=True)
class _Trials:
    prepared: Any
    X: Any
    u: Any
    seed: int
    splits: Any
    criteria: Criteria
    rng: np.random.Generator
    rate: float | None
    asked: int | None  # how many components
    linear: int  # how many the linear model has
    count: int | None  # how many a network is to have; None if it counts them itself

    def _with_echoes(self, best: Choice, method: Method, model: Any, said: str) -> Choice:
        """An instantaneous model leaves delayed sources mixed, so a partial success is better."""
        subject = Subject.of(model, self.X, self.u, self.criteria, self.rng)
        found = measure(subject, self.criteria, self.rng)
        audit = conclude(subject, found, self.splits, self.criteria, self.rng)
        new = Choice(method, model, audit, best.reasons)
        said = f"{said} for the delays, and {new.tally()}"
        if new.supported > best.supported:
            return new.noting(f"{said}.")
        if new.supported == best.supported and audit.purity.mean() > best.audit.purity.mean():
            return new.noting(f"{said}, but finds its components purer.")
        return best.noting(f"{said}, which is no better.")

    def attempt(self, best: Choice, method: Method, candidate: Candidate) -> Choice:
        """The candidate if it is better than the best so far, and otherwise that."""
        settings = {
            **method.settings_at(self.rate),
            **candidate.settings,
            "random_state": self.seed,
        }
        echoes = candidate.symptom == "delays"  # which fill every dimension, whatever the sources
        count = self.count if candidate.cost else self.linear
        count = self.asked if echoes else count
        X = self.prepared if method.linear else self.X
        try:
            model = method.estimator(count, **settings).fit(X, self.u)
        except InputError as error:
            return best.noting(f"{candidate.title} cannot be fitted: {error}")
        said = f"{candidate.title} was fitted"
        if echoes:
            return self._with_echoes(best, method, model, said)
        if candidate.cost:  # a more flexible model has to earn its place
            gain = Gain(model.gain_, model.gain_stderr_)
            said = (
                f"{candidate.title}: {gain.value:+.3f} ± {gain.stderr:.3f} nats a held-out row "
                "over linear"
            )
            if not gain.beats(getattr(best.model, "gain_", 0.0)):
                return best.noting(f"{said}, which is no clear gain on the best so far.")
        needed = best.supported + (not best.settled)
        needed = min(needed, max(model.n_components_, best.supported))
        subject = Subject.of(model, X, self.u, self.criteria, self.rng)
        if premise := unmet(subject.assumed.premises):
            return best.noting(f"{said}. {premise.meaning}")
        found = measure(subject, self.criteria, self.rng)
        if (hopeful := still_open(subject, found, self.criteria).sum()) < needed:
            if found.links.any():
                return best.noting(f"{said}, but its components still depend on each other.")
            if premise := unmet(found.premises):
                return best.noting(f"{said}. {premise.meaning}")
            return best.noting(f"{said}, but the audit can support at most {hopeful}.")
        audit = conclude(subject, found, self.splits, self.criteria, self.rng)
        new = Choice(method, model, audit, best.reasons)
        if new.supported < needed:
            return best.noting(f"{said}, but the audit supports only {new.supported}.")
        return new.noting(f"{said}, and the audit supports {new.supported}.")


def choose(
    linear: Choice,
    prepared: Any,
    X: Any,
    u: Any,
    seed: int,
    *,
    seconds: float | None,
    splits: Any = None,
    filtered: bool = False,
    rate: float | None = None,
    asked: int | None = None,
) -> Choice:
    """Go on for at most so many seconds. Linear models get `prepared`, and the others `X`."""
    views, criteria = linear.method.takes == "views", linear.audit.criteria
    best = linear.noting(f"Linear {'mixing' if views else 'ICA'}: {linear.tally()}.")
    if best.settled:
        return best.noting("Nothing more flexible is needed.")
    rng, d = generator(seed), linear.model.n_components_
    subject = Subject.of(linear.model, prepared, u, criteria, rng)
    symptoms = _symptoms(linear, subject)
    entries = [
        (m, c) for m in methods(views).values() for c in m.candidates if c.symptom in symptoms
    ]
    entries.sort(key=lambda entry: entry[1].cost)
    count: int | None = d
    if asked is None and views:
        count = None
    elif asked is None and not filtered and any(c.cost for _, c in entries):
        count = _counted(linear, subject, rng) or d
        if count < d:
            best = best.noting(f"The channels seem to hold {counted(count, 'source')} and noise.")
    search = _Trials(prepared, X, u, seed, splits, criteria, rng, rate, asked, d, count)
    likely = count or min(d, max(_USUALLY_SHARED, linear.supported + 1))
    if reason := _against_networks(linear, subject, likely, filtered):
        best = best.noting(f"Nonlinear models were not tried: {reason}.")
        entries = [entry for entry in entries if not entry[1].cost]
    elif not entries:
        return best.noting(
            "Nonlinear mixing would have left dependence, and there is no auxiliary variable or "
            "order in time to tell the rest apart, so nothing else was tried."
        )
    if not entries:
        return best

    title, warnings, skipped = "the linear model", list[str](), []
    end = time.monotonic() + (np.inf if seconds is None else seconds)
    for method, candidate in entries:
        if best.settled and method.name not in best.method.mimics:
            continue
        try:
            with silenced() as raised, serial_blas(), deadline(end):
                new = search.attempt(best, method, candidate)
        except OutOfTimeError:
            skipped.append(candidate.title)
            continue
        if new.model is not best.model:
            title, warnings = candidate.title, raised
            title = title if title[:2].isupper() else title[0].lower() + title[1:]
        best = new
    for message in warnings:
        warn(message)
    if skipped:
        best = best.noting(
            f"The time budget of {seconds:g} s ran out, so these were skipped: {listing(skipped)}."
        )
    return best.noting(f"So the choice is {title}.")
