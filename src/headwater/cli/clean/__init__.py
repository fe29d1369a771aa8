"""`headwater clean`: remove the artefacts from each recording of a study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from headwater.cli import options as shared
from headwater.cli.console import present, say
from headwater.cli.options import on_cluster


def _hertz(text: str) -> object:
    return Option(metavar="HZ", help=text)


def _list(text: str) -> object:
    return Option(metavar="LIST", help=text)


def _items(text: str | None) -> list[str]:
    return [] if text in (None, "none") else [item.strip() for item in str(text).split(",")]


def clean(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE...",
            help="EEG or MEG files, a folder of them, or the root of a BIDS data set.",
            show_default=False,
        ),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Where the cleaned data and reports go.")],
    together: Annotated[
        bool | None,
        Option(
            help="Clean the files as one person's session, with one model. By default only the "
            "runs of a BIDS session are.",
            show_default=False,
        ),
    ] = None,
    remove: Annotated[
        str, Option(metavar="LABELS", help="What to remove, where the evidence allows; or none.")
    ] = "eye,muscle,heart,line,channel",
    threshold: Annotated[
        float, Option(metavar="P", help="The probability that a label needs for removal.")
    ] = 0.8,
    highpass: Annotated[
        float | None,
        _hertz("High-pass the cleaned data. The fit's copy always is, at 1 Hz or more."),
    ] = None,
    lowpass: Annotated[float | None, _hertz("Low-pass the cleaned data.")] = None,
    notch: Annotated[float | None, _hertz("Filter out this frequency and its harmonics.")] = None,
    resample: Annotated[float | None, _hertz("Resample the data first.")] = None,
    reference: Annotated[
        str | None, _list("A new reference: average, or channels such as M1,M2.")
    ] = None,
    montage: Annotated[
        str | None,
        Option(metavar="NAME", help="The electrodes' positions: a file, or one of MNE's montages."),
    ] = None,
    exclude: Annotated[str | None, _list("Channels to leave as they are.")] = None,
    eog: Annotated[str | None, _list("Channels that record the eyes.")] = None,
    ecg: Annotated[str | None, _list("Channels that record the heart.")] = None,
    interpolate: Annotated[
        bool, Option("--interpolate", help="Replace bad channels from their neighbours.")
    ] = False,
    components: Annotated[
        int | None, Option(min=1, metavar="N", help="How many sources; by default the data's rank.")
    ] = None,
    seed: shared.Seed = 0,
    scheduler: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Clean on this Dask scheduler's workers, which see the files."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Fit every recording again.")] = False,
    json: shared.Json = False,
) -> None:
    """Remove the artefacts from each recording, and report on each and on the study.

    Run it again to do only what is missing, or to apply a components table that you have edited.
    It exits with 1 if some recordings failed, or failed their checks.
    """
    from headwater.cli.clean.study import clean_study
    from headwater.eeg import CleanOptions

    options = CleanOptions(
        remove=_items(remove),
        threshold=threshold,
        highpass=highpass,
        lowpass=lowpass,
        notch=notch,
        resample=resample,
        reference=reference,
        montage=montage,
        exclude=_items(exclude),
        eog=_items(eog),
        ecg=_items(ecg),
        interpolate=interpolate,
        components=components,
        seed=seed,
    )
    with on_cluster(scheduler):
        study, written = clean_study(files, out, options, together, force)
    # The study's report links to everything else, so a terminal names only that.
    present(study, "", options.settings(), as_json=json, written=written if json else written[-1:])
    for record in study.failed:
        say(f"Error: {record['name']} failed. {record['error']}", error=True)
    if study.failed:
        raise Exit(2 if all(record.get("refused") for record in study.records) else 1)
