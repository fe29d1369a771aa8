"""Stacks of images: an array of three or four dimensions, or pictures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing
from headwater.core.storage.limits import check_unpacked
from headwater.io._arrays import arrays_in, choose_variable, loaded
from headwater.io.options import ReadOptions
from headwater.io.reading import (
    EEG_ENDINGS,
    PICTURES,
    check_readable,
    ending,
    in_natural_order,
    unreadable,
)
from headwater.separate.images import check_features

_FLAGS = {"join": "--as", "header_row": "--header-row"}


@dataclass(frozen=True)
class Stack:
    """Images along the first axis, and the files that they came from."""

    images: Array
    origin: str
    names: list[str] | None = None  # of each picture
    notes: Sequence[str] = ()


def _in_folder(folder: Path, notes: list[str]) -> list[Path]:
    """Its pictures, with 2 before 10. Whatever else is there is added to the notes."""
    entries = in_natural_order(folder.glob("[!.]*"))
    pictures = [p for p in entries if ending(p) in PICTURES and p.is_file()]
    if not pictures:
        raise InputError(f"{folder} holds no pictures: no file ends in {listing(PICTURES)}.")
    others = sorted(entry.name for entry in {*entries} - {*pictures})
    if others:
        notes.append(f"Not pictures, and so not read: {listing(others, 4)}.")
    return pictures


def _pixels(frame: Image.Image, name: str) -> Array:
    """(height, width, 4) bytes; or for grey of more than 8 bits, (height, width, 1) numbers."""
    check_features(frame.width * frame.height)
    deep_grey = frame.mode.startswith(("I", "F"))
    # With a byte order, that is 16 bits a colour; without, a BMP's 16 bits a pixel.
    if re.search(";16[BLN]", str(getattr(frame, "tile", ""))) and not deep_grey:
        raise InputError(
            f"{name} has 16 bits for each colour, of which only 8 can be read from a picture. "
            "Save the images as one .npy array, or with 8 bits."
        )
    upright = ImageOps.exif_transpose(frame)
    if deep_grey:
        return np.asarray(upright, np.float32)[..., None]
    return np.asarray(upright.convert("RGBA").convert("RGBa"))  # what is transparent is black


def _pictures(paths: Sequence[Path], colours: int) -> Stack:
    notes: list[str] = []
    files = [f for path in paths for f in (_in_folder(path, notes) if path.is_dir() else [path])]
    frames: list[Array] = []
    names: list[str] = []
    one_folder = len({file.parent for file in files}) == 1
    for file in files:
        check_readable(file)
        name = file.name if one_folder else str(file)
        with unreadable(file), Image.open(file) as picture:
            # A camera's JPEG may carry a preview, a depth map or a second lens's view.
            several = getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO"
            for k, frame in enumerate(ImageSequence.Iterator(picture) if several else [picture]):
                names.append(f"{name} frame {k}" if several else name)
                frames.append(_pixels(frame, names[-1]))
                check_unpacked(file, len(frames) * frames[0].nbytes, "Use fewer pictures.")
                if frames[-1].shape != frames[0].shape:
                    raise InputError(
                        f"{names[-1]} is {frame.width} x {frame.height} in mode {frame.mode}, "
                        f"unlike {names[0]}. Convert them all to one size and depth."
                    )
    images = np.stack(frames)
    if images.shape[3] == 4 > colours and (images[..., 3] == 255).all():
        grey = colours == 1 and (images[..., :1] == images[..., 1:3]).all()
        images = np.ascontiguousarray(images[..., : 1 if grey else 3])
    images = images[..., 0] if images.shape[3] == 1 else images
    return Stack(images, listing((path.name or str(path) for path in paths), 4), names, notes)


def _array(path: Path, variable: str | None) -> Stack | None:
    """The stack of images in a file, with a note of what else it holds; None if it has none."""
    arrays = arrays_in(path)
    stacks = [name for name, a in arrays.items() if sum(size > 1 for size in a.shape[1:]) >= 2]
    chosen = choose_variable(path, arrays, stacks, variable) if stacks else ""
    if chosen not in stacks:
        return None
    if arrays[chosen].dtype.kind not in "biuf":
        raise InputError(f"{path} holds {arrays[chosen].dtype} values; images need real numbers.")
    others = listing(repr(name) for name in arrays if name != chosen)
    notes = [f"Read {chosen!r} from {path.name}, not {others}."] if others else []
    return Stack(loaded(arrays[chosen]), path.name, notes=notes)


def _holds_pictures(path: Path) -> bool:
    """Whether it is a picture, or a folder that is not a table or a recording."""
    if not path.is_dir():
        return ending(path) in PICTURES
    other = ending(path) in (".parquet", *EEG_ENDINGS)
    return not other or any(ending(entry) in PICTURES for entry in path.iterdir())


def read_stack(paths: Sequence[Path], options: ReadOptions, colours: int = 1) -> Stack | None:
    """The images in these files and folders, one after another; None if they hold tables.

    Pictures get as few colours as their content needs, but at least `colours`.
    """
    if all(map(_holds_pictures, paths)):
        stack = _pictures(paths, colours)
        unused = vars(options)
    elif all(ending(path) in (".npy", ".npz") for path in paths):
        parts = list(filter(None, (_array(path, options.variable) for path in paths)))
        if len(parts) < len(paths):
            return None
        shapes = {part.images.shape[1:] for part in parts}
        if len(shapes) > 1:
            raise InputError(f"The images have the shapes {listing(shapes)}. Give them all one.")
        images = np.concatenate([part.images for part in parts]) if parts[1:] else parts[0].images
        notes = [note for part in parts for note in part.notes]
        stack = Stack(images, listing((part.origin for part in parts), 4), notes=notes)
        unused = vars(options) | {"variable": None}
    else:
        return None
    given = [_FLAGS.get(name, f"--{name}") for name, value in unused.items() if value]
    if given:
        raise InputError(
            f"The input is {counted(len(stack.images), 'image')}, to which {listing(given)} "
            "cannot apply. Leave that out."
        )
    return stack
