"""Several files, or subjects' fMRI runs, as the views of `headwater separate --as views`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.images import (
    describe_stack,
    write_image_sources,
    write_result,
)
from headwater.cli.separate.inputs import (
    Display,
    Input,
    Model,
    Remarks,
    describe_input,
    left_out,
    signal_names,
)
from headwater.cli.separate.recordings import (
    at_all_rows,
    channel_names,
    check_size,
    observed_in,
    prepared,
    usable_mask,
)
from headwater.core.arrays import Array, cross_correlation
from headwater.core.errors import InputError, counted, listing
from headwater.core.labels import check_same_rows
from headwater.core.result import Section, Settings
from headwater.core.validation import Data
from headwater.io.images import Stack, read_stack
from headwater.io.nifti import VoxelRun, Voxels, is_nifti
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording
from headwater.io.writing import write_sources
from headwater.plot.nonlinear import draw_maps
from headwater.plot.scene import Scene


def view_values(recording: Recording, columns: list[int], cutoff: float | None = None) -> Array:
    """These columns, filtered if asked, and NaN in the rows that the view is missing from."""
    present = prepared(recording, observed_in(recording, columns), cutoff).values
    return at_all_rows(recording, present)


def named_sources(model: Model, views: Data) -> Iterator[tuple[Array, str]]:
    """The shared response and then each view's sources, with the stems of their files."""
    yield model.shared_response(views), "sources.shared"
    for k, sources in enumerate(model.transform(views)):
        yield sources, f"sources.view{k}"


def describe_views(parts: Sequence[Recording]) -> Settings:
    first = describe_input(replace(parts[0], usable=None))
    files = listing(part.paths[0].name for part in parts)
    lines = {"Input": files, "Rows": first["Rows"], "Rate": first["Rate"]}
    for k, part in enumerate(parts):
        described = describe_input(part)
        text = f"{described['Input']}, with channels {described['Channels']}"
        if part.usable is not None:
            text += f"; missing from {counted(int((~part.usable).sum()), 'row')}"
        text += f"; left out {described['Left out']}" if "Left out" in described else ""
        lines[f"View {k}"] = " ".join([f"{text}.", *part.notes])
    return lines


class ViewsInput(Input):
    def __init__(self, parts: Sequence[Recording], options: FitOptions) -> None:
        for part in parts:
            check_size(part, 1, options.audit != "none", may_be_wide=True)
        self.parts = parts
        self.cutoff = options.highpass
        self.settings = describe_views(parts)
        self.names = [part.paths[0].stem for part in parts]
        self.facts = {
            "files": [part.paths[0] for part in parts],
            "rows": len(parts[0].data),
            "rate": parts[0].rate,
            "channels": list(map(signal_names, parts)),
            "left_out": [left_out(part) for part in parts],
            "notes": [note for part in parts for note in part.notes],
        }

    def data(self, linear: bool) -> list[Data]:
        tables = []
        for part in self.parts:
            values = view_values(part, part.having("signal"), self.cutoff if linear else None)
            tables.append(
                pd.DataFrame(values, columns=signal_names(part), copy=False)
                if part.named
                else values
            )
        return tables

    def display(self, model: Model, data: list[Data], verdicts: list[str] | None) -> Display:
        response = model.shared_response(data)
        pairs = zip(data, map(usable_mask, self.parts), strict=True)
        correlations = np.vstack(
            [cross_correlation(np.asarray(table)[rows], response[rows]) for table, rows in pairs]
        )
        channels = [
            f"{title}: {name}"
            for title, part in zip(self.names, self.parts, strict=True)
            for name in channel_names(part)
        ]
        first = self.parts[0]
        return Display(
            Scene(response, correlations, channels, first.rate, None, verdicts),
            (correlations**2).mean(axis=0),
            Remarks(channels, correlations),
            audible=first.kind == "audio",
        )

    def finish(self, model: Model) -> None:
        """Else each view would keep its offset, and their mean would jump where one is missing."""
        if self.cutoff is not None:
            model.centre_on([np.nanmean(table, axis=0) for table in self.data(False)])

    def write(self, model: Model, folder: Path) -> None:
        fullest = max(self.parts, key=lambda part: usable_mask(part).sum())
        results = named_sources(model, self.data(linear=False))
        for part, result in zip([fullest, *self.parts], results, strict=True):
            write_sources(folder, part, *result)


class ImageViewsInput(Input):
    only_method = "nonlinear"

    def __init__(self, stacks: Sequence[Stack], paths: Sequence[Path]) -> None:
        self.stacks = stacks
        self.settings = {"Input": listing(stack.origin for stack in stacks)}
        for k, stack in enumerate(stacks):
            self.settings[f"View {k}"] = "; ".join(describe_stack(stack).values())
        self.names = [path.stem for path in paths]
        self.facts = {
            "files": paths,
            "rows": len(stacks[0].images),
            "image_shape": [stack.images.shape[1:] for stack in stacks],
            "notes": [note for stack in stacks for note in stack.notes],
        }

    def data(self, linear: bool) -> list[Array]:
        return [stack.images for stack in self.stacks]

    def write_result(self, path: Path, result: Array) -> None:
        write_result(path, result, self.stacks[0].names)

    def write(self, model: Model, folder: Path) -> None:
        results = named_sources(model, self.data(linear=False))
        for stack, result in zip([self.stacks[0], *self.stacks], results, strict=True):
            write_image_sources(folder, stack, *result)


def image_views(paths: Sequence[Path], reading: ReadOptions) -> Input | None:
    """Each file or folder as one view's images; None if they hold tables."""
    read = [read_stack([path], replace(reading, join=None)) for path in paths]
    stacks = [stack for stack in read if stack is not None]
    if not stacks:
        return None
    if len(stacks) < len(paths):
        raise InputError(
            f"{stacks[0].origin} holds images, and {paths[read.index(None)].name} a table. The "
            "command takes views of one kind; hw.MultiViewICA takes both together."
        )
    check_same_rows([(stack.origin, stack.names) for stack in stacks])
    return ImageViewsInput(stacks, paths)


_USUAL_COMPONENTS = 20  # as in group ICA of fMRI


class VolumesInput(Input):
    only_method = "linear"

    def __init__(
        self,
        paths: Sequence[Path],
        reading: ReadOptions,
        options: FitOptions,
        fitted: Sequence[Voxels] = (),
    ) -> None:
        if (
            reading != ReadOptions(join="views")
            or options.highpass
            or not all(map(is_nifti, paths))
        ):
            raise InputError(
                "NIfTI runs are read as one file for each subject, with --as views and perhaps "
                "--mask. Leave out other files, --highpass and the options for reading tables."
            )
        self.runs = [
            VoxelRun.read(path, options.mask, voxels) for path, voxels in zip_longest(paths, fitted)
        ]
        self.names = [path.name.partition(".nii")[0] for path in paths]
        voxels = [run.values.shape[1] for run in self.runs]
        rows = len(self.runs[0].values)
        self.facts = {"files": paths, "rows": rows, "voxels": voxels, "notes": []}
        self.settings = {
            "Input": listing(path.name for path in paths),
            "Rows": counted(rows, "scan"),
            "Voxels": f"{listing(voxels)}, each standardised",
        }
        if len(fitted) < len(paths):
            self.settings["Mask"] = str(
                options.mask or "none; dark and constant voxels were left out"
            )

    def data(self, linear: bool) -> list[Array]:
        return [run.values for run in self.runs]

    def components(self, asked: int | None) -> int:
        return asked or min(_USUAL_COMPONENTS, *(min(run.values.shape) for run in self.runs))

    def _maps(self, model: Model) -> list[Array]:
        """For each subject, each voxel's correlation with that subject's own components."""
        sources = model.transform(self.data(linear=True))
        return [cross_correlation(run.values, y) for run, y in zip(self.runs, sources, strict=True)]

    def sections(self, model: Model) -> list[Section]:
        volumes = [
            run.volumes(maps) for run, maps in zip(self.runs[:5], self._maps(model), strict=False)
        ]
        text = (
            "Each voxel's correlation with the component, in the slice where it is strongest: red "
            "is positive and blue negative. maps.viewN.nii.gz has them all."
        )
        return [Section("Maps", text, draw=partial(draw_maps, volumes, self.names), html_only=True)]

    def finish(self, model: Model) -> None:
        model._voxels = [run.voxels for run in self.runs]

    def write_result(self, path: Path, result: Array) -> None:
        run, *others = self.runs
        if is_nifti(path) and not others:
            run.write(path, cross_correlation(run.values, result))
        else:
            write_result(path, result)

    def write(self, model: Model, folder: Path) -> None:
        for sources, stem in named_sources(model, self.data(linear=True)):
            write_result(folder / f"{stem}.csv", sources)
        for k, (run, maps) in enumerate(zip(self.runs, self._maps(model), strict=True)):
            run.write(folder / f"maps.view{k}.nii.gz", maps)
