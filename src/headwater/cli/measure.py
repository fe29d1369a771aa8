"""`headwater measure`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headwater.cli import options as shared
from headwater.cli.console import say, say_fields, say_json, say_table, say_wrapped, say_written


@shared.reads(shared.TEXT)
def measure(
    reading: shared.Reading,
    file: Annotated[
        Path,
        Argument(
            metavar="FILE", help="Posterior means and spreads: .npz, .safetensors or a table."
        ),
    ],
    f: Annotated[
        list[str] | None,
        Option(
            "--f",
            "--divergence",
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
    from headwater.jobs.measure.measuring import MeasureOptions, measure_file

    options = MeasureOptions(f or ["hellinger"], prior, samples, target_stderr, population, seed)
    result = measure_file(file, mean, spread, reading, options, report, force)
    if json:
        say_json(result.to_dict(), report)
        return
    say_fields(result.settings)
    say()
    cells = [(estimate.quantity, *estimate._cells()) for estimate in result.estimates.values()]
    say_table([("quantity", "value", "standard error", "95% interval"), *cells])
    for note in result.notes():
        say()
        say_wrapped(note)
    if proven := result.proven():
        say()
        say_wrapped(" ".join(["Proven rates in the number of rows N.", *proven]))
    say_written(report)
