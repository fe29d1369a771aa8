"""The reports of `headwater measure` and `headwater compare`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headwater import plot
from headwater.core.arrays import Array
from headwater.measure import Comparison, Curve, Estimate, SampleComparison
from headwater.plot.latent import draw_samples
from headwater.report import page

_LIBRARIES = ("scikit-learn", "matplotlib")
_MOST_PAIRS = 50


def _image(draw: Callable[..., Any], result: object, **options: Any) -> str:
    return page.image(lambda figure: draw(result, figure=figure, **options))


def measurement_report(
    title: str,
    summary: Sequence[str],
    estimates: Sequence[Estimate],
    notes: Sequence[str],
    curve: Curve,
    proven: Sequence[str],
    settings: Mapping[str, str],
) -> str:
    return page.render(
        "measurement.html",
        _LIBRARIES,
        title=title,
        summary=summary,
        rows=[(estimate.quantity, *estimate._cells()) for estimate in estimates],
        warnings=notes,
        proven=proven,
        settings=settings,
        curve=_image(plot.curve, curve),
        dimensions=[_image(plot.dimensions, part) for part in estimates if part.dimensions],
    )


def comparison_report(
    title: str,
    result: Comparison,
    scores: Mapping[str, str],
    names: Sequence[Sequence[str]],
    settings: Mapping[str, str],
) -> str:
    return page.render(
        "comparison.html",
        _LIBRARIES,
        title=title,
        lead=result._lead(),
        pairs=result.pairs[:_MOST_PAIRS],
        names=names,
        meaning=result.meaning,
        scores=scores,
        warnings=result.notes,
        settings=settings,
        correlation=_image(plot.comparison, result, names=names),
    )


def samples_report(
    title: str, result: SampleComparison, real: Array, fake: Array, settings: Mapping[str, str]
) -> str:
    return page.render(
        "samples.html",
        _LIBRARIES,
        title=title,
        meaning=result.meaning,
        scores=result._scores(),
        notes=result.notes,
        warnings=(),
        settings=settings,
        scatter=_image(draw_samples, result, real=real, fake=fake),
    )
