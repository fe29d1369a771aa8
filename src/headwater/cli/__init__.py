"""The command line. Nothing heavy is imported until a command runs."""

from typing import Annotated

import typer

from headwater.cli import _apply, _check, _coarsen, _compare, _demo, _discover, _measure, _separate
from headwater.cli._console import guarded
from headwater.cli._interrupt import exit_on_interrupt
from headwater.core.version import __version__

app = typer.Typer(
    help="Find the hidden sources behind data, and how far to trust them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    _demo.demo,
    _separate.separate,
    _apply.apply,
    _measure.measure,
    _compare.compare,
    _check.check,
    _discover.discover,
    _coarsen.coarsen,
):
    app.command()(guarded(_command))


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
    app(prog_name="headwater")
