"""NumPy, MATLAB and HDF5 files: finding the recording among their variables."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, suggestion
from headwater.core.storage.archive import npy_header, read_arrays
from headwater.core.storage.limits import check_unpacked, in_bytes
from headwater.core.storage.scratch import by_rows
from headwater.core.validation import MAX_CHANNELS
from headwater.io._binary.matlab import (
    BYTE_ORDERS,
    MAX_SEARCHED,
    Stored,
    check_mat,
    variables_of,
)
from headwater.io._binary.tensors import Tensor, tensors_in
from headwater.io._names import plain_name
from headwater.io.columns import from_columns
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

Held = Array | Stored | Tensor
_MOST_LISTED = 12  # of more arrays, a message names the largest
_RATE_NAMES = {"fs", "sr", "rate", "srate", "sfreq", "fsample", "samplerate", "samplingrate"}


@dataclass(frozen=True)
class Variables:
    """Where in its file a recording is."""

    path: Path
    format: str  # npy, npz, safetensors, v4, v5, v7.3 or hdf5
    shapes: dict[str, tuple[int, ...]]  # of the matrix, or of each column; in HDF5, by its path
    transposed: bool = False
    fields: tuple[str, ...] = ()  # of a structured array
    flipped: tuple[str, ...] = ()  # those that HDF5 holds with their axes reversed
    rate_name: str = "rate"
    others: tuple[str, ...] = ()


def _fields(records: Array) -> Array:
    names = records.dtype.names or ()
    return np.column_stack([records[name].ravel().astype(np.float64) for name in names])


def loaded(value: Held) -> Array:
    return value.read() if isinstance(value, Stored | Tensor) else value


def _from_array(array: Array, what: str, path: Path, options: ReadOptions) -> Recording:
    header, stored, transposed = array.dtype.names, array, False
    if header and all(array.dtype[name].kind in "biuf" for name in header):
        if any(array.dtype[name].shape for name in header):
            raise InputError(f"{what} has fields that are arrays. Give each channel its own field.")
        array = by_rows(_fields, array.ravel())
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} holds {array.dtype} values, and only real numbers can be used.")
    if array.ndim > 2:
        array = array.squeeze()
    if array.ndim > 2 or array.size == 0:
        raise InputError(
            f"{what} has shape {array.shape}, where (samples, channels) is needed. "
            "Reshape it, with trials one after another; or for images, use --method vae."
        )
    if 1 in array.shape or array.ndim < 2:
        array = array.reshape(-1, 1) if len(array.shape) < 2 or array.shape[0] == 1 else array
    elif options.transpose:
        array, header, transposed = array.T, None, True
    recording = from_columns("array", path, array, header, {}, None, [])
    origin = Variables(path, "npy", {"": stored.shape}, transposed, header or ())
    cells = (lambda columns: [stored[header[k]].ravel() for k in columns]) if header else None
    return replace(recording, cells=cells, origins=(origin,))


def _rates(variables: Mapping[str, Held], chosen: str) -> dict[str, float]:
    """Scalars named like a sampling rate, from the innermost struct around `chosen` with any."""
    scope = chosen
    while scope:
        scope = scope.rpartition(".")[0]
        rates = {
            name: float(value.item())
            for name, value in variables.items()
            if name.rpartition(".")[0] == scope
            and plain_name(name.rpartition(".")[2]).replace(" ", "") in _RATE_NAMES
            and isinstance(value, np.ndarray)
            and value.size == 1
            and value.dtype.kind in "iuf"
            and 0 < value.item() < np.inf
        }
        if rates:
            return rates
    return {}


def _from_variables(
    variables: Mapping[str, Held | None], path: Path, options: ReadOptions, form: str
) -> Recording:
    """The one matrix; or, where there is none, all the vectors of one length as columns."""
    numeric = {
        name: value
        for name, value in variables.items()
        if value is not None and (value.dtype.kind in "biufc" or value.dtype.names)
    }
    arrays = {name: value for name, value in numeric.items() if value.size > 1}
    shown = sorted(arrays, key=lambda name: -arrays[name].size * (len(arrays) > _MOST_LISTED))
    described = listing((f"{name!r} {arrays[name].shape}" for name in shown), _MOST_LISTED)
    if not arrays and (deep := [n for n in variables if n.count(".") >= MAX_SEARCHED]):
        raise InputError(
            f"{path} holds no array of numbers within {MAX_SEARCHED} levels of structs, which is "
            f"the limit; {deep[0]!r} is that deep. Save the recording as a variable of its own."
        )
    if not arrays:
        raise InputError(
            f"{path} holds no array of numbers (arrays of Python objects are never opened). "
            "Save the recording as a (samples, channels) matrix."
        )
    if options.variable is not None and options.variable not in arrays:
        raise InputError(
            f"{path} has no array {options.variable!r}; it has {described}."
            + suggestion(options.variable, arrays)
        )
    matrices = [
        n for n, value in arrays.items() if max(value.shape) < value.size or value.dtype.names
    ]
    if matrices and max(value.size for value in arrays.values()) > arrays[matrices[0]].size:
        matrices = list(arrays)  # the matrix may be a table of events beside the real channels
    used = [options.variable] if options.variable else matrices or list(arrays)
    if len(used) == 1:
        recording = _from_array(loaded(arrays[used[0]]), f"{used[0]!r} in {path}", path, options)
    elif not matrices and len({(v.size, v.dtype.kind == "c") for v in arrays.values()}) == 1:
        if len(arrays) > MAX_CHANNELS:
            raise InputError(
                f"{path} holds {len(arrays):,} vectors, and the limit is {MAX_CHANNELS:,}. "
                "Save the recording as one (samples, channels) matrix."
            )
        size = sum(value.size * value.dtype.itemsize for value in arrays.values())
        check_unpacked(path, size, "Save the channels as one matrix.")
        vectors = [loaded(value).reshape(-1, 1) for value in arrays.values()]
        columns = by_rows(lambda *blocks: np.hstack(blocks), *vectors)
        checked = _from_array(columns, str(path), path, ReadOptions())
        recording = replace(
            from_columns("array", path, checked.data, used, {}, None, []),
            cells=lambda wanted: [vectors[k][:, 0] for k in wanted],
            origins=checked.origins,
        )
    else:
        raise InputError(f"{path} holds {described}. Choose the recording with --variable.")

    notes, rates = [], _rates(numeric, used[0])
    rate_name = "rate"
    if len(set(rates.values())) == 1:
        rate_name, rate = next(iter(rates.items()))
        recording = replace(recording, rate=rate, rate_source=f"variable {rate_name}")
    elif rates:
        notes.append(f"{listing(rates)} give different rates, so none was taken.")
    taken = {*used, *rates}
    if others := tuple(repr(name) for name in variables if name not in taken):
        notes.append(f"Read {listing(map(repr, used))} from {path.name}, not {listing(others, 5)}.")
    places = {
        value.dataset.name if isinstance(value := arrays[name], Stored) else name: arrays[name]
        for name in used
    }
    origin = replace(
        recording.origins[0],
        format=form,
        shapes={place: value.shape for place, value in places.items()},
        flipped=tuple(n for n, value in places.items() if getattr(value, "flipped", False)),
        rate_name=rate_name,
        others=others,
    )
    return replace(recording, notes=(*recording.notes, *notes), origins=(origin,))


def mapped_npy(path: Path) -> Array:
    with path.open("rb") as handle:
        shape, dtype = npy_header(handle)
        needed, held = math.prod(shape) * dtype.itemsize, path.stat().st_size - handle.tell()
    if needed > held and not dtype.hasobject:
        raise InputError(
            f"{path} claims the shape {shape}, which needs {in_bytes(needed)}, and it holds "
            f"{in_bytes(held)}. It is cut off or damaged: copy or save it again."
        )
    return np.lib.format.open_memmap(path, mode="r")


def read_npy(path: Path, options: ReadOptions) -> Recording:
    return _from_array(mapped_npy(path), str(path), path, options)


def npz_arrays(path: Path) -> dict[str, Array | None]:
    with zipfile.ZipFile(path) as archive:
        try:
            return read_arrays(archive)
        except InputError as error:
            raise InputError(f"{path} cannot be read: {error}.") from None


def read_npz(path: Path, options: ReadOptions) -> Recording:
    return _from_variables(npz_arrays(path), path, options, "npz")


def read_safetensors(path: Path, options: ReadOptions) -> Recording:
    return _from_variables(tensors_in(path), path, options, "safetensors")


def read_hdf5(path: Path, options: ReadOptions) -> Recording:
    import h5py

    with path.open("rb") as handle:
        form = "v7.3" if handle.read(6) == b"MATLAB" else "hdf5"
    with h5py.File(path, "r") as file:
        variables = dict(variables_of(file, path, {file["/"].id}))
        return _from_variables(variables, path, options, form)


def read_mat(path: Path, options: ReadOptions) -> Recording:
    import h5py
    import scipy.io

    if h5py.is_hdf5(path):
        return read_hdf5(path, options)
    check_mat(path)
    variables = scipy.io.loadmat(path, appendmat=False, simplify_cells=True)
    with path.open("rb") as handle:
        form = "v5" if handle.read(128)[124:] in BYTE_ORDERS else "v4"
    return _from_variables(dict(variables_of(variables, path, set())), path, options, form)
