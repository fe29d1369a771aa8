"""The options that commands share, and the layout of every command's help."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from headwater.core.errors import InputError, listing
from headwater.core.version import __version__
from headwater.io.options import ReadOptions

if TYPE_CHECKING:
    from distributed import Client

Reading = ReadOptions

Handler = Callable[..., None]


class Joining(StrEnum):
    runs = "runs"
    channels = "channels"
    views = "views"


Files = Annotated[
    list[Path],
    Argument(
        metavar="FILE...",
        help="Text tables, .xlsx, Parquet files or folders, .npy, .npz, .safetensors, .mat, .h5, "
        ".wav, .flac, and EEG or MEG files such as .edf, .fif, .set and .vhdr. For an autoencoder, "
        "also pictures or a folder of them.",
        show_default=False,
    ),
]
Repeated = list[str] | None  # an option that can be given several times
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same result.")]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run restarts and refits on this Dask scheduler's workers."),
]
Force = Annotated[bool, Option("--force", help="Overwrite existing output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report.")]

# The reading options, by their field of `ReadOptions`. Each group holds the one before it.
TEXT: dict[str, Any] = {
    "decimal": Annotated[
        str | None,
        Option(metavar="MARK", help="The decimal mark, . or , where a table is ambiguous."),
    ],
    "delimiter": Annotated[
        str | None,
        Option(metavar="MARK", help="What parts a text table's cells: a character, tab or space."),
    ],
    "header_row": Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="The line that names a table's columns, counted from 1; 0 if none does.",
        ),
    ],
    "encoding": Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A text table's encoding, such as shift_jis, if not UTF-8, UTF-16 or "
            "Windows-1252.",
        ),
    ],
}
TABLE: dict[str, Any] = {
    "columns": Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="The columns to use, by name or position from 0, such as Fz,Cz or 1-8. By default "
            "all but time, index, text and trigger columns.",
        ),
    ],
    "variable": Annotated[
        str | None,
        Option(metavar="NAME", help="Which array of a file that holds several, or which sheet."),
    ],
    "transpose": Annotated[
        bool, Option("--transpose", help="The file's rows are channels, and its columns samples.")
    ],
    **TEXT,
}
RECORDING: dict[str, Any] = {
    "join": Annotated[
        Joining | None,
        Option(
            "--as",
            help="How several files belong together: one after another in time (runs), side by "
            "side (channels, the default for mono audio), or as devices or subjects that share "
            "sources (views).",
        ),
    ],
    "rate": Annotated[
        float | None, Option(metavar="HZ", help="The sampling rate; overrides a time column.")
    ],
    **TABLE,
}


def keyword_option(name: str, annotation: Any, default: object = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def grouped(
    argument: str, make: Callable[..., object], options: Iterable[Parameter] | None = None
) -> Callable[[Handler], Handler]:
    """Give a command several options, which reach it as one `argument`, `make(**options)`.

    By default the options are the parameters of `make`, such as a dataclass's fields, each of
    which is annotated with its `typer.Option`.
    """
    options = signature(make).parameters.values() if options is None else options
    added = [option.replace(kind=Parameter.KEYWORD_ONLY) for option in options]

    def decorate(command: Handler) -> Handler:
        @functools.wraps(command)
        def run(**given: object) -> None:
            group = make(**{option.name: given.pop(option.name) for option in added})
            command(**given, **{argument: group})

        others = [p for p in signature(command).parameters.values() if p.name != argument]
        run.__signature__ = Signature([*others, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in (*others, *added)}
        return run

    return decorate


def reads(options: Mapping[str, Any]) -> Callable[[Handler], Handler]:
    """Give a command these reading options, which reach it as its one argument `reading`."""
    declared = [
        keyword_option(name, kind, getattr(ReadOptions, name)) for name, kind in options.items()
    ]
    return grouped("reading", ReadOptions, declared)


_SHARED = {
    "Reading the input": ["as", *(name.replace("_", "-") for name in RECORDING)],
    "Output": ("out", "report", "json", "force"),
    "Running": ("seed", "scheduler", "help"),
}


def _is_argument(param: Any) -> bool:
    return param.param_type_name == "argument"


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(p.metavar) for p in self.params if _is_argument(p)]
        needed = [
            f"{p.opts[0]} {p.metavar}" for p in self.params if p.required and not _is_argument(p)
        ]
        return [*arguments, *needed, "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        params: list[Any] = self.get_params(ctx)
        options = {max(p.opts, key=len)[2:]: p for p in params if not _is_argument(p)}
        shared = {
            title: [options.pop(name).get_help_record(ctx) for name in names if name in options]
            for title, names in _SHARED.items()
        }
        sections = {
            "Arguments": [(p.metavar, p.help) for p in params if _is_argument(p)],
            "Options": [p.get_help_record(ctx) for p in options.values()],
            **shared,
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=24)


# `--scheduler`: connect to a Dask cluster, or say in one message why it cannot be used.


_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})")
_CONNECT_SECONDS = 3
_WORKER_SECONDS = 10  # long enough for one that was just started


def _connect(address: str) -> "Client":
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise InputError(
            f"--scheduler is {address!r}; it must be the address that `dask scheduler` prints, "
            "such as tcp://HOST:8786."
        )
    try:
        import distributed
    except ImportError:
        raise InputError(
            '--scheduler needs Dask. Run pip install ".[dask]" in the checkout.'
        ) from None
    try:
        return distributed.Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answered at {address} within {_CONNECT_SECONDS} seconds"
            f"{'' if isinstance(error, OSError) else f' ({error})'}. Check the address, start one "
            "with `dask scheduler`, or leave out --scheduler."
        ) from None


def _check_workers(client: "Client", address: str) -> None:
    """A worker with another version would give that version's answers."""
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError:
        raise InputError(
            f"The scheduler at {address} had no workers after {_WORKER_SECONDS} seconds. "
            f"Start some with `dask worker {address}`."
        ) from None
    versions = client.run(lambda: __import__("headwater").__version__, on_error="return")
    odd = [worker for worker, version in versions.items() if version != __version__]
    if odd:
        raise InputError(
            f"Every worker needs Headwater {__version__}. Install it at {listing(odd, 4)}."
        )


@contextmanager
def _connected(address: str) -> Iterator[None]:
    client = _connect(address)
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    try:
        _check_workers(client, address)
        yield
    except KilledWorker:
        raise InputError(
            f"The workers at {address} kept dying on one fit. Give them more memory, or leave out "
            "--scheduler."
        ) from None
    except Exception as error:
        if client.status == "running" and not isinstance(error, CancelledError | CommClosedError):
            raise
        raise InputError(
            f"The connection to the scheduler at {address} was lost. Restart it and run again."
        ) from None
    finally:
        client.close()


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Within the block, independent fits go to this scheduler's workers."""
    if address is None:
        yield
        return
    logging.disable()  # Dask, Tornado and asyncio each log tracebacks of a lost connection
    try:
        with _connected(address):
            yield
    finally:
        logging.disable(logging.NOTSET)
