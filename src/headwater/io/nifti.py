"""fMRI runs in NIfTI files: voxels as channels, and maps of components back as volumes."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from headwater.core.arrays import Array, standardise
from headwater.core.errors import InputError
from headwater.io.eeg import optional

if TYPE_CHECKING:
    from nibabel import Nifti1Image

_MOST_VALUES = 2**30  # in one file: 4 GB once it is read
_BACKGROUND = 1 / 8  # of the mean brightness, below which a voxel is outside the head, as in SPM
_SAME_GRID = 1e-3  # in mm

# A grid's shape and affine, and a compressed mask on it: what a model's file keeps of a run.
Voxels = tuple[list[float], str]


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _opened(path: Path) -> tuple["Nifti1Image", Array]:
    nibabel = optional("nibabel", "Reading NIfTI", "nifti")
    try:
        image = nibabel.load(path)
        if (
            not isinstance(image, nibabel.Nifti1Image)
            or np.prod(image.shape, dtype=float) > _MOST_VALUES
        ):
            raise ValueError(f"only volumes of up to {_MOST_VALUES:,} values are read")
        return image, image.get_fdata(dtype=np.float32, caching="unchanged")
    except (
        nibabel.filebasedimages.ImageFileError,
        OSError,
        EOFError,
        ValueError,
        zlib.error,
    ) as error:
        raise InputError(f"{path} cannot be read as a NIfTI image: {error}") from None


def _grid(image: "Nifti1Image") -> list[float]:
    return [*image.shape[:3], *image.affine.flat]


def _is_on(grid: list[float], image: "Nifti1Image") -> bool:
    return np.allclose(grid, _grid(image), atol=_SAME_GRID)


@dataclass(frozen=True)
class VoxelRun:
    values: Array  # (scans, voxels), each voxel standardised
    mask: Array  # which voxels of the volume those are
    image: "Nifti1Image"

    @classmethod
    def read(cls, path: Path, mask_path: Path | None, fitted: Voxels | None = None) -> "VoxelRun":
        """It leaves out voxels that are constant or not finite, and without a mask, dark ones.

        Given the `voxels` of a run that was `fitted`, it takes just those.
        """
        image, scans = _opened(path)
        if scans.ndim != 4:
            raise InputError(
                f"{path.name} has shape {scans.shape}, and a run needs four axes: three of space, "
                "and time. Give a mask with --mask."
            )
        mask = np.isfinite(scans).all(axis=3) & (scans.max(axis=3) > scans.min(axis=3))
        if fitted:
            try:
                if not _is_on(fitted[0], image):
                    raise ValueError("its grid is another")
                bits = zlib.decompressobj().decompress(bytes.fromhex(fitted[1]), mask.size)
                mask = np.frombuffer(bits, bool).reshape(mask.shape)
            except (ValueError, TypeError, LookupError, zlib.error) as error:
                raise InputError(
                    f"{path.name} does not have the voxels on which its view was fitted: {error}. "
                    "Pass the subjects in the fitted order, on the grids of their maps."
                ) from None
        elif mask_path:
            drawn, inside = _opened(mask_path)
            if inside.size != mask.size or not _is_on(_grid(drawn), image):
                raise InputError(
                    f"{mask_path.name}, of shape {inside.shape}, is not on the grid of "
                    f"{path.name}, of shape {mask.shape}. Resample it to that grid."
                )
            mask &= inside.reshape(mask.shape) > 0
        elif mask.any() and scans[mask].min() >= 0:
            brightness = scans[mask].mean(axis=1)
            mask[mask] = brightness > _BACKGROUND * brightness.mean()
        if not mask.any():
            raise InputError(f"No voxel of {path.name} changes within the mask. Check the mask.")
        return cls(standardise(scans[mask].T).astype(np.float32), mask, image)

    @property
    def voxels(self) -> Voxels:
        return _grid(self.image), zlib.compress(self.mask.tobytes()).hex()

    def volumes(self, maps: Array) -> Array:
        """From (voxels, components) to a volume for each, which is 0 outside the mask."""
        volumes = np.zeros((*self.mask.shape, maps.shape[1]), np.float32)
        volumes[self.mask] = maps
        return volumes

    def write(self, path: Path, maps: Array) -> None:
        written = type(self.image)(self.volumes(maps), self.image.affine, self.image.header)
        written.set_data_dtype(np.float32)
        written.to_filename(path)
