"""Stacks of images: an array of three or four dimensions, or pictures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from headwater.core.arrays import Array
from headwater.core.errors import InputError, counted, listing, suggestion
from headwater.core.storage.limits import check_unpacked
from headwater.io._arrays import mapped_npy, npz_arrays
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

_DEEP_MODES = ("I", "F")
_FLAGS = {"join": "--as", "header_row": "--header-row"}


@dataclass(frozen=True)
class Stack:
    """Images along the first axis, and the files that they came from."""

    images: Array
    origin: str
    names: list[str] | None = None  # of each picture
    notes: tuple[str, ...] = ()


def _in_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """Its pictures, with 2 before 10; and a note of whatever else is there."""
    entries = in_natural_order(folder.glob("[!.]*"))
    pictures = [p for p in entries if ending(p) in PICTURES and p.is_file()]
    if not pictures:
        raise InputError(f"{folder} holds no pictures: no file ends in {listing(PICTURES)}.")
    others = [p.name for p in entries if ending(p) not in PICTURES or not p.is_file()]
    return pictures, [f"Not pictures, and so not read: {listing(others, 4)}."] if others else []


def _pixels(frame: Image.Image, name: str) -> Array:
    """(height, width, 4) bytes; or for grey of more than 8 bits, (height, width, 1) numbers."""
    check_features(frame.width * frame.height)
    # With a byte order, that is 16 bits a colour; without, a BMP's 16 bits a pixel.
    if re.search(";16[BLN]", str(getattr(frame, "tile", ""))) and not frame.mode.startswith(
        _DEEP_MODES
    ):
        raise InputError(
            f"{name} has 16 bits for each colour, of which only 8 can be read from a picture. "
            "Save the images as one .npy array, or with 8 bits."
        )
    upright = ImageOps.exif_transpose(frame)
    if frame.mode.startswith(_DEEP_MODES):
        return np.asarray(upright, np.float32)[..., None]
    return np.asarray(upright.convert("RGBA").convert("RGBa"))  # what is transparent is black


def _pictures(paths: Sequence[Path], colours: int) -> Stack:
    files, notes = [], []
    for path in paths:
        pictures, note = _in_folder(path) if path.is_dir() else ([path], [])
        files += pictures
        notes += note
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
                    last, first = (
                        f"{f.shape[1]} x {f.shape[0]} at {'8' if f.shape[2] > 1 else 'over 8'} bits"
                        for f in (frames[-1], frames[0])
                    )
                    raise InputError(
                        f"{names[-1]} is {last}, and {names[0]} is {first}. Convert them all to "
                        "one size and depth."
                    )
    images = np.stack(frames)
    if images.shape[3] == 4 > colours and (images[..., 3] == 255).all():
        grey = colours == 1 and (images[..., :1] == images[..., 1:3]).all()
        images = np.ascontiguousarray(images[..., : 1 if grey else 3])
    images = images[..., 0] if images.shape[3] == 1 else images
    return Stack(
        images, listing((path.name or str(path) for path in paths), 4), names, tuple(notes)
    )


def _is_stack(array: Array | None) -> bool:
    return array is not None and sum(size > 1 for size in array.shape[1:]) >= 2


def _array(path: Path, variable: str | None) -> tuple[Array, list[str]] | None:
    check_readable(path)
    with unreadable(path):
        arrays = {"": mapped_npy(path)} if ending(path) == ".npy" else npz_arrays(path)
    stacks = {name: a for name, a in arrays.items() if a is not None and _is_stack(a)}
    if not stacks or (variable in arrays and variable not in stacks):
        return None
    described = listing(f"{name!r} {array.shape}" for name, array in stacks.items())
    if variable is not None and variable not in stacks:
        raise InputError(
            f"{path} has no array {variable!r}; it has {described}." + suggestion(variable, stacks)
        )
    if variable is None and len(stacks) > 1:
        raise InputError(f"{path} holds {described}. Choose the images with --variable.")
    chosen = variable or next(iter(stacks))
    if stacks[chosen].dtype.kind not in "biuf":
        raise InputError(f"{path} holds {stacks[chosen].dtype} values; images need real numbers.")
    others = [repr(name) for name in arrays if name != chosen]
    notes = [f"Read {chosen!r} from {path.name}, not {listing(others)}."] if others else []
    return stacks[chosen], notes


def _holds_pictures(path: Path) -> bool:
    """Whether it is a picture, or a folder that is not a table or recording."""
    if path.is_dir() and ending(path) in (".parquet", *EEG_ENDINGS):
        return ending(path) == ".parquet" and any(ending(p) in PICTURES for p in path.iterdir())
    return path.is_dir() or ending(path) in PICTURES


def read_stack(paths: Sequence[Path], options: ReadOptions, colours: int = 1) -> Stack | None:
    """The images in these files and folders, one after another; None if they hold tables.

    Pictures get as few colours as their content needs, but at least `colours`.
    """
    if all(map(_holds_pictures, paths)):
        stack, unused = _pictures(paths, colours), vars(options)
    elif all(ending(path) in (".npy", ".npz") for path in paths):
        parts = []
        for path in paths:
            part = _array(path, options.variable)
            if part is None:
                return None
            parts.append(part)
        shapes = {array.shape[1:] for array, _ in parts}
        if len(shapes) > 1:
            raise InputError(f"The images have the shapes {listing(shapes)}. Give them all one.")
        images = parts[0][0] if len(parts) == 1 else np.concatenate([a for a, _ in parts])
        notes = tuple(note for _, notes in parts for note in notes)
        stack = Stack(images, listing((path.name for path in paths), 4), None, notes)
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
