"""What `separate` and `apply` say and write of a stack of images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from headwater.cli.separate.command import FitOptions
from headwater.cli.separate.inputs import Input, Model
from headwater.core.arrays import Array
from headwater.core.errors import InputError, warn
from headwater.core.result import Settings
from headwater.core.text import guard_cell
from headwater.io.images import Stack
from headwater.io.labels import read_labels

# Bytes against fractions of 1 differ by 255, and most other pairs of conventions by more.
_RANGE_RATIO = 10


def describe_stack(stack: Stack) -> Settings:
    count, *shape = stack.images.shape
    lines = {"Input": stack.origin, "Images": f"{count:,} of {' x '.join(map(str, shape))}"}
    return lines | ({"Notes": " ".join(stack.notes)} if stack.notes else {})


def write_result(path: Path, result: Array, names: Sequence[str] | None = None) -> None:
    """As .npy; or, of sources, as .csv beside any pictures' names."""
    allowed = (".npy", ".csv") if result.ndim == 2 else (".npy",)
    if path.suffix.lower() not in allowed:
        raise InputError(f"{path.name} cannot hold the result. End it in {' or '.join(allowed)}.")
    if path.suffix.lower() == ".npy":
        with path.open("wb") as handle:
            np.save(handle, result)
        return
    table = pd.DataFrame(result).add_prefix("source_")
    if names:
        table.insert(0, "file", [guard_cell(name) for name in names])
    table.to_csv(path, index=False, errors="replace")


def write_image_sources(folder: Path, stack: Stack, sources: Array, stem: str = "sources") -> None:
    write_result(folder / f"{stem}.{'csv' if stack.names else 'npy'}", sources, stack.names)


class ImagesInput(Input):
    def __init__(self, stack: Stack, paths: Sequence[Path], options: FitOptions) -> None:
        if options.segments or (options.method == "causal" and not options.auxiliary):
            raise InputError(
                "Give the images' labels or conditions as --auxiliary FILE, with one a line. "
                "--segments is for tables."
            )
        if options.auxiliary:
            labels = read_labels(options.auxiliary, len(stack.images), option="--auxiliary")
            self.u = pd.DataFrame({"label": labels})
        if options.labels is not None:
            raise InputError("--labels is for tables and arrays of rows. Leave it out for images.")
        self.stack = stack
        self.settings = describe_stack(stack)
        self.names = []
        self.facts = {
            "files": paths,
            "rows": len(stack.images),
            "image_shape": stack.images.shape[1:],
            "notes": stack.notes,
        }

    def data(self, linear: bool) -> Array:
        return self.stack.images

    def write(self, model: Model, folder: Path) -> None:
        write_image_sources(folder, self.stack, model.transform(self.stack.images))


def apply_to_images(model: Model, stack: Stack, out: Path, picks: list[int] | None) -> None:
    some = model.read(stack.images[:256]).values.astype(np.float64)
    ratio = np.sqrt((some**2).mean() / (model.mean_**2 + model.scale_**2).mean())
    if not 1 / _RANGE_RATIO < ratio < _RANGE_RATIO:
        warn(f"These images are {ratio:.2g} times as bright as those fitted. Check their range.")
    result = model.transform(stack.images) if picks is None else model.remove(stack.images, picks)
    write_result(out, result, stack.names)
