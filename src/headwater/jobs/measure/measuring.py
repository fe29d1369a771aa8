"""`headwater measure`: from a file of posteriors to estimates and a report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from headwater.cli.outputs import check_report, write_report
from headwater.core.errors import InputError, counted, listing
from headwater.io.latents import Posterior, read_posterior
from headwater.io.options import ReadOptions
from headwater.measure import Estimate, Mixture, Rates, curve
from headwater.measure.posterior import measure_posterior, posterior_rates


@dataclass(frozen=True)
class MeasureOptions:
    divergences: Sequence[str]
    prior: Path | None
    samples: int
    target_stderr: float | None
    population: bool
    seed: int


@dataclass(frozen=True)
class Measurement:
    settings: dict[str, str]
    rows: int
    dimensions: int
    estimates: dict[str, Estimate]
    rates: dict[str, Rates]

    def proven(self) -> list[str]:
        """A sentence on each divergence's rates, and then each of their notes once."""
        notes = dict.fromkeys(note for own in self.rates.values() for note in own.notes)
        return [*(str(replace(own, notes=())) for own in self.rates.values()), *notes]

    def notes(self) -> list[str]:
        """Each note once, with the quantities that it is about."""
        about: dict[str, list[str]] = {}
        for estimate in self.estimates.values():
            for note in estimate.notes:
                about.setdefault(note, []).append(estimate.quantity)
        return [f"{note} (This concerns {listing(names)}.)" for note, names in about.items()]

    def summary(self) -> list[str]:
        def between(key: str) -> str:
            low, _, high = self.estimates[key]._cells()[2].partition(" to ")
            return low if low == high else f"between {low} and {high}"

        active = int(self.estimates["active_units"].value)
        verb = "is" if active == 1 else "are"
        return [
            f"The aggregate posterior's KL divergence from the prior is {between('kl')} nats.",
            f"Its total correlation (0 if independent) is {between('total_correlation')}.",
            f"The code's mutual information with the data is {between('mutual_information')}.",
            f"{counted(active, 'dimension')} of {self.dimensions} {verb} active.",
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "dimensions": self.dimensions,
            **{key: estimate.to_dict() for key, estimate in self.estimates.items()},
            "rates": {name: own.to_dict() for name, own in self.rates.items()},
            "settings": self.settings,
            "warnings": self.notes(),
        }


def _mixture(posterior: Posterior, path: Path) -> Mixture:
    arrays: dict[str, Any] = posterior.arrays
    try:
        return Mixture(**arrays)
    except InputError as error:
        raise InputError(f"In {path} ({posterior.description}): {error}") from None


def measure_file(
    path: Path,
    mean: str | None,
    spread: str | None,
    reading: ReadOptions,
    options: MeasureOptions,
    report: Path | None,
    force: bool,
) -> Measurement:
    check_report(report, [path, *filter(None, [options.prior])], force)
    posterior = read_posterior(path, mean, spread, reading)
    q, reference = _mixture(posterior, path), None
    settings = {
        "Input": f"{path.name}: {posterior.description}",
        "Size": f"{counted(len(q), 'row')}, {counted(q.dim, 'dimension')}",
        "Prior": "N(0, I)",
    }
    notes = posterior.notes
    if options.prior is not None:
        given = read_posterior(options.prior, reading=reading)
        if given.arrays["mean"].shape == (q.dim,):  # one Gaussian
            given.arrays["mean"] = given.arrays["mean"][None]
        reference, notes = _mixture(given, options.prior), notes + given.notes
        settings["Prior"] = f"{options.prior.name}: {given.description}"
    draws = options.samples, options.target_stderr, options.population, options.seed
    estimates = measure_posterior(q, reference, options.divergences, *draws)
    settings["Draws"] = f"{estimates['kl'].n_samples:,}, seed {options.seed}"
    if not options.population or len(q) == 1:
        notes = [*notes, "The intervals are for this mixture itself, not for a population."]
    if "elbo_kl" not in estimates:
        notes = [*notes, "The prior's coordinates are not independent, so KL is not split."]
    if notes:
        settings["Notes"] = " ".join(notes)
    sampled = options.population and len(q) > 1
    rates = posterior_rates(q, reference, options.divergences) if sampled else {}
    result = Measurement(settings, len(q), q.dim, estimates, rates)
    if report is not None:
        from headwater.report.measurement import measurement_report

        against_rows = curve(
            q, prior=reference, population=options.population, random_state=options.seed
        )
        title, found = f"Latent space of {path.name}", list(estimates.values())
        page = measurement_report(
            title, result.summary(), found, result.notes(), against_rows, result.proven(), settings
        )
        write_report(report, page)
    return result
