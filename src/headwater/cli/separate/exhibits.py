"""The sections and figures that only some kinds of model have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from headwater.cli.separate.inputs import Display, Input
from headwater.core.arrays import Array
from headwater.core.errors import listing, silenced
from headwater.core.validation import Observed
from headwater.plot.autoencoders import MOST_UNITS, draw_reconstructions, draw_traversals
from headwater.plot.multiview import draw_noise, draw_views
from headwater.plot.nonlinear import draw_sensors
from headwater.plot.scene import Scene
from headwater.report.findings import Section
from headwater.separate.contract import Decoding, ViewSeparator
from headwater.trust import sampled

_ROWS_MEASURED, _CELLS_MEASURED = 4096, 2**23
_ROWS_FOR_THE_GAP, _CELLS_FOR_THE_GAP = 256, 2**17


@dataclass(frozen=True)
class Exhibits:
    sections: Sequence[Section] = ()
    facts: dict[str, Any] = field(default_factory=dict)


def _estimates(title: str, text: str, estimates: Sequence[Any]) -> Section:
    cells = [[e.quantity, e._cells()[0], e._cells()[2]] for e in estimates]
    return Section(title, text, [["quantity", "value", "95% interval"], *cells], range(1, 3))


def _elbo(model: Any, values: Array, u: Any, seed: int) -> Exhibits:
    from headwater import measure

    most = int(np.clip(_CELLS_FOR_THE_GAP // values.shape[1], 8, _ROWS_FOR_THE_GAP))
    picks = sampled(len(values), most, np.random.default_rng(seed))
    rows = values[picks]
    gap = measure.elbo_gap(
        model, Observed(rows, None), None if u is None else u.iloc[picks], random_state=seed
    )
    kl = float(model.kl_.sum())
    parts = {"reconstruction": model.elbo_ + kl, "KL to the prior": kl, "ELBO": model.elbo_}
    noise = f"The noise has standard deviation {model.precision_**-0.5:.3g}"
    sections = [
        Section(
            "The ELBO",
            f"In nats for each row: the decoder's expected log-density, less the KL. {noise}, "
            f"or precision {model.precision_:.4g}.",
            [["part", "nats"], *([name, f"{value:.2f}"] for name, value in parts.items())],
            range(1, 2),
        ),
        _estimates(
            "The ELBO's gap",
            f"How far the ELBO falls short of the likelihood, on {len(rows)} rows. With a good "
            "encoder and little noise, the gap is the decoder's IMA contrast. Collapsed units add "
            "to it, unless the prior is Gaussian. A far larger gap is the encoder's own error.",
            [gap.gap, gap.contrast],
        ),
    ]
    facts = {"elbo": model.elbo_, "reconstruction": parts["reconstruction"], "kl": kl}
    return Exhibits(
        sections, facts | {"precision": model.precision_, "elbo_gap": gap.gap.to_dict()}
    )


def _of_an_autoencoder(model: Any, values: Array, given: Input, seed: int) -> Exhibits:
    from headwater import measure  # slow to import

    rng = np.random.default_rng(seed)
    some = values[
        sampled(len(values), min(_ROWS_MEASURED, _CELLS_MEASURED // values.shape[1]), rng)
    ]
    with silenced():  # the intervals say the same
        q = model.posterior(Observed(some, None))
        whole = [
            measure.divergence(q, prior=model.prior_, random_state=rng),
            measure.total_correlation(q, random_state=rng),
        ]
    elbo = _elbo(model, values, given.u, seed) if hasattr(model, "elbo_") else Exhibits()
    first = f" These are the first {MOST_UNITS}." * (model.n_active_ > MOST_UNITS)
    sections = [
        Section(
            "Units",
            f"Reconstruction misses {model.error_:.2%} of the held-out rows' variance.",
            [["unit", "KL to prior"], *([str(k), f"{kl:.2f}"] for k, kl in enumerate(model.kl_))],
            range(1, 2),
        ),
        Section(
            "Reconstructions",
            "Some of the data, beside what the decoder makes of their posterior means.",
            draw=partial(draw_reconstructions, model, some, given.names),
        ),
        Section(
            "Traversals",
            f"Each active unit crosses its range, with the others at their medians.{first}",
            draw=partial(draw_traversals, model, some, given.names),
        ),
        *elbo.sections,
        _estimates(
            "The codes as a whole",
            f"Their distance from the prior and their entanglement, on {len(some):,} rows. Where "
            "posteriors barely overlap, the value is too high: read the interval's lower end.",
            whole,
        ),
    ]
    facts = {
        "n_active": model.n_active_,
        "error": model.error_,
        "kl_by_unit": model.kl_.tolist(),
        "aggregate_kl": whole[0].to_dict(),
        "total_correlation": whole[1].to_dict(),
    }
    return Exhibits(sections, elbo.facts | facts)


def _who_shares(model: Any, titles: list[str]) -> Section:
    header, private = ["view", "shared components"], model.n_private_
    rows = [
        [title, listing(np.flatnonzero(own), 32) or "none"]
        for title, own in zip(titles, model.shared_by_, strict=True)
    ]
    if private:
        header.append("sources of its own")
        rows = [[*row, str(count)] for row, count in zip(rows, private, strict=True)]
    text = "A view shares a component if it agrees with another view on it, beyond chance."
    return Section("What each view holds", text, [header, *rows], range(2, len(header)))


def _of_views(model: Any, data: Any, titles: list[str], display: Display | None) -> Exhibits:
    def side_by_side(figure: Any) -> Any:
        scene = display.scene if display else Scene(model.shared_response(data), np.empty(0), ())
        return draw_views(scene, model.transform(data), titles, figure)

    noise = np.where(model.shared_by_ | (model.n_private_ is None), model.noise_, np.nan)
    sections = [
        Section(
            "The views side by side",
            "Each row is one component, over its most active stretch if it is long: first the "
            "shared response, then each view's own estimate, with the response behind it in grey.",
            draw=side_by_side,
        ),
        _who_shares(model, titles),
        Section(
            "Noise in each view",
            "In standard deviations of the shared response, which weights each view by 1 / noise².",
            draw=partial(draw_noise, noise, titles),
        ),
    ]
    facts = {"noise": model.noise_.tolist(), "shared_by": model.shared_by_.tolist()}
    sharing = None if model.sharing_ is None else model.sharing_.tolist()
    return Exhibits(sections, facts | {"n_private": model.n_private_, "held_out_sharing": sharing})


def exhibits(model: Any, data: Any, given: Input, display: Display | None, seed: int) -> Exhibits:
    if isinstance(model, Decoding):
        return _of_an_autoencoder(model, model.read(data).values, given, seed)
    if isinstance(model, ViewSeparator):
        return _of_views(model, data, given.names, display)
    facts = {
        "rank": model.rank_,
        "converged": getattr(model, "converged_", None),
        "explained_variance_ratio": model.explained_variance_ratio_.tolist(),
    }
    curves = Section(
        "Sensor curves",
        "Each sensor's reading against what reached it, over the middle 99.8% of the rows. "
        "A straight line, like the dashed one, is a sensor without distortion.",
        draw=partial(draw_sensors, model, data.values, given.names),
    )
    return Exhibits([curves] if hasattr(model, "straighten") else [], facts)
