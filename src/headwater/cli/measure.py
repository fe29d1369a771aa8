"""`headwater measure` and `compare`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_report, present
from headwater.cli.options import Repeated
from headwater.core.errors import InputError, counted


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
        Repeated,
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


_FILE = "A table, array, .npz or .safetensors; of a posterior, the active means are used."
_THRESHOLD = 0.95
_PICK = "Which array, or which columns, of the {} file."


@shared.reads(shared.TEXT)
def compare(
    reading: shared.Reading,
    first_file: Annotated[Path, Argument(metavar="FIRST", help=_FILE)],
    second_file: Annotated[
        Path,
        Argument(
            metavar="SECOND",
            help="The same rows, by label or in order; or with --samples, the fake ones.",
        ),
    ],
    first: Annotated[str | None, Option(metavar="LIST", help=_PICK.format("first"))] = None,
    second: Annotated[str | None, Option(metavar="LIST", help=_PICK.format("second"))] = None,
    labels: Annotated[
        Repeated,
        Option(
            metavar="COLUMN|FILE",
            help="The rows' names: a column, or a file with one a line, or a tokenizer's JSON. "
            "Give it once for both files, or twice. By default a column of text.",
        ),
    ] = None,
    align: Annotated[bool, Option(help="Pair rows by their labels, where both have them.")] = True,
    samples: Annotated[
        bool,
        Option("--samples", help="FIRST is real data and SECOND a generator's: say how far apart."),
    ] = False,
    training: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --samples: the training rows, if they are not FIRST."),
    ] = None,
    factors: Annotated[
        bool, Option("--factors", help="The second file holds true factors: add MIG and DCI.")
    ] = False,
    threshold: Annotated[
        float, Option(metavar="R", help="The correlation that every dimension must reach.")
    ] = _THRESHOLD,
    report: shared.Report = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Say whether two representations agree, or how far a generator's samples are from the data."""
    from headwater.io.latents import read_pair, read_samples

    if samples and (labels or factors or not align or threshold != _THRESHOLD):
        raise InputError(
            "--labels, --no-align, --factors and --threshold are for representations of the "
            "same rows. Leave them out with --samples."
        )
    if training is not None and not samples:
        raise InputError("--training goes with --samples. Add that, or leave it out.")
    files = [first_file, second_file, *filter(None, [training])]
    check_report(report, files, force)
    result: hw.measure.SampleComparison | hw.measure.Comparison
    if samples:
        tables, notes = read_samples(files, (first, second, first), reading)
        seen = tables[2] if training else None
        result = hw.measure.compare_samples(tables[0], tables[1], training=seen, random_state=seed)
        roles = ["Real", "Samples", "Training"]
    else:
        a, b, notes = read_pair(files, (first, second), reading, labels or [], align, factors)
        result = hw.measure.compare(
            a.compared(),
            b.compared(),
            labels=a.labels,
            factors=factors,
            threshold=threshold,
            random_state=seed,
        )
        result = replace(result, names=(a.names, b.names))
        tables = [a.values, b.values]
        roles = ["First", "Second"]
    settings = {
        role: f"{path.name}, {counted(len(table), 'row')} of {counted(table.shape[1], 'column')}"
        for role, path, table in zip(roles, files, tables, strict=False)
    }
    if not samples:
        settings["Threshold"] = f"every dimension must correlate at {threshold:g}"
    settings["Seed"] = str(seed)
    result = replace(result, notes=(*notes, *result.notes))
    title = f"{first_file.name} against {second_file.name}"
    present(result, title, settings, as_json=json, report=report)
