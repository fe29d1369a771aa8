"""Write .npy, .npz, .mat and HDF5 files: into a copy of the input where it is of that format."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from headwater.core.arrays import Array, walk
from headwater.core.errors import listing, warn
from headwater.io._binary import replacing
from headwater.io._binary.arrays import Variables
from headwater.io.recording import Recording

_MATLAB_NAME = re.compile(r"[a-z]\w{0,62}(?:\.[a-z]\w{0,62})*", re.ASCII | re.IGNORECASE)
_COPIERS = {
    (".npz", "npz"): replacing.replace_in_npz,
    (".mat", "v5"): replacing.replace_in_mat,
    (".mat", "v7.3"): replacing.replace_in_hdf5,
    (".h5", "hdf5"): replacing.replace_in_hdf5,
    (".hdf5", "hdf5"): replacing.replace_in_hdf5,
}


def _columns(recording: Recording) -> list[Array]:
    return [recording.kept.get(k, column) for k, column in enumerate(recording.data.T)]


def _is_long(values: Array) -> bool:
    return bool((np.isfinite(values) & (np.abs(values) > 2**53)).any())


def _warn_of_rounding(path: Path, recording: Recording) -> None:
    """For a matrix, in which every column becomes a float."""
    gaps = {k: set(cells[np.isnan(recording.data[:, k])]) for k, cells in recording.text.items()}
    lost = (k for k, cells in gaps.items() if cells - {"", "nan", "NaN"})
    if worded := [repr(recording.names[k]) for k in lost]:
        warn(f"{path.name} holds only numbers, so text in {listing(worded)} became NaN.")
    long = [
        repr(recording.names[k])
        for k, column in recording.kept.items()
        if column.dtype.kind != "f" and _is_long(recording.data[:, k])
    ]
    if long:
        warn(f"{path.name} holds floats, so {listing(long)} kept only 16 digits. Write .csv.")


def _as_stored(path: Path, recording: Recording, origin: Variables) -> dict[str, Array]:
    """The variables that changed, each in its own shape."""
    if len(origin.shapes) > 1:
        pairs = enumerate(zip(origin.shapes.items(), recording.data.T, strict=True))
        return {n: new.reshape(shape) for k, ((n, shape), new) in pairs if k not in recording.kept}
    ((name, shape),) = origin.shapes.items()
    if origin.fields:
        columns = _columns(recording)
        layout = np.dtype([(n, c.dtype) for n, c in zip(origin.fields, columns, strict=True)])
        return {name: np.rec.fromarrays(columns, layout).reshape(shape)}
    _warn_of_rounding(path, recording)
    return {name: (recording.data.T if origin.transposed else recording.data).reshape(shape)}


def _write_mat(path: Path, variables: dict[str, Any]) -> None:
    """With `struct.field` as a struct again."""
    import scipy.io

    nested: dict[str, Any] = {}
    for name, value in variables.items():
        *structs, field = name.split(".")
        scope = nested
        for struct in structs:
            scope = scope.setdefault(struct, {})
        scope[field] = value
    with path.open("wb") as handle:
        scipy.io.savemat(handle, nested, long_field_names=True)


def _write_new(path: Path, recording: Recording, origin: Variables | None) -> None:
    suffix, data = path.suffix.lower(), recording.data
    variables, rate_name = {"data": data}, "rate"
    # HDF5 allows names that MATLAB does not, and SciPy would leave those out.
    if origin and suffix == origin.path.suffix.lower() == ".mat":
        names = [name.strip("/").replace("/", ".") for name in origin.shapes]
        if all(map(_MATLAB_NAME.fullmatch, (*names, origin.rate_name))):
            variables = dict(zip(names, np.hsplit(data, len(names)), strict=True))
            taken = any(name.partition(".")[0] == origin.rate_name for name in names)
            rate_name = "sampling_rate" if taken else origin.rate_name
    rate = {rate_name: np.array(recording.rate)} if recording.rate else {}
    _warn_of_rounding(path, recording)
    if suffix == ".npy":
        with path.open("wb") as handle:
            replacing.write_npy(handle, data)
    elif suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            with archive.open("data.npy", "w", force_zip64=True) as member:
                replacing.write_npy(member, data)
            if rate:
                with archive.open("rate.npy", "w") as member:
                    np.save(member, rate["rate"])
    elif suffix == ".mat":
        replacing.check_fits_mat(data.nbytes)
        _write_mat(path, variables | rate)
    else:
        import h5py

        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("data", data.shape, data.dtype)
            for rows in walk(data):
                dataset[rows] = data[rows]
            file.update(rate)


def write_array(path: Path, recording: Recording) -> bool:
    """Returns whether the input's other variables are in the file too."""
    suffix, origins = path.suffix.lower(), recording.origins
    same_columns = origins and len(origins) == len(recording.runs)
    origin = origins[0] if same_columns and isinstance(origins[0], Variables) else None
    if origin and len(origins) == 1:
        if copier := _COPIERS.get((suffix, origin.format)):
            new = _as_stored(path, recording, origin)
            copier(
                origin.path, path, {n: v.T if n in origin.flipped else v for n, v in new.items()}
            )
            return True
        if origin.fields and (suffix, origin.format) == (".npy", "npy"):
            with path.open("wb") as handle:
                np.save(handle, _as_stored(path, recording, origin)[""])
            return False
    _write_new(path, recording, origin)
    return False
