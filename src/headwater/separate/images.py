"""Read tables and stacks of images alike, as rows."""

import numpy as np

from headwater.core import eeg
from headwater.core.arrays import Array, Shape
from headwater.core.errors import InputError
from headwater.core.validation import Data, Observed, as_observed, check_finite, unwrapped

MAX_FEATURES = 128 * 128 * 4  # a colour image of 128 x 128 pixels, with transparency
_MOST_COLOURS = 4


def _has_rows(item: Data) -> bool:
    if isinstance(item, list | tuple):
        return len(item) > 0 and not np.isscalar(item[0]) and item[0] is not None
    return getattr(item, "ndim", 0) > 1


def as_images(X: Data) -> Array | None:
    """`X` as an array if it is a stack of images, and otherwise None."""
    if eeg.is_mne(X) or hasattr(X, "columns"):
        return None
    nested = isinstance(X, list | tuple) and len(X) > 0 and _has_rows(X[0])
    if not nested and getattr(X, "ndim", 0) < 3:
        return None
    try:
        images = np.asarray(unwrapped(X))
    except ValueError:
        raise InputError("The images differ in size. Crop or scale them to one size.") from None
    image_layout(images.shape[1:])
    if not len(images):
        raise InputError(f"X has shape {images.shape}, so it holds no images.")
    check_finite(images.reshape(len(images), -1), lambda k, pixel: f"image {k}, value {pixel}")
    return images


def as_rows(X: Data) -> tuple[Observed, list[int]]:
    """A table, or images as one; and the shape of a sample."""
    images = as_images(X)
    observed = as_observed(X if images is None else images.reshape(len(images), -1))
    return observed, list((observed.values if images is None else images).shape[1:])


def image_layout(shape: Shape) -> tuple[tuple[int, int, int], bool]:
    """One image's height, width and colours; and whether colours come first, as in PyTorch."""
    full = (*shape, 1) if len(shape) == 2 else shape
    first = len(full) == 3 and full[0] <= _MOST_COLOURS < full[2]
    full = (*full[1:], full[0]) if first else full
    if len(full) != 3 or full[2] > _MOST_COLOURS or min(full) < 1:
        raise InputError(
            f"Each sample has shape {tuple(shape)}. An image must be (height, width), or that with "
            f"up to {_MOST_COLOURS} colours last or first. Flatten other data to one row a sample."
        )
    return (full[0], full[1], full[2]), first


def check_features(count: int) -> None:
    if count > MAX_FEATURES:
        raise InputError(
            f"Each sample has {count:,} values, and this model takes at most {MAX_FEATURES:,}, "
            "as in an image of 128 x 128 x 4. Scale the images down, or choose fewer columns."
        )
