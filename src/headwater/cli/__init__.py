"""The command line. Nothing heavy is imported until a command runs."""

import atexit
import gc
from typing import Annotated

import typer

from headwater.cli import apply, check, coarsen, compare, demo, discover, effect, measure
from headwater.cli.clean import clean as clean_command
from headwater.cli.console import guarded
from headwater.cli.options import Command
from headwater.cli.process import exit_on_interrupt, keep_compiled_code
from headwater.cli.separate import command as separate_command
from headwater.core.version import __version__

app = typer.Typer(
    help="Find the hidden sources behind data, and how far to trust them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _summary, _example in (
    (demo.demo, "Try Headwater on three problems with known answers.", "--out demo"),
    (
        separate_command.separate,
        "Find a recording's sources, each with a verdict.",
        "x.csv --out out",
    ),
    (
        apply.apply,
        "Write a model's sources, or remove some of them.",
        "out/model.hw x.csv --remove 0,3 --out cleaned.csv",
    ),
    (
        clean_command,
        "Remove the artefacts from a study's EEG or MEG.",
        "raw/*.vhdr --out clean",
    ),
    (measure.measure, "Measure a latent space against its prior.", "posterior.npz"),
    (compare.compare, "Say whether two representations agree.", "first.npz second.npz"),
    (check.check, "Check a coarse causal model against a detailed one.", "problem.toml"),
    (discover.discover, "Find what causes what in a table.", "data.csv --out model.toml"),
    (
        effect.effect,
        "Estimate how much one column changes another.",
        "data.csv --cause dose --on pain --tiers 'age,sex;dose;pain'",
    ),
    (
        coarsen.coarsen,
        "Test or learn macro variables.",
        "diet_*.csv --target risk --tau total=LDL+HDL",
    ),
):
    _epilog = f"\b\nExample: headwater {_command.__name__} {_example}"
    app.command(cls=Command, short_help=_summary, epilog=_epilog)(guarded(_command))


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"headwater {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Options that come before a command."""


def main() -> None:
    exit_on_interrupt()
    keep_compiled_code()
    # The libraries' many lasting objects would be searched for cycles often, and again at the end.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    app(prog_name="headwater")
