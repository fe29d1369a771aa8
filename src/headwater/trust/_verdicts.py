"""The audit's last step: from measurements and refits to checks, verdicts, groups and purity."""

from dataclasses import asdict, replace
from functools import cache

import numpy as np
from scipy.special import erf, gammaln

from headwater.core.arrays import Array
from headwater.core.criteria import Criteria
from headwater.core.errors import listing
from headwater.core.result import LimitCheck, Verdict
from headwater.separate.contract import unmet
from headwater.trust._checks.purity import ALL_NOISE
from headwater.trust._grouping import find_groups
from headwater.trust._measuring import SourceEvidence
from headwater.trust._result import Audit, Finding, Group, Purity
from headwater.trust._stability import Refits
from headwater.trust._subject import Subject
from headwater.trust._wording import COLLAPSED, Wording

_GROUPING_LEAKAGE, _MOSTLY = 0.08, 0.85
# The 95th percentile of a squared error over its mean, at worst.
_UNLUCKY = 4


def own_checks(
    subject: Subject, found: SourceEvidence, criteria: Criteria
) -> list[list[LimitCheck]]:
    """For each component, the checks that need no refit."""
    pairs, predictable = found.dependence.pairs, found.dependence.predictable
    impurity, limits = found.impurity, pairs.limit(criteria.dependence)
    delays = impurity.delay.limit(criteria.delay)
    # Noise in each view is part of a multi-view model, and does not count against it.
    impure = impurity.blend + impurity.noise * (subject.views is None)
    checks = []
    for k, worst in enumerate((pairs.value / np.maximum(limits, 1e-12)).argmax(axis=1)):
        checks.append(
            [
                LimitCheck.at_most("dependence", pairs.value[k, worst], limits[k, worst]),
                LimitCheck.at_most(
                    "predictability",
                    predictable.value[k],
                    predictable.limit(criteria.predictability)[k],
                ),
                LimitCheck.at_most("dependent partners", found.links[k].sum(), 0),
                LimitCheck.at_most("delay", impurity.delay.value[k], delays[k]),
                LimitCheck.at_least("purity", np.sqrt(max(1 - impure[k], 0)), criteria.purity),
                LimitCheck.at_most("concentration", found.concentration[k], criteria.concentration),
                LimitCheck.at_most("indistinguishable partners", found.alike[k].sum(), 0),
                *(premise.check for premise in found.premises_of(k)),
                *(found.heard.checks() if found.heard else ()),
            ]
        )
        if found.losses:
            limit = 1 - criteria.purity**2
            checks[k].append(LimitCheck.at_most("lost in reduction", found.losses.total[k], limit))
    return checks


def _random_match(size: Array) -> Array:
    """The mean of a random direction's best correlation with one of so many sources."""
    grid = np.linspace(0, 6, 601)[:, None]
    largest = np.trapezoid(1 - erf(grid / np.sqrt(2)) ** size, grid, axis=0)
    return np.minimum(
        largest / (np.sqrt(2) * np.exp(gammaln((size + 1) / 2) - gammaln(size / 2))), 1
    )


def _purity(k: int, found: SourceEvidence, checks: dict[str, LimitCheck]) -> Purity:
    impurity, failed = found.impurity, {name for name in checks if not checks[name].passed}
    noise = float(impurity.noise[k])
    delayed = impurity.delay.value[k] * ("delay" in failed)
    others = float(min(impurity.blend[k] + delayed, 0.9 * (1 - noise)))
    refitted = ({"stability"} & checks.keys()) | ({"persistence"} & failed)
    exact = min((checks[name].value for name in refitted), default=1.0)
    premise = unmet(found.premises_of(k))
    if unidentified := found.alike[k].any() or premise is not None:
        size = (
            max(len(found.alike) - len(premise.exempt), 2) if premise else found.alike[k].sum() + 1
        )
        exact = min(exact, _random_match(np.array([size])).item())
    share = (1 - others - noise) * exact**2
    # Where the model does not hold, the data set no limit.
    limitless = unidentified or bool(failed & {"delay", "dependent partners", "sharing"})
    lower = (1 - impurity.most[k]) * max(1 - _UNLUCKY * (1 - exact**2), 0) * (not limitless)
    estimate = float(np.sqrt(share))
    return Purity(
        estimate, min(float(np.sqrt(lower)), estimate), others, noise, 1 - others - noise - share
    )


def _groups(
    found: SourceEvidence, refits: Refits, doubted: Array, unsteady: Array, limit: float
) -> list[Array]:
    leakage, both = refits.leakages().mean(axis=0), np.outer(doubted, doubted)
    closest = leakage == leakage.max(axis=1, keepdims=True)
    stability = cache(lambda *members: refits.stability(np.array(members)))
    return find_groups(
        found.alike | (both & (leakage > _GROUPING_LEAKAGE)),
        # A link found by prediction alone may have no dependence as a pair.
        found.links * np.maximum(found.dependence.pairs.value, 1e-9),
        both & closest & unsteady[:, None],
        lambda members: stability(*members) >= limit,
    )


def _source_count(subject: Subject, found: SourceEvidence, failing: set[str]) -> int | None:
    """How many sources there seem to be, if that is not the number of components."""
    d, impurity = len(found.alike), found.impurity
    if found.heard:
        return d + 1 if failing & {"unexplained", "crowding"} else None
    if found.counted not in (None, d):
        return found.counted
    if subject.nonlinear or subject.views is not None or "delay" in failing:
        return None
    if noisy := max(found.noise_dimensions, int((impurity.noise >= ALL_NOISE).sum())):
        return d - noisy
    return impurity.directions if impurity.directions > d else None


def judge(subject: Subject, found: SourceEvidence, refits: Refits, criteria: Criteria) -> Audit:
    d, total = refits.count, subject.model.n_components_
    stability, leakage = refits.stabilities().mean(axis=0), refits.leakages().mean(axis=0)
    if found.heard:
        found = replace(found, impurity=found.heard.impurity(stability))
    checks = own_checks(subject, found, criteria)
    for k, own in enumerate([] if found.heard else checks):
        own.append(LimitCheck.at_least("stability", stability[k], criteria.stability))
        own.append(LimitCheck.at_most("leakage", leakage[k].max(), criteria.leakage))
        if refits.persistence is not None:
            own.append(
                LimitCheck.at_least("persistence", refits.persistence[k], criteria.persistence)
            )
        if found.least_sharing is not None:
            shared = 0 if refits.sharing is None else refits.sharing[k]
            own.append(LimitCheck.at_least("sharing", shared, found.least_sharing[k]))
    failed = [{check.name for check in own if not check.passed} for own in checks]

    # A moving source, such as a heart, delays only its own few components. Echoes delay them all.
    echoes = np.mean(["delay" in names for names in failed]) >= _MOSTLY
    lost = np.flatnonzero(["lost in reduction" in names for names in failed])
    wording, premise = Wording(subject, found, leakage, bool(echoes), lost), unmet(found.premises)
    unsteady = np.array([bool(names & {"stability", "leakage"}) for names in failed])
    groups = []
    for members in _groups(found, refits, np.array(failed, bool), unsteady, criteria.stability):
        score = refits.stability(members)
        stable = score >= criteria.stability and len(members) < d and not (premise or echoes)
        groups.append(
            Group(tuple(members.tolist()), score, stable, wording.group(members, score, stable))
        )
    group_of = {k: group for group in groups for k in group.members}

    findings, active = [], total - subject.assumed.collapsed
    for k in range(min(d, active)):
        named, group = {check.name: check for check in checks[k]}, group_of.get(k)
        verdict: Verdict = "ambiguous" if failed[k] else "supported"
        purity = _purity(k, found, named)
        cause, meaning, next_step = wording.finding(k, named, purity, group)
        findings.append(
            Finding(
                k,
                "dependent" if found.links[k].any() else verdict,
                float(stability[k]),
                float(leakage[k].max()),
                float(found.dependence.pairs.value[k].max()),
                float(found.dependence.predictable.value[k]),
                bool(found.gaussian[k]),
                group.members if group else (),
                meaning,
                next_step,
                None if refits.sharing is None else float(refits.sharing[k]),
                cause=cause,
                checks=tuple(checks[k]),
                **asdict(purity),
            )
        )
    collapsed = range(active, total)
    findings += [
        Finding(k, "ambiguous", 0.0, 0.0, 0.0, 0.0, False, (), *COLLAPSED, cause="collapsed")
        for k in collapsed
    ]
    notes = [f"Collapsed, and so not tested: {listing(collapsed, 16)}."] * bool(collapsed)
    notes += [premise.meaning] if premise else []
    if premise and premise.exempt:
        notes.append(
            f"That leaves components {listing(premise.exempt)} to be judged on their own: they "
            "have hard edges, and are orthogonal to all the others and independent of them."
        )
    notes += [*subject.assumed.notes, *found.notes, *wording.notes(findings, criteria)]
    return Audit(
        tuple(findings),
        tuple(groups),
        np.pad(found.dependence.pairs.value, (0, total - d)),
        np.pad(leakage, (0, total - d)),
        len(refits.joint),
        tuple(notes),
        found.conditions,
        criteria,
        _source_count(subject, found, set().union(*failed)),
    )
