"""The report of `headwater separate`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from headwater import plot
from headwater.core.arrays import Array
from headwater.core.progress import progress
from headwater.eeg import Labels
from headwater.plot.audit import draw_purity
from headwater.plot.panels import busiest
from headwater.plot.scene import Scene
from headwater.plot.sound import draw_spectrograms
from headwater.report import page
from headwater.report.findings import MOST_ROWS, Section
from headwater.trust import Audit

# These keep the file small enough to send.
_MOST_FIGURES = 96
_MOST_SAMPLES = 2_000_000
_MOST_SECONDS, _MOST_SPECTROGRAMS = 30, 8
# Sound gets what the components' figures leave of this, at worst 16 bits a sample in base 64.
_MOST_BYTES, _BYTES_A_SAMPLE, _FEWEST_SAMPLES = 9_000_000, 2.7, 200_000


def _components(scene: Scene, drawn: Sequence[int], figure: Any) -> Iterator[list[Any]]:
    with progress("Drawing", len(drawn)) as advance:
        for changing in scene.draw_components(drawn, figure):
            yield changing
            advance()


def _spectrograms(scene: Scene, mixture: Array, rate: float, drawn: Sequence[int]) -> str:
    clip = busiest(mixture, round(_MOST_SECONDS * rate))
    sounds = {f"Component {k}": scene.sources[clip, k] for k in sorted(drawn[:_MOST_SPECTROGRAMS])}
    sounds = {"The mixture": mixture[clip], **sounds}
    return page.image(partial(draw_spectrograms, sounds, rate, clip.start))


def _players(sounds: Mapping[Any, Array], rate: float, spent: int) -> dict[Any, dict[str, str]]:
    room = int((_MOST_BYTES - spent) / _BYTES_A_SAMPLE)
    samples, players = min(max(room, _FEWEST_SAMPLES), _MOST_SAMPLES), {}
    for name, sound in sounds.items():
        clip = busiest(sound, min(round(_MOST_SECONDS * rate), samples // len(sounds)))
        players[name] = {
            "address": page.sound(sound[clip], rate),
            "span": f"{clip.start / rate:.1f} to {clip.stop / rate:.1f} s",
        }
    return players


def separation_report(
    title: str,
    summary: str,
    audit: Audit | None,
    scene: Scene | None,
    *,
    reasons: Sequence[str],
    shares: Array | None,
    remarks: Sequence[Sequence[str]],
    references: Mapping[str, Array],
    highlights: Sequence[str],
    labels: Labels | None,
    sections: Sequence[Section],
    warnings: Sequence[str],
    settings: Mapping[str, str],
    audible: bool,
    mixture: Array | None,
    trained: bool,
) -> str:
    """The page. `shares`, `remarks` and each of `references` have one entry a component.

    `mixture` is one microphone's channel, if the recording is of sound.
    """
    ranking = audit.ranking if audit else list(range(len(remarks)))
    drawn, figures, charts, players = ranking[:_MOST_FIGURES], {}, {}, {}
    if scene:
        charts["overview"] = page.image(partial(scene.draw_overview, drawn))
        figures = dict(zip(drawn, page.images(partial(_components, scene, drawn)), strict=True))
    if scene and scene.rate and audible:
        sounds: dict[Any, Array] = {k: scene.sources[:, k] for k in drawn}
        if mixture is not None:
            sounds["mixture"] = mixture
            charts["spectrograms"] = _spectrograms(scene, mixture, scene.rate, drawn)
        spent = sum(map(len, (*figures.values(), *charts.values())))
        players = _players(sounds, scene.rate, spent)
    if audit:
        charts["purity"] = page.image(partial(draw_purity, audit))
        charts["dependence"] = page.image(lambda figure: plot.dependence(audit, figure=figure))
    return page.render(
        "separation.html",
        ("scikit-learn", "matplotlib", *(("jax",) if trained else ())),
        title=title,
        lead=summary,
        audit=audit,
        ranking=ranking,
        reasons=reasons,
        sections=[(part, part.draw and page.image(part.draw)) for part in sections],
        most=MOST_ROWS,
        shares=shares,
        remarks=remarks,
        references=references,
        labels=labels,
        highlights=highlights,
        warnings=warnings,
        settings=settings,
        figures=figures,
        players=players,
        charts=charts,
    )
