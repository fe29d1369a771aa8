"""Several subjects' fMRI runs as the views of `headwater separate --as views`."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path

from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.images import write_result
from headwater.cli.separate.inputs import Input, Model
from headwater.cli.separate.views import named_sources
from headwater.core.arrays import Array, cross_correlation
from headwater.core.errors import InputError, counted, listing
from headwater.core.result import Section
from headwater.io.nifti import VoxelRun, Voxels, is_nifti
from headwater.io.options import ReadOptions
from headwater.plot.nonlinear import draw_maps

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
