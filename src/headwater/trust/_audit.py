"""`hw.audit`. The data travel one way: gather the evidence, refit, and judge.

The rule is the same for every model. A component is supported if the lower limit on its purity
passes the criterion. The calibration behind that limit holds only for a component that passes its
checks, so one that fails any has no limit, and the check names the cause.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import InputError, listing
from headwater.core.parallel import serial_blas
from headwater.core.validation import Data, RandomState, check_count, generator
from headwater.separate.contract import Cause, unmet
from headwater.trust._case import AuditCase
from headwater.trust._causes import WORDS, explain, explain_group
from headwater.trust._dependence import by_label
from headwater.trust._evidence import ALL_NOISE, Evidence, gather
from headwater.trust._purity import weighted
from headwater.trust._refits import Refits, Splits, refit
from headwater.trust._result import Audit, Finding, Group

# Ties this strong always put two components in one group.
_STRONG_DEPENDENCE = 0.05  # nats
_STRONG_LEAKAGE = 0.08
_MINOR = 0.6  # of a group's strongest tie


def _impurities(evidence: Evidence) -> dict[Cause, Array]:
    """For each cause, the estimated share of each component that it accounts for."""
    shares = defaultdict[Cause, Array](lambda: np.zeros(evidence.count))
    parts = weighted(evidence.table, "estimate", evidence.signs)
    for name, cause in evidence.causes.items():
        shares[cause] += parts[name]
    return shares


def _groups(evidence: Evidence, refits: Refits) -> list[Group]:
    """Merge doubtful components along their ties, strongest first.

    A tie is dependence or leakage, as a multiple of a strong one. A strong source, such as a heart,
    is weakly tied to everything and would swallow every other group. So a group that is already
    stable ignores a tie that is weak, and minor beside its own.
    """
    criteria = evidence.criteria
    label = np.arange(evidence.count)
    doubted = ~evidence.passing()
    nats = evidence.links * np.maximum(evidence.dependence.pairs.value / _STRONG_DEPENDENCE, 1e-9)
    leaks = refits.leakage * (refits.leakage > criteria.leakage) / _STRONG_LEAKAGE
    ties = np.max([nats, leaks, evidence.alike], axis=0) * np.outer(doubted, doubted)
    score = cache(lambda *members: refits.stability_of(np.array(members)))

    def settled(k: int) -> bool:
        members = np.flatnonzero(label == label[k])
        return len(members) > 1 and score(*members) >= criteria.stability

    def ignores(k: int, tie: float) -> bool:
        inside = np.ix_(label == label[k], label == label[k])
        return tie < min(1, _MINOR * ties[inside].max()) and settled(k)

    for i, j in sorted(np.argwhere(ties), key=lambda pair: -ties[*pair]):
        if label[i] != label[j] and not (ignores(i, ties[i, j]) or ignores(j, ties[i, j])):
            label[label == label[j]] = label[i]

    # Where the model does not hold, a span that recurs is still no source.
    holds = not unmet(evidence.premises) and not evidence.echoes
    groups = []
    for members in sorted(by_label(label), key=min):
        if len(members) > 1:
            stable = holds and settled(members[0]) and len(members) < len(label)
            meaning = explain_group(evidence, members, score(*members), stable)
            groups.append(Group(tuple(members.tolist()), score(*members), stable, meaning))
    return groups


def _notes(evidence: Evidence, collapsed: range) -> list[str]:
    notes = [f"Collapsed, and so not tested: {listing(collapsed, 16)}."] if collapsed else []
    premise = unmet(evidence.premises)
    if premise:
        notes.append(premise.meaning)
    if premise and premise.exempt:
        notes.append(
            f"That leaves components {listing(premise.exempt)} to be judged on their own: they "
            "have hard edges, and are orthogonal to all the others and independent of them."
        )
    excused = (evidence.dependence.pairs.value > evidence.criteria.dependence).any(axis=1)
    weak = np.flatnonzero(excused & evidence.passing())
    if len(weak):
        notes.append(
            f"The dependence check is weak for {listing(weak, 16)}: slow or periodic signals line "
            "up by chance, so real dependence could have passed for chance."
        )
    return notes + evidence.notes


def _estimate(evidence: Evidence, refits: Refits) -> tuple[Array, Array, Array]:
    """Each component's purity, and its shares of noise and of other sources."""
    shares = _impurities(evidence)
    noise = np.minimum(shares["noise"], ALL_NOISE)
    # No share can be measured once it is most of the component, so a tenth is left.
    others = np.clip(sum(shares.values()) - noise, 0, 0.9 * (1 - noise))
    # What the model cannot identify is no better than a random rotation of so many sources, whose
    # best squared correlation with one of them is about (1 + log n) / n.
    unidentified = np.array([bool(unmet(evidence.premises_of(k))) for k in range(evidence.count)])
    rivals = np.where(unidentified, max(unidentified.sum(), 2), evidence.alike.sum(axis=1) + 1)
    exact = (1 + np.log(rivals)) / rivals
    if evidence.case.assumed.refits_decide:
        exact = np.minimum(exact, refits.stability**2)
    return np.sqrt((1 - noise - others) * exact), noise, others


def judge(evidence: Evidence, refits: Refits) -> Audit:
    """Complete the evidence with the refits, and give the verdicts."""
    criteria = evidence.criteria
    assumed = evidence.case.assumed
    evidence.sign("instability", 1 - refits.stability**2)
    evidence.sign("constant", np.ones(evidence.count))
    # The calibration knows nothing of groups, so their confirmation can only fail a component.
    stability = np.minimum(refits.stability, refits.confirmation)
    if assumed.refits_decide:
        evidence.at_least("stability", stability, criteria.stability)
        evidence.at_most("leakage", refits.leakage.max(axis=1), criteria.leakage)
    if refits.sharing is not None:
        evidence.at_least("sharing", refits.sharing, evidence.least_sharing)
    purity, noise, others = _estimate(evidence, refits)
    evidence.at_least("purity", purity, criteria.purity)

    passing = evidence.passing()
    most = np.sum(list(weighted(evidence.table, "limit", evidence.signs).values()), axis=0)
    lower = np.minimum(np.sqrt(np.maximum(1 - most, 0)), purity) * passing
    outcomes = {
        "supported": passing & (lower >= criteria.purity),
        "plausible": passing,
        "dependent": evidence.links.any(axis=1),
    }
    columns = {
        "verdict": np.select(list(outcomes.values()), list(outcomes), "ambiguous"),
        "purity": purity,
        "purity_lower": lower,
        "other_sources": others,
        "noise": noise,
        "estimation_error": 1 - noise - others - purity**2,
        "stability": stability,
        "recurrence": refits.agreements.min(axis=0).mean(axis=0).clip(0, refits.confirmation),
        "leakage": refits.leakage.max(axis=1),
        "dependence": evidence.dependence.pairs.value.max(axis=1),
        "predictability": evidence.dependence.predictable.value,
        "looks_gaussian": evidence.gaussian,
        "sharing": refits.sharing,
    }
    groups = _groups(evidence, refits)
    findings = []
    group_of = {k: group.members for group in groups for k in group.members}
    in_stable_groups = {k for group in groups if group.stable for k in group.members}
    shares = {**_impurities(evidence), "unstable": columns["estimation_error"]}
    total = evidence.case.model.n_components_
    collapsed = range(total - assumed.collapsed, total)
    for k, facts in enumerate(pd.DataFrame(columns).to_dict("records")[: collapsed.start]):
        heaviest = max(shares, key=lambda cause: shares[cause][k])
        words = explain(evidence, k, heaviest, refits.leakage[k], k in in_stable_groups, facts)
        checks = tuple(evidence.checks_of(k))
        findings.append(Finding(k, *words, **facts, group=group_of.get(k, ()), checks=checks))
    findings += [Finding(k, "collapsed", *WORDS["collapsed"]) for k in collapsed]
    return Audit(
        tuple(findings),
        tuple(groups),
        np.pad(evidence.dependence.pairs.value, (0, total - evidence.count)),
        np.pad(refits.leakage, (0, total - evidence.count)),
        len(refits.joint),
        tuple(_notes(evidence, collapsed)),
        evidence.conditions,
        criteria,
        evidence.n_sources,
    )


@dataclass(frozen=True)
class Examination:
    """The first, cheap step of an audit: all that shows without a refit."""

    evidence: Evidence

    @property
    def hopeful(self) -> int:
        """How many components will be supported or plausible, if refits find them again."""
        pure = sum(_impurities(self.evidence).values()) <= 1 - self.evidence.criteria.purity**2
        return int((self.evidence.passing() & pure).sum())

    @property
    def objection(self) -> str | None:
        """What the model's first unmet premise means, if one is unmet."""
        premise = unmet(self.evidence.premises)
        return premise.meaning if premise else None

    def conclude(self, n_splits: Splits = None) -> Audit:
        """Refit, and give the verdicts. This completes the evidence, so call it only once."""
        if n_splits not in (None, "full"):
            n_splits = check_count("n_splits", n_splits, least=2)
        with serial_blas():
            return judge(self.evidence, refit(self.evidence.case, n_splits, self.evidence.rng))


def examine(
    model: BaseEstimator,
    X: Data,
    u: Data = None,
    *,
    groups: Data = None,
    criteria: Criteria | None = None,
    random_state: RandomState = 0,
) -> Examination:
    """Begin an audit, with the arguments of `audit`."""
    if not isinstance(criteria, Criteria | None):
        raise InputError(f"criteria is {criteria!r}; pass one such as hw.Criteria(purity=0.95).")
    rng = generator(random_state)
    criteria = criteria or Criteria()
    with serial_blas():
        case = AuditCase.of(model, X, u, groups, criteria, rng)
        return Examination(gather(case, criteria, rng))


def audit(
    model: BaseEstimator,
    X: Data,
    u: Data = None,
    *,
    groups: Data = None,
    n_splits: Splits = None,
    criteria: Criteria | None = None,
    random_state: RandomState = 0,
) -> Audit:
    """Give each of a fitted model's components a purity and a verdict, with the evidence.

    Purity is a component's correlation with one true source. It is estimated, with a lower limit.

    - "supported": the lower limit passes the criterion, which is 0.9 by default.
    - "plausible": independent halves of `X` find it again and nothing speaks against it, but the
      data cannot rule out noise or a blend.
    - "ambiguous": the halves disagree, or there is evidence of noise, a blend or delays.
    - "dependent": it is one facet of a larger source, or the model is wrong.

    Parameters
    ----------
    model
        A fitted scikit-learn transformer or pipeline. It is cloned for the refits, not changed.
    X : (samples, channels), or a list of views
        The data it was fitted on, with rows in their original order.
    u : (samples,) or (samples, columns), optional
        The auxiliary variable. With it, dependence is judged given u.
    groups : (samples,), optional
        Each row's trial, run, document or subject. A group's rows all go to the same half. By
        default the halves are made of contiguous blocks.
    n_splits : int or "full", optional
        How often to split the rows in two; each split costs two fits. By default a costly model
        gets 2, and a cheap one up to 8. "full" is 4 to 32, which steadies the scores and groups.
    criteria : Criteria, optional
        The limits that a component must meet.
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
