"""The command line and its process. Nothing heavy is imported until a command runs."""

import atexit
import gc
import logging
import os
import signal
import socket
import threading
from typing import Annotated

import typer
from platformdirs import user_cache_path

from headwater.cli import check, coarsen, demo, discover, measure
from headwater.cli.clean import clean as clean_command
from headwater.cli.console import guarded
from headwater.cli.options import Command
from headwater.cli.separate import command as separate_command
from headwater.core.progress import LOG, erase_bar
from headwater.core.storage.atomic import abandon_writes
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
        separate_command.apply,
        "Write a model's sources, or remove some of them.",
        "out/model.hw x.csv --remove 0,3 --out cleaned.csv",
    ),
    (
        clean_command,
        "Remove the artefacts from a study's EEG or MEG.",
        "raw/*.vhdr --out clean",
    ),
    (measure.measure, "Measure a latent space against its prior.", "posterior.npz"),
    (measure.compare, "Say whether two representations agree.", "first.npz second.npz"),
    (check.check, "Check a coarse causal model against a detailed one.", "problem.toml"),
    (discover.discover, "Find what causes what in a table.", "data.csv --out model.toml"),
    (
        discover.effect,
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


def _watch(reader: socket.socket, writer: socket.socket) -> None:
    """`writer` is passed only to keep it open."""
    while signal.SIGINT not in reader.recv(64):
        pass
    try:
        abandon_writes()
        erase_bar()
    finally:
        os._exit(128 + signal.SIGINT)


def _exit_on_interrupt() -> None:
    """Make Ctrl-C end the process at once, whatever its threads are doing.

    Python raises KeyboardInterrupt only between the main thread's instructions, so not during a
    compilation or a kernel, and it loses one that lands in a callback. A thread that waits on the
    signal's wake-up socket has neither weakness. Ctrl-C is left alone if it is ignored, as in a
    background job, or has another handler.
    """
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=(reader, writer), daemon=True).start()
    signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGINT, lambda *_: None)


def _keep_compiled_code() -> None:
    """Keep the code that JAX compiles, so that a second run of a command compiles nothing.

    Call this before JAX is imported. A user's own setting stands, and an empty one stops it.
    """
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        folder = user_cache_path("headwater").expanduser() / "jax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what is in it gets run
    except (OSError, RuntimeError):  # a read-only or unknown home
        return
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def main() -> None:
    _exit_on_interrupt()
    _keep_compiled_code()
    LOG.addHandler(logging.StreamHandler())  # lines of progress, where there is no terminal
    LOG.setLevel(logging.INFO)
    # The libraries' many lasting objects would be searched for cycles often, and again at the end.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    app(prog_name="headwater")
