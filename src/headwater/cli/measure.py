"""`headwater measure`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.core.errors import counted


@shared.reads(shared.TEXT)
def measure(
    reading: shared.Reading,
    file: Annotated[
        Path,
        Argument(
            metavar="FILE", help="Posterior means and spreads: .npz, .safetensors or a table."
        ),
    ],
    divergence: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A divergence to report beside KL: hellinger (the default), tv, js, chi2, "
            "alpha=A or beta=B. Can be repeated.",
        ),
    ] = None,
    prior: Annotated[
        Path | None, Option(metavar="FILE", help="A Gaussian or mixture; by default N(0, I).")
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="NAME", help="The array or columns that hold the means.")
    ] = None,
    spread: Annotated[
        str | None,
        Option(
            metavar="KIND[=NAME]",
            help="Whether the spreads are logvar, logstd, std, var or cov, and what holds them.",
        ),
    ] = None,
    samples: Annotated[int, Option(min=16, metavar="N", help="How many points to draw.")] = 10_000,
    target_stderr: Annotated[
        float | None, Option(metavar="X", help="Draw until KL's standard error is below this.")
    ] = None,
    population: Annotated[
        bool, Option(help="Whether the rows are a sample, or the very mixture to be measured.")
    ] = True,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Measure a latent space: its distance from the prior, and how entangled it is."""
    from headwater.io.latents import read_posterior

    check_report(report, [file, *filter(None, [prior])], force)
    posterior = read_posterior(file, mean, spread, reading)
    q = posterior.mixture
    notes = posterior.notes
    reference = None
    settings = {
        "Input": f"{file.name}: {posterior.description}",
        "Size": f"{counted(len(q), 'row')}, {counted(q.dim, 'dimension')}",
        "Prior": "N(0, I)",
    }
    if prior is not None:
        given = read_posterior(prior, reading=reading, may_be_single=True)
        reference = given.mixture
        notes = notes + given.notes
        settings["Prior"] = f"{prior.name}: {given.description}"
    result = hw.measure.latent_space(
        q,
        divergence or ["hellinger"],
        prior=reference,
        n_samples=samples,
        target_stderr=target_stderr,
        population=population,
        random_state=seed,
    )
    settings["Draws"] = f"{result.estimates['kl'].n_samples:,}, seed {seed}"
    result = replace(result, notes=(*notes, *result.notes))
    present(result, f"Latent space of {file.name}", settings, as_json=json, report=report)
