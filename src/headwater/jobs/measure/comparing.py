"""`headwater compare`: up to what two files' representations agree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from headwater.cli.outputs import check_report, write_report
from headwater.core.errors import InputError, counted, listing
from headwater.core.labels import aligned, is_counter
from headwater.core.validation import as_table
from headwater.io.latents import Codes, Content, read_codes
from headwater.io.options import ReadOptions
from headwater.measure import Comparison, compare, dci, mutual_information_gap
from headwater.measure.posterior import ACTIVE_VARIANCE
from headwater.measure.tables import outlying_rows, paired


@dataclass(frozen=True)
class Compared:
    settings: dict[str, str]
    comparison: Comparison
    names: tuple[list[str], list[str]]
    factor_scores: dict[str, float]

    def scores(self) -> dict[str, str]:
        extra = {name.replace("_", " "): f"{x:.3f}" for name, x in self.factor_scores.items()}
        return self.comparison._scores() | extra

    def to_dict(self) -> dict[str, Any]:
        named = {"first": self.names[0], "second": self.names[1], "settings": self.settings}
        return self.comparison.to_dict() | self.factor_scores | named


def _active(codes: Codes, path: Path) -> Codes:
    """A posterior's collapsed dimensions hold noise, on which no two models would agree."""
    values = as_table(str(path), codes.values, fewest=10)
    if not codes.of_posterior:
        return replace(codes, values=values)
    outliers = outlying_rows(values)
    active = (values[~outliers] if outliers.mean() < 0.5 else values).var(axis=0) > ACTIVE_VARIANCE
    if active.all():
        return replace(codes, values=values)
    if not active.any():
        raise InputError(
            f"No mean in {path} has a variance above {ACTIVE_VARIANCE}, so its posterior has "
            "collapsed. To compare them all the same, save the means in a file of their own."
        )
    names = np.array(codes.names)
    note = f"Inactive dimensions of {path.name} were left out: {listing(names[~active])}."
    kept, notes = names[active].tolist(), [*codes.notes, note]
    return replace(codes, values=values[:, active], names=kept, notes=notes)


def compare_files(
    paths: tuple[Path, Path],
    picks: tuple[str | None, str | None],
    labels: Sequence[str],
    align: bool,
    reading: ReadOptions,
    factors: bool,
    threshold: float,
    seed: int,
    report: Path | None,
    force: bool,
) -> Compared:
    check_report(report, paths, force)
    if len(labels) > 2:
        raise InputError(f"--labels is given {len(labels)} times. Give it once, or once a file.")
    named = (labels[0], labels[-1]) if labels else (None, None)
    first = _active(read_codes(paths[0], picks[0], reading, labels=named[0]), paths[0])
    content: Content = "factors" if factors else "codes"
    second = _active(read_codes(paths[1], picks[1], reading, content, named[1]), paths[1])
    a, b, names = first.values, second.values, first.labels or second.labels
    ids = first.identifier is not None and first.identifier == second.identifier
    shared, pairing = aligned(first.labels, second.labels if align else None, bool(labels), ids)
    if shared is not None and names is not None:
        a, b, names = a[shared[0]], b[shared[1]], [names[k] for k in shared[0]]
    names = None if names and is_counter(names) and not labels else names
    a, b = paired(a, b, (str(paths[0]), str(paths[1])))
    settings = {
        "First": f"{paths[0].name}, {counted(a.shape[1], 'dimension')}",
        "Second": f"{paths[1].name}, {counted(b.shape[1], 'factor' if factors else 'dimension')}",
        "Rows": f"{len(a):,}",
        "Threshold": f"every dimension must correlate at {threshold:g}; seed {seed}",
    }
    if notes := first.notes + second.notes:
        settings["Notes"] = " ".join(notes)
    comparison, scores = compare(a, b, labels=names, threshold=threshold, random_state=seed), {}
    comparison = replace(comparison, notes=(*pairing, *comparison.notes))
    if factors:
        found = dci(a, b, random_state=seed)
        scores = {
            "mutual_information_gap": mutual_information_gap(a, b),
            "disentanglement": found.disentanglement,
            "completeness": found.completeness,
            "informativeness": found.informativeness,
        }
    result = Compared(settings, comparison, (first.names, second.names), scores)
    if report is not None:
        from headwater.report.measurement import comparison_report

        title = f"{paths[0].name} against {paths[1].name}"
        write_report(
            report, comparison_report(title, comparison, result.scores(), result.names, settings)
        )
    return result
