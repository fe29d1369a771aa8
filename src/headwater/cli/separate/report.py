"""What `headwater separate` says of a fit: the audit's sections, and those of the sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from numpy.random import default_rng

import headwater as hw
from headwater.cli.separate.inputs import Display, Input, Model
from headwater.core import media
from headwater.core.arrays import Array
from headwater.core.errors import counted, listing, silenced
from headwater.core.progress import progress
from headwater.core.result import Findings, Plain, Section
from headwater.core.validation import Data, Observed
from headwater.plot.nonlinear import (
    MOST_UNITS,
    draw_noise,
    draw_views,
    reconstructions,
    sensors,
    traversals,
)
from headwater.plot.panels import busiest
from headwater.plot.scene import Scene
from headwater.plot.sound import draw_spectrograms, draw_turns
from headwater.separate.contract import Decoding, ViewSeparator
from headwater.separate.registry import Method
from headwater.separate.spectrograms import turns
from headwater.trust import Audit, sampled

# These keep a report small enough to send.
_MOST_FIGURES = 96
_MOST_SPECTROGRAMS = 8
_MOST_SECONDS = 30  # of each sound
_MOST_BYTES = 9_000_000  # for the figures and the sounds together
_BYTES_A_SAMPLE = 2.7  # at worst: 16 bits in base 64
_SAMPLES = (200_000, 2_000_000)  # the fewest and the most, of all the sounds together

# These keep an autoencoder's measures to a few seconds.
_ROWS_MEASURED = 4096
_CELLS_MEASURED = 2**23
_ROWS_FOR_THE_GAP = 256
_CELLS_FOR_THE_GAP = 2**17

# Sections, and the same facts for JSON.
Details = tuple[list[Section], Plain]


@dataclass(frozen=True)
class FitOutcome:
    method: Method
    model: Model
    data: Data  # what it learned from
    audit: Audit | None = None
    reasons: Sequence[str] = ()  # for the choice of method


def _estimates(title: str, text: str, estimates: "Sequence[hw.measure.Estimate]") -> Section:
    rows = [[e.quantity, e.cells[0], e.cells[2]] for e in estimates]
    return Section(title, text, [["quantity", "value", "95% interval"], *rows])


def _elbo_details(model: "hw.VAE", values: Array, given: Input, seed: int) -> Details:
    most = int(np.clip(_CELLS_FOR_THE_GAP // values.shape[1], 8, _ROWS_FOR_THE_GAP))
    rows = sampled(len(values), most, default_rng(seed))
    u = None if given.u is None else given.u.iloc[rows]
    gap = hw.measure.elbo_gap(model, Observed(values[rows], None), u, random_state=seed)
    kl = float(model.kl_.sum())
    parts = {"reconstruction": model.elbo_ + kl, "KL to the prior": kl, "ELBO": model.elbo_}
    sections = [
        Section(
            "The ELBO",
            "In nats for each row: the decoder's expected log-density, less the KL. The noise has "
            f"standard deviation {model.precision_**-0.5:.3g} (precision {model.precision_:.4g}).",
            [["part", "nats"], *([name, f"{value:.2f}"] for name, value in parts.items())],
        ),
        _estimates(
            "The ELBO's gap",
            f"How far the ELBO falls short of the likelihood, on {len(rows)} rows. With a good "
            "encoder and little noise, the gap is the decoder's IMA contrast. Collapsed units add "
            "to it, unless the prior is Gaussian. A far larger gap is the encoder's own error.",
            [gap.gap, gap.contrast],
        ),
    ]
    return sections, {
        "elbo": model.elbo_,
        "reconstruction": parts["reconstruction"],
        "kl": kl,
        "precision": model.precision_,
        "elbo_gap": gap.gap,
    }


def _autoencoder_details(model: Model, values: Array, given: Input, seed: int) -> Details:
    rng = default_rng(seed)
    most = min(_ROWS_MEASURED, _CELLS_MEASURED // values.shape[1])
    some = Observed(values[sampled(len(values), most, rng)], given.names)
    with silenced():  # the intervals say the same
        posterior = model.posterior(some)
        aggregate_kl = hw.measure.divergence(posterior, prior=model.prior_, random_state=rng)
        total_correlation = hw.measure.total_correlation(posterior, random_state=rng)
    elbo_sections, elbo_facts = (
        _elbo_details(model, values, given, seed) if hasattr(model, "elbo_") else ([], {})
    )
    shown = f" These are the first {MOST_UNITS}." if model.n_active_ > MOST_UNITS else ""
    sections = [
        Section(
            "Units",
            f"Reconstruction misses {model.error_:.2%} of the held-out rows' variance.",
            [["unit", "KL to prior"], *([str(k), f"{kl:.2f}"] for k, kl in enumerate(model.kl_))],
        ),
        Section(
            "Reconstructions",
            "Some of the data, beside what the decoder makes of their posterior means.",
            draw=lambda figure: reconstructions(model, some, figure=figure),
            html_only=True,
        ),
        Section(
            "Traversals",
            f"Each active unit crosses its range, with the others at their medians.{shown}",
            draw=lambda figure: traversals(model, some, figure=figure),
            html_only=True,
        ),
        *elbo_sections,
        _estimates(
            "The codes as a whole",
            f"Their distance from the prior and their entanglement, on {len(some.values):,} rows. "
            "Where posteriors barely overlap, the value is too high: read the interval's lower "
            "end.",
            [aggregate_kl, total_correlation],
        ),
    ]
    return sections, elbo_facts | {
        "n_active": model.n_active_,
        "error": model.error_,
        "kl_by_unit": model.kl_,
        "aggregate_kl": aggregate_kl,
        "total_correlation": total_correlation,
    }


def _view_details(fit: FitOutcome, titles: list[str], rate: float | None) -> Details:
    model = fit.model
    shared = [listing(np.flatnonzero(held), 32) or "none" for held in model.shared_by_]
    columns = [["view", *titles], ["shared components", *shared]]
    if model.n_private_:
        columns.append(["sources of its own", *map(str, model.n_private_)])
    noise = np.where(model.shared_by_ | (model.n_private_ is None), model.noise_, np.nan)
    sections = [
        Section(
            "The views side by side",
            "Each row is one component, over its most active stretch if it is long: first the "
            "shared response, then each view's own estimate, with the response behind it in grey.",
            draw=partial(draw_views, model, fit.data, titles, rate, fit.audit),
            html_only=True,
        ),
        Section(
            "What each view holds",
            "A view shares a component if it agrees with another view on it, beyond chance.",
            list(zip(*columns, strict=True)),
        ),
        Section(
            "Noise in each view",
            "In standard deviations of the shared response, which weights each view by 1 / noise².",
            draw=partial(draw_noise, noise, titles),
            html_only=True,
        ),
    ]
    return sections, {
        "noise": model.noise_,
        "shared_by": model.shared_by_,
        "n_private": model.n_private_,
        "held_out_sharing": model.sharing_,
    }


def _target_details(model: "hw.CausalICA") -> Details:
    changes = {
        name: "nothing" if k is None else f"component {k}" for name, k in model.targets_.items()
    }
    changes |= dict.fromkeys(model.unexplained_, "no single component")
    rows = [(str(name), change) for name, change in changes.items()]
    text = "The first is the control. 'headwater discover --latent' also finds the causal graph."
    return [Section("The conditions", text, [("condition", "changes"), *rows])], {
        "targets": model.targets_,
        "unexplained": model.unexplained_,
    }


def _speaking_details(sources: Array, rate: float) -> Details:
    each = turns(sources, rate)
    seconds = len(sources) / rate
    totals = [np.diff(spans).sum() for spans in each]
    rows = [
        [str(k), str(len(each[k])), f"{total:.1f}", f"{total / seconds:.0%}"]
        for k, total in enumerate(totals)
    ]
    section = Section(
        "Speaking times",
        "When each source sounds, by its loudness, with gaps under 0.3 s closed. A source that is "
        "not pure can seem to speak along with another. --json lists every turn.",
        [["component", "turns", "seconds", "of the time"], *rows],
        partial(draw_turns, each, seconds),
    )
    return [section], {"speaking_times": each}


def _model_details(fit: FitOutcome, given: Input, display: Display | None, seed: int) -> Details:
    """What only some kinds of model have."""
    model = fit.model
    if isinstance(model, Decoding):
        return _autoencoder_details(model, model.read(fit.data).values, given, seed)
    if isinstance(model, ViewSeparator):
        return _view_details(fit, given.names, given.facts.get("rate"))
    if hasattr(model, "targets_"):
        return _target_details(model)
    sections: list[Section] = []
    facts: Plain = {}
    if hasattr(model, "straighten"):
        text = (
            "Each sensor's reading against what reached it, over the middle 99.8% of the rows. "
            "A straight line, like the dashed one, is a sensor without distortion."
        )
        named = replace(fit.data, names=given.names)
        sections = [
            Section(
                "Sensor curves",
                text,
                draw=lambda figure: sensors(model, named, figure=figure),
                html_only=True,
            )
        ]
    if display and display.audible and hasattr(model, "speaking_times"):
        sections, facts = _speaking_details(display.scene.sources, model.rate_)
    return sections, facts | {
        "rank": model.rank_,
        "converged": getattr(model, "converged_", None),
        "explained_variance_ratio": model.explained_variance_ratio_,
    }


def _ranking_columns(display: Display) -> dict[str, list[str]]:
    columns = {"variance": [f"{share:.2%}" for share in display.variance_shares]}
    for name, correlations in display.references.items():
        columns[f"r with {name}"] = [f"{r:+.2f}" for r in correlations]
    if display.labels:
        columns["label"] = [f"{item.label} {item.probability:.2f}" for item in display.labels]
    return columns


def _with_sound(section: Section, sound: Array, rate: float, samples: int) -> Section:
    clip = busiest(sound, min(round(_MOST_SECONDS * rate), samples))
    span = f"The player has {clip.start / rate:.1f} to {clip.stop / rate:.1f} s."
    return replace(section, text=f"{section.text} {span}", sound=media.sound(sound[clip], rate))


def _mixture_section(scene: Scene, mixture: Array, rate: float, drawn: list[int]) -> Section:
    clip = busiest(mixture, round(_MOST_SECONDS * rate))
    sounds = {"The mixture": mixture[clip]}
    sounds |= {f"Component {k}": scene.sources[clip, k] for k in sorted(drawn[:_MOST_SPECTROGRAMS])}
    return Section(
        "The sound",
        "The mixture, as one microphone heard it. Each source has a player of its own below.",
        image=media.image(partial(draw_spectrograms, sounds, rate, clip.start)),
        html_only=True,
    )


def _source_sections(fit: FitOutcome, display: Display | None) -> list[Section]:
    """For the report alone: every source's trace, and a card for each, most trustworthy first."""
    audit = fit.audit
    ranking = audit.ranking if audit else list(range(fit.model.n_components_))
    cards = {}
    for k in ranking:
        remarks = display.remarks.each[k] if display else []
        unaudited = Section(f"Component {k}", " ".join(remarks))
        cards[k] = audit.findings[k].card(remarks) if audit else unaudited
    if display is None:
        return [Section("Sources", cards=list(cards.values()), html_only=True)] if audit else []
    scene = display.scene
    drawn = ranking[:_MOST_FIGURES]

    def each_component(figure: Figure) -> Iterator[Sequence[Artist]]:
        with progress("Drawing", len(drawn)) as advance:
            for changing in scene.draw_components(drawn, figure):
                yield changing
                advance()

    for k, image in zip(drawn, media.images(each_component), strict=True):
        cards[k] = replace(cards[k], image=image)
    overview = media.image(partial(scene.draw_overview, drawn))
    sections = [Section("Overview", image=overview, html_only=True)]
    if display.audible and scene.rate:
        room = _MOST_BYTES - len(overview) - sum(len(card.image) for card in cards.values())
        samples = int(np.clip(room / _BYTES_A_SAMPLE, *_SAMPLES)) // (len(drawn) + 1)
        for k in drawn:
            cards[k] = _with_sound(cards[k], scene.sources[:, k], scene.rate, samples)
        if display.mixture is not None:
            heard = _mixture_section(scene, display.mixture, scene.rate, drawn)
            sections.append(_with_sound(heard, display.mixture, scene.rate, samples))
    text = ""
    if len(drawn) < len(ranking):
        text = f"The first {len(drawn)} are drawn; hw.plot.component draws any other."
    return [*sections, Section("Sources", text, cards=list(cards.values()), html_only=True)]


def findings_of(fit: FitOutcome, given: Input, seed: int, illustrated: bool) -> Findings:
    """Everything that the command prints, and if `illustrated`, the report's figures too."""
    model = fit.model
    audit = fit.audit
    axes = given.axes(model, audit)
    display = None if axes else given.display(model, fit.data, audit.verdicts if audit else None)
    columns = _ranking_columns(display) if display else {}
    if axes:
        summary = axes.summary
        sections = axes.sections()
    elif audit:
        summary = audit.summary
        sections = audit.sections(columns)
    else:
        count = counted(model.n_components_, "component")
        summary = f"The model has {count}. With no audit, nothing says that they are sources."
        cells = {"component": list(map(str, range(model.n_components_))), **columns}
        rows = [list(cells), *zip(*cells.values(), strict=True)]
        sections = [Section("", table=rows)] if columns else []

    highlights = display.remarks.highlights if display else []
    details, model_facts = _model_details(fit, given, display, seed)
    told = {"What stands out": highlights, "Why this model": fit.reasons}
    sections += [Section(title, points=points) for title, points in told.items() if points]
    sources = _source_sections(fit, display) if illustrated and not axes else []
    sections = [*sources, *sections, *details, *given.sections(model)]
    # Words first, then the figures of the whole, and last the long list of cards.
    sections.sort(key=lambda section: (section.html_only, bool(section.cards)))

    facts = {
        **given.facts,
        **model_facts,
        "method": fit.method.name,
        "choice": fit.reasons,
        "gain": getattr(model, "gain_", 0.0),
        "n_components": model.n_components_,
        **(audit.to_dict() if audit else {"verdicts": None}),
        "notes": [*given.facts["notes"], *(audit.notes if audit else ())],
        "reference_correlations": display.references if display else {},
        "highlights": highlights,
    }
    if not isinstance(model, Decoding):
        facts["mixing"] = getattr(model, "mixing_kind_", "linear")
    if display and display.labels:
        facts |= display.labels.to_dict()
    if axes:
        facts["axes"] = axes
    return Findings(summary, sections, facts | {"summary": summary})
