"""`headwater apply`: a saved model's sources in new data, or the data without some of them."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headwater.cli.console import check_outputs
from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.images import apply_to_images, describe_stack
from headwater.cli.separate.inputs import Input, Model, describe_input
from headwater.cli.separate.recordings import labels_in, observed_in
from headwater.cli.separate.views import (
    ViewsInput,
    VolumesInput,
    describe_views,
    image_views,
    view_values,
)
from headwater.core.arrays import Array, peaks
from headwater.core.errors import InputError, counted, listing, suggestion, warn
from headwater.core.result import Settings
from headwater.core.storage.atomic import staged_file
from headwater.core.storage.scratch import by_rows, scratch_near
from headwater.core.validation import Observed, check_components
from headwater.eeg import SURE, Labels, checked_kinds
from headwater.io import load, save
from headwater.io.columns import TRANSPOSE_HINT, warn_of_doubts, with_signals
from headwater.io.images import read_stack
from headwater.io.labels import with_labels
from headwater.io.nifti import is_nifti
from headwater.io.options import ReadOptions
from headwater.io.reading import check_readable, read_recording, read_views, with_gaps
from headwater.io.recording import Recording
from headwater.io.writing import (
    check_writable,
    is_audio,
    sources_recording,
    with_companions,
    with_values,
    write_recording,
)
from headwater.separate import preparation
from headwater.separate.contract import ViewSeparator, sources_of
from headwater.separate.images import image_layout
from headwater.separate.transfer import adapted, flat_channels

_HOLDS_TEXT = (".csv", ".tsv", ".txt", ".xlsx")
_SCALE_RATIO = 100  # of standard deviations, beyond which the units probably differ
_CELLS_FOR_SCALE = 2_000_000


class Applied(NamedTuple):
    settings: Settings
    removed: list[int] | None


def _as_spelled(names: list[str], available: Sequence[str]) -> list[str]:
    """The input's spelling of each name, where only its case or its form of accents differs."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFKC", name).casefold()

    known = {folded(name): name for name in available}
    if len(known) < len(available) or len(set(map(folded, names))) < len(names):
        return names
    return [known.get(folded(name), name) for name in names]


def _matched(
    model: Model, recording: Recording, reading: ReadOptions
) -> tuple[Recording, list[int]]:
    """The recording with the model's channels as its signals, and those in the model's order."""
    signals = recording.having("signal")
    chosen = reading.columns is not None
    available = [recording.names[k] for k in signals] if chosen else recording.names
    names = _as_spelled(list(getattr(model, "feature_names_in_", ())), available)
    missing = [name for name in names if name not in available]
    if names and recording.named and not missing:
        columns = [recording.names.index(name) for name in names]
        return with_signals(recording, columns), columns
    by_name = names and recording.named and recording.kind != "audio"  # file names may differ
    if by_name and (not chosen or len(missing) < len(names)):
        raise InputError(
            f"The model was fitted on {listing(map(repr, missing))}, which the input lacks."
            f"{suggestion(missing[0], recording.names)} Give the columns the model's names."
            + "".join(f" {note}" for note in recording.notes if "--encoding" in note)
        )
    if len(signals) != model.n_features_in_:
        flipped = len(recording.data) == model.n_features_in_
        raise InputError(
            f"The model needs {counted(model.n_features_in_, 'channel')} and the input has "
            f"{len(signals)}. "
            + (f"It looks transposed: {TRANSPOSE_HINT}." if flipped else "Choose with --columns.")
        )
    if not chosen:
        warn_of_doubts(recording)
    note = "Channels were matched to the model's by position, not by name."
    return recording.noting(note), signals


def _check_against_fit(
    model: Model, recording: Recording, columns: list[int], data: Observed
) -> None:
    """Refuse another rate, since filters are in samples, and warn of whatever else has changed."""
    rate = recording.rate
    fitted = getattr(model, "rate_", None)
    if rate and fitted and not np.isclose(fitted, rate, rtol=1e-3):
        raise InputError(
            f"The model was fitted at {fitted:g} Hz, and the input's rate is {rate:g}. Resample "
            "the input, or fit a model at its rate."
        )
    if not (data.kinds or hasattr(model, "mixing_")):  # those are refused, where it matters
        flat = [data.labels()[k] for k in flat_channels(model, data)]
        if flat:
            warn(f"{listing(flat)} varied in the fitted data and is flat here. Is it dead?")
    bad = [recording.names[k] for k in columns if recording.roles[k] == "bad"]
    if bad:
        warn(f"The model uses {listing(bad)}, marked bad here. Interpolate, or fit a new model.")
    live = model.scale_ > 0
    head = data.values[: min(100_000, _CELLS_FOR_SCALE // len(columns))]
    ratio = float(np.median(np.nanstd(head[:, live], axis=0) / model.scale_[live]))
    if len(data.values) > 20 and not 1 / _SCALE_RATIO < ratio < _SCALE_RATIO:
        warn(f"The input varies {ratio:.2g} times as much as the fitted data. Check its units.")


def _check_views(
    model: Model, files: int, view: int | None, as_views: bool, removing: bool, adding: bool
) -> None:
    if not isinstance(model, ViewSeparator):
        if view is not None or as_views or adding:
            raise InputError(
                "This model is of one recording, so leave out --view and --as views, and write "
                "no .hw file."
            )
    elif as_views == (view is not None) or (as_views and removing):
        raise InputError(
            f"This model has {model.n_views_} views. Pass all their files with --as views for the "
            "shared response, or one file with --view N for its sources or for --remove."
        )
    elif view is not None and (files > 1 or adding):
        raise InputError(
            f"--view gives the sources of one file, and there are {files}. Apply it to each, "
            "and write no .hw file."
        )
    elif as_views and files != model.n_views_ + adding:
        raise InputError(
            f"The model has {model.n_views_} views, and was given {counted(files, 'file')}. "
            "Pass one for each, in the fitted order, or a single one with --view N. To add a "
            "view, pass its file after those, and end --out in .hw."
        )


def _apply_to_views(
    model: Model, given: Input, out: Path, view: int | None, picks: list[int] | None
) -> None:
    """Write the shared response, one view's sources or cleaned images, or a larger model."""
    views = given.data(linear=False)
    if len(views) > model.n_views_:
        given.finish(model.add_view(views[:-1], views[-1]))
        save(model, out)
    elif view is None:
        given.write_result(out, model.shared_response(views))
    elif picks is None:
        given.write_result(out, model.transform_view(views[0], view))
    else:
        only = [views[0] if k == view else None for k in range(model.n_views_)]
        given.write_result(out, model.remove(only, picks)[view])


def _having(labels: Labels, kinds: list[str]) -> list[int]:
    sure = labels.having(*kinds)
    unsure = [k for k in labels.having(*kinds, probability=0) if k not in sure]
    if unsure:
        which = listing(f"{k} ({labels[k].label}, {labels[k].probability:.2f})" for k in unsure)
        warn(f"These stay, at a probability under {SURE}: {which}. Their numbers remove them.")
    elif not sure:
        warn(f"No component is labelled {' or '.join(kinds)}. {labels.method}")
    return sure


def _labelled(recording: Recording, asked: str | None, fitted: str, out: Path) -> Recording:
    """With the labels that were `asked` for, or else the column that labelled the `fitted` rows."""
    if asked is None and fitted and out.suffix.lower() in _HOLDS_TEXT:
        if fitted in recording.names:
            return with_labels(recording, fitted)
        warn(
            f"The fitted rows took their labels from {fitted!r}, which is no column here. Give "
            "--labels to name these rows."
        )
    return with_labels(recording, asked)


def _write_sources(out: Path, recording: Recording, sources: Array) -> None:
    if is_audio(out):
        peak = np.maximum(peaks(sources), 1e-300)
        sources = by_rows(lambda rows: 0.95 * rows / peak, sources)
    write_recording(out, sources_recording(out, recording, sources))


def _load(model_path: Path) -> Model:
    check_readable(model_path)
    model = load(model_path)
    model = getattr(model, "best_estimator_", model)
    if not hasattr(model, "transform"):
        raise InputError(
            f"{model_path} holds a generator, which finds no sources. Draw from it in Python, "
            "with hw.load(path).sample(n)."
        )
    return model


def apply_model(
    model_path: Path,
    paths: Sequence[Path],
    out: Path,
    remove: Sequence[int | str] | None,
    view: int | None,
    reading: ReadOptions,
    force: bool,
    labels: str | None = None,
    mask: Path | None = None,
) -> Applied:
    """Write the files' sources to `out`, or if `remove` is given, the files without those."""
    check_outputs(out.parent, with_companions(out), [model_path, *paths], force)
    if labels is not None and (remove is not None or reading.join == "views"):
        raise InputError("--labels names the rows of one table's sources. Leave it out here.")
    if labels is not None and out.suffix.lower() not in _HOLDS_TEXT:
        raise InputError(f"{out.name} cannot hold the labels. End it in .csv or .xlsx.")
    model = _load(model_path)
    adding = out.suffix.lower() == ".hw"
    _check_views(model, len(paths), view, reading.join == "views", remove is not None, adding)
    kinds = checked_kinds(word for word in remove or () if isinstance(word, str))
    if kinds and not hasattr(model, "mixing_"):
        raise InputError("Labels are for linear models of one recording. Give numbers instead.")
    numbers = [word for word in remove or () if isinstance(word, int)]
    picks = None if remove is None else check_components(numbers, model.n_components_)
    record = model_path.with_name(f"{model_path.stem.removesuffix('_model')}_cleaning.json")
    if remove and record.exists():
        warn(
            "This model is from headwater clean, which removes only each artefact's part of a "
            "component. --remove takes whole ones, so the result differs. To get clean's, edit its "
            "components table and run it again; for a further run, give it all with --together."
        )
    volumes = any(map(is_nifti, paths))
    fitted = getattr(model, "_voxels", [])
    if volumes and (not fitted or remove is not None):
        raise InputError("NIfTI runs need a model that separate fitted to NIfTI, and no --remove.")
    if mask and not (volumes and adding):
        raise InputError(
            "--mask is for a NIfTI run that is added. The model has the others' masks."
        )
    if view is not None:
        model.view(view)  # which refuses a view that it lacks
        reading = replace(reading, join="views")
        fitted = fitted[view : view + 1]

    with scratch_near(out), staged_file(out) as stage:
        options = FitOptions(mask=mask, audit="none")
        given: Input | None = None
        if volumes:
            given = VolumesInput(paths, reading, options, fitted)
        elif reading.join == "views":
            given = image_views(paths, reading)
        if adding and not given:
            given = ViewsInput(read_views(paths, reading), options)
        if given:
            _apply_to_views(model, given, stage, view, picks)
            return Applied(given.settings, picks)
        if view is None and reading.join == "views":
            parts = read_views(paths, reading, guessing=False)
            matched = [_matched(model.view(k), part, reading) for k, part in enumerate(parts)]
            parts = [part for part, _ in matched]
            check_writable(out, parts[0])
            response = model.shared_response([view_values(*pair) for pair in matched])
            _write_sources(stage, parts[0], response)
            return Applied(describe_views(parts), None)
        shape = getattr(model, "sample_shape", ())
        stack = len(shape) > 1 and read_stack(paths, reading, image_layout(shape)[0][2])
        if stack:
            apply_to_images(model, stack, stage, picks)
            return Applied(describe_stack(stack), picks)

        recording = read_recording(paths, reading, guessing=False)
        if picks is None:
            recording = _labelled(recording, labels, getattr(model, "_row_labels", ""), out)
        check_writable(out, recording)
        if view is not None:
            model = model.view(view)
            recording = with_gaps(recording)
        recording, columns = _matched(model, recording, reading)
        data = observed_in(recording, columns)
        _check_against_fit(model, recording, columns, data)
        if kinds:
            picks = sorted({*numbers, *_having(labels_in(model, recording, columns), kinds)})
        if picks is None:
            model = adapted(model, data, recording.native)
            _write_sources(stage, recording, sources_of(model, data))
        else:
            rows = (
                preparation.without(model, data, picks, recording.native) if picks else data.values
            )
            write_recording(stage, with_values(recording, columns, rows))
        return Applied(describe_input(recording), picks)
