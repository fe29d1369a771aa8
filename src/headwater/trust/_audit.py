"""`hw.audit`. The data travel one way: measure the sources, refit, and judge."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from headwater.core.criteria import Criteria
from headwater.core.errors import InputError
from headwater.core.parallel import serial_blas
from headwater.core.validation import check_count, generator
from headwater.separate.contract import unmet
from headwater.trust._measuring import SourceEvidence, measure
from headwater.trust._refits import refit
from headwater.trust._result import Audit
from headwater.trust._subject import Subject
from headwater.trust._verdicts import judge, own_checks


def _checked(criteria: Any) -> Criteria:
    if not isinstance(criteria, Criteria | None):
        raise InputError(f"criteria is {criteria!r}; pass one such as hw.Criteria(purity=0.9).")
    return criteria or Criteria()


def still_open(subject: Subject, found: SourceEvidence, criteria: Criteria) -> np.ndarray:
    """For each component, whether it will be supported if refits find it."""
    return np.array([all(c.passed for c in own) for own in own_checks(subject, found, criteria)])


def conclude(
    subject: Subject,
    found: SourceEvidence,
    splits: int | Literal["full"] | None,
    criteria: Criteria,
    rng: np.random.Generator,
) -> Audit:
    refits = refit(subject, still_open(subject, found, criteria), splits, criteria, rng)
    return judge(subject, found, refits, criteria)


@dataclass(frozen=True)
class Examination:
    """The first, cheap step of an audit: all that shows without a refit."""

    subject: Subject
    evidence: SourceEvidence
    criteria: Criteria
    rng: np.random.Generator

    @property
    def hopeful(self) -> int:
        """How many components will be supported or plausible, if refits find them again."""
        return int(still_open(self.subject, self.evidence, self.criteria).sum())

    @property
    def objection(self) -> str | None:
        """What the model's first unmet premise means, if one is unmet."""
        premise = unmet(self.evidence.premises)
        return premise.meaning if premise else None

    def conclude(self, n_splits: int | Literal["full"] | None = None) -> Audit:
        """Refit, and give the verdicts."""
        if n_splits not in (None, "full"):
            n_splits = check_count("n_splits", n_splits, least=2)
        with serial_blas():
            return conclude(self.subject, self.evidence, n_splits, self.criteria, self.rng)


def examine(
    model: Any,
    X: Any,
    u: Any = None,
    *,
    groups: Any = None,
    criteria: Criteria | None = None,
    random_state: Any = 0,
) -> Examination:
    """Begin an audit, with the arguments of `audit`."""
    rng, criteria = generator(random_state), _checked(criteria)
    with serial_blas():
        subject = Subject.of(model, X, u, criteria, rng, groups)
        return Examination(subject, measure(subject, criteria, rng), criteria, rng)


def audit(
    model: Any,
    X: Any,
    u: Any = None,
    *,
    groups: Any = None,
    n_splits: int | Literal["full"] | None = None,
    criteria: Criteria | None = None,
    random_state: Any = 0,
) -> Audit:
    """Give each of a fitted model's components a verdict and a purity, with the evidence.

    - "dependent": it still depends materially on other components.
    - "ambiguous": refits on disjoint halves of `X` find something else; or it holds other sources,
      noise or delayed copies; or nothing in the model tells it from another component.
    - "supported": it passed every check. That is evidence, not proof.

    Parameters
    ----------
    model
        A fitted scikit-learn transformer or pipeline. It is cloned for the refits, not changed.
    X : (samples, channels), or a list of views
        The data it was fitted on, with rows in their original order.
    u : (samples,) or (samples, columns), optional
        The auxiliary variable. With it, dependence is judged given u.
    groups : (samples,), optional
        Each row's trial, run, document or subject. A group's rows all go to the same half.
    n_splits : int or "full", optional
        How often to split the rows in two; each split costs two fits. By default a network gets 2,
        and a linear model as many as it takes to settle the verdicts. "full" never stops early.
    criteria : Criteria, optional
        The limits that a supported component meets.
    random_state : int, Generator, RandomState or None
        Seeds the splits, refits and surrogates.

    Returns
    -------
    Audit

    Examples
    --------
    >>> import headwater as hw
    >>> X = hw.datasets.linear(d=4, gaussians=2, random_state=0).observed
    >>> sorted(hw.audit(hw.ICA(random_state=0).fit(X), X).verdicts)
    ['ambiguous', 'ambiguous', 'supported', 'supported']
    """
    examination = examine(model, X, u, groups=groups, criteria=criteria, random_state=random_state)
    return examination.conclude(n_splits)
