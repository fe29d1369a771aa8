"""The report of `headwater check`."""

from collections.abc import Mapping

from headwater import plot
from headwater.causal import Check, Transformation
from headwater.report import page


def check_report(
    title: str, problem: Transformation, result: Check, settings: Mapping[str, str]
) -> str:
    return page.render(
        "check.html",
        ("networkx", "matplotlib"),
        title=title,
        result=result,
        details=result._details(),
        tau=problem.tau,
        warnings=(),
        settings=settings,
        graphs=page.image_if_small(lambda figure: plot.graph(problem, figure=figure)),
        orders=page.image_if_small(
            lambda figure: plot.interventions(problem, result, figure=figure)
        ),
    )
