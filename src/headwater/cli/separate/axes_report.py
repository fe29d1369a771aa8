"""The report of `headwater separate` for rows that are in no order of time."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from headwater.plot.style import FAINT, INK, blank, tidy
from headwater.report import page
from headwater.trust import LEVELS, Audit, Axes


def _draw_recurrence(found: Axes, figure: Figure) -> None:
    axes = blank(figure, 10, 2.4).subplots()
    scores = np.array([found.axes[k].recurrence for k in found.ranking])
    axes.plot(np.arange(1, len(scores) + 1), scores, "o", color=INK, markersize=3)
    for level in LEVELS:
        axes.axhline(level, color=FAINT, linewidth=0.8)
    axes.set_ylim(0, 1.05)
    axes.locator_params("x", integer=True)
    tidy(axes, "Agreement between fits to disjoint halves of the rows", "axes, best first")


def axes_report(
    title: str,
    found: Axes,
    audit: Audit | None,
    reasons: Sequence[str],
    warnings: Sequence[str],
    settings: Mapping[str, str],
) -> str:
    checked = found.axes[0].recurrence is not None
    return page.render(
        "axes.html",
        ("scikit-learn", "matplotlib"),
        title=title,
        found=found,
        levels=LEVELS,
        group_of={k: number for number, group in enumerate(found.groups, 1) for k in group},
        audit=audit,
        reasons=reasons,
        warnings=warnings,
        settings=settings,
        chart=checked and page.image(lambda figure: _draw_recurrence(found, figure)),
    )
