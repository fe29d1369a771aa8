"""NumPy, safetensors, MATLAB and HDF5 files: finding the recording among their variables.

A result is written into a copy of its input where the format is the same, so all else is untouched.
"""

import math
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import scipy.io

from headwater.core.arrays import Array, Arrays, Shape, blocks_of, row_blocks, walk
from headwater.core.errors import InputError, listing, suggestion, warn
from headwater.core.storage.archive import holds_objects, read_arrays
from headwater.core.storage.limits import check_unpacked
from headwater.core.storage.scratch import Spool, by_rows, goes_to_disk
from headwater.core.text import plain_name
from headwater.core.validation import is_missing
from headwater.io._matlab import check_fits_mat, check_mat, replace_in_mat
from headwater.io.columns import from_columns
from headwater.io.options import ReadOptions
from headwater.io.reading import check_readable, unreadable
from headwater.io.recording import Recording

MAX_SEARCHED = 8  # levels of structs
# Integers that stand for an empty array's shape, or for an object such as a string or a table.
_PLACEHOLDERS = {"MATLAB_empty", "MATLAB_object_decode"}
_RATE_NAMES = {"fs", "sr", "rate", "srate", "sfreq", "fsample", "samplerate", "samplingrate"}


@dataclass(frozen=True)
class Unread:
    """An array in a file, which is read only if it is chosen."""

    shape: Shape
    dtype: np.dtype
    read: Callable[[], Array]
    place: str = ""  # its path in an HDF5 file
    flipped: bool = False  # MATLAB stores columns first, so HDF5 sees its arrays transposed

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Held = Array | Unread


class _SourceVariables(NamedTuple):
    """Where in its file a recording is."""

    path: Path
    arrays: dict[str, Held]  # the matrix, or each column
    transposed: bool
    rate_name: str
    others: list[str]


def loaded(value: Held) -> Array:
    return value.read() if isinstance(value, Unread) else value


def _read_dataset(dataset: h5py.Dataset, path: Path, flipped: bool) -> Array:
    fix = "Save a shorter stretch of it."
    streamed = dataset.ndim == 2 and goes_to_disk(dataset.shape, dataset.dtype)
    check_unpacked(path, dataset.nbytes, fix, streamed)
    if not streamed:
        return dataset[...].T if flipped else dataset[...]
    # Along the longer side, in whole chunks, so that each is unpacked once.
    wide = dataset.shape[1] >= dataset.shape[0]
    shape = (max(dataset.shape), min(dataset.shape))
    chunk = (dataset.chunks or (1, 1))[wide]
    check_unpacked(path, chunk * shape[1] * dataset.dtype.itemsize, fix)
    table = Spool(shape, dataset.dtype).fill(
        dataset[:, rows].T if wide else dataset[rows] for rows in row_blocks(*shape, chunk)
    )
    return table if wide == flipped else table.T


def _datasets(path: Path) -> Iterator[tuple[str, Held | None]]:
    """An HDF5 file's datasets, as `group.dataset`; None for what is not numbers."""
    file = h5py.File(path, "r")  # it is closed when nothing refers to it
    places: list[str] = []
    file.visit(places.append)  # which follows no link, and so meets no loop or other file
    for place in places:
        if place.startswith("#") or not isinstance(file[place], h5py.Dataset):
            continue
        dataset = file[place]
        name = place.replace("/", ".")
        kind = dataset.attrs.get("MATLAB_class")
        skip = kind in (b"char", b"cell") or _PLACEHOLDERS.intersection(dataset.attrs)
        if skip or dataset.dtype.kind not in "biuf" or dataset.shape is None:
            yield name, None
        else:
            flipped = kind is not None or path.suffix.lower() == ".mat"
            read = partial(_read_dataset, dataset, path, flipped)
            shape = dataset.shape[::-1] if flipped else dataset.shape
            yield name, Unread(shape, dataset.dtype, read, place, flipped)


def _fields(struct: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, Held | None]]:
    """A MAT file's variables, with a struct's fields as `struct.field`; None if not numbers."""
    for key, value in struct.items():
        if isinstance(value, Mapping) and prefix.count(".") < MAX_SEARCHED:
            yield from _fields(value, f"{prefix}{key}.")
        elif not key.startswith("__"):
            numbers = isinstance(value, np.ndarray | int | float)
            yield prefix + key, np.asarray(value) if numbers else None


def _tensors_in(path: Path) -> dict[str, Held]:
    """The tensors of a safetensors file, which may be a whole model, by name."""
    import ml_dtypes  # noqa: F401  (it gives NumPy the type bfloat16)
    import safetensors

    file = safetensors.safe_open(path, "np")

    def read(name: str) -> Array:
        check_unpacked(path, 4 * tensors[name].size, "Save it as .npy, which is streamed.")
        tensor = file.get_tensor(name)
        return tensor.astype(np.float32) if tensor.dtype.kind == "V" else tensor

    # Every type of tensor is a number, so float32 stands for any until it is read.
    tensors: dict[str, Held] = {
        name: Unread(tuple(file.get_slice(name).get_shape()), np.dtype("f4"), partial(read, name))
        for name in sorted(file.keys())
    }
    return tensors


def _numpy_arrays(path: Path) -> dict[str, Array | None]:
    """Those of a .npz file, with None for Python objects; or a .npy file as a read-only map."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                return read_arrays(archive)
        with path.open("rb") as handle:
            holds_objects(handle, path.stat().st_size, "it")  # which NumPy itself refuses to map
        return {path.stem: np.lib.format.open_memmap(path, mode="r")}
    except InputError as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _variables(path: Path) -> Mapping[str, Held | None]:
    """The variables of a file in any of these formats. That of a .npy file is named after it."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return _numpy_arrays(path)
    if suffix == ".safetensors":
        return _tensors_in(path)
    if suffix != ".mat" or h5py.is_hdf5(path):
        return dict(_datasets(path))
    check_mat(path)
    return dict(_fields(scipy.io.loadmat(path, appendmat=False, simplify_cells=True)))


def arrays_in(path: Path) -> dict[str, Held]:
    """Those of its variables that are arrays, with one message for a file that cannot be read."""
    check_readable(path)
    with unreadable(path):
        return {name: array for name, array in _variables(path).items() if array is not None}


def choose_variable(
    path: Path, arrays: Mapping[str, Held], candidates: Collection[str], asked: str | None
) -> str:
    """The array that --variable names, or else the only candidate."""
    if asked in arrays or (asked is None and len(candidates) == 1):
        return asked or min(candidates)
    largest = sorted(arrays, key=lambda name: -arrays[name].size)
    held = listing(f"{name!r} {arrays[name].shape}" for name in largest)
    if asked is None:
        raise InputError(f"{path} holds {held}. Choose one with --variable.")
    raise InputError(f"{path} has no array {asked!r}; it has {held}." + suggestion(asked, arrays))


def _recorded(path: Path, arrays: dict[str, Held], asked: str | None) -> list[str]:
    """The one matrix; or, where there is none, all the vectors if they have one length."""
    if not arrays:
        raise InputError(
            f"{path} holds no array of numbers within {MAX_SEARCHED} levels of structs (arrays of "
            "Python objects are never opened). Save the recording as a (samples, channels) matrix."
        )
    sizes = {array.size for array in arrays.values()}
    matrices = [name for name, a in arrays.items() if max(a.shape) < a.size or a.dtype.names]
    if asked is None and not matrices and len(sizes) == 1:
        return list(arrays)
    # A matrix smaller than a vector may be a table of events beside the real channels.
    largest = matrices and arrays[matrices[0]].size == max(sizes)
    return [choose_variable(path, arrays, matrices if largest else arrays, asked)]


def _rate(variables: Mapping[str, Held], chosen: str) -> tuple[str, float | None]:
    """The scalar named like a sampling rate in the innermost struct around `chosen` with any."""
    scope = chosen
    while scope:
        scope = scope.rpartition(".")[0]
        rates = {
            float(loaded(value).item()): name
            for name, value in variables.items()
            if name.rpartition(".")[0] == scope
            and plain_name(name.rpartition(".")[2]).replace(" ", "") in _RATE_NAMES
            and value.size == 1
            and value.dtype.kind in "iuf"
        }
        if rates:  # several that disagree settle nothing
            rate = min(rates)
            return (rates[rate], rate) if len(rates) == 1 and 0 < rate < np.inf else ("rate", None)
    return "rate", None


def _from_matrix(array: Array, what: str, path: Path, transpose: bool) -> Recording:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{what} holds {array.dtype} values, and only real numbers can be used.")
    array = array.squeeze() if array.ndim > 2 or len(array) == 1 else array
    if array.ndim > 2:
        raise InputError(
            f"{what} has shape {array.shape}, where (samples, channels) is needed. "
            "Reshape it, with trials one after another; or for images, use --method vae."
        )
    array = array.reshape(len(array), -1)
    return from_columns("array", path, array.T if transpose and array.shape[1] > 1 else array)


def _from_vectors(vectors: Mapping[str, Held], path: Path) -> Recording:
    """A recording whose columns are separate variables, or the fields of a structured array."""
    size = sum(vector.size for vector in vectors.values())
    check_unpacked(path, size, "Save the channels as one matrix.", streamed=True)
    columns = [loaded(vector).reshape(-1, 1) for vector in vectors.values()]
    if len(set(map(len, columns))) > 1 or any(c.dtype.kind not in "biuf" for c in columns):
        raise InputError(f"In {path}, {listing(vectors)} must each hold one real number a sample.")
    data = by_rows(lambda *blocks: np.hstack(blocks), *columns)
    recording = from_columns("array", path, data, list(vectors))
    return replace(recording, cells=lambda wanted: [columns[k][:, 0] for k in wanted])


def read_array(path: Path, options: ReadOptions) -> Recording:
    """The recording among a file's variables, with the sampling rate that lies beside it."""
    variables = _variables(path)
    numeric = {
        name: value
        for name, value in variables.items()
        if value is not None and (value.dtype.kind in "biufc" or value.dtype.names)
    }
    arrays = {name: value for name, value in numeric.items() if value.size > 1}
    used = {name: arrays[name] for name in _recorded(path, arrays, options.variable)}
    first = next(iter(used))
    fields = arrays[first].dtype.names
    if fields:
        recording = _from_vectors({field: loaded(arrays[first])[field] for field in fields}, path)
    elif len(used) > 1:
        recording = _from_vectors(used, path)
    else:
        what = f"{first!r} in {path}"
        recording = _from_matrix(loaded(arrays[first]), what, path, options.transpose)
    rate_name, rate = _rate(numeric, first)
    if rate:
        recording = replace(recording, rate=rate, rate_source=f"variable {rate_name}")
    others = [repr(name) for name in variables if name not in (*used, rate_name)]
    note = f"Read {listing(map(repr, used))} from {path.name}, not {listing(others, 5)}."
    origin = _SourceVariables(path, used, options.transpose, rate_name, others)
    return replace(recording.noting(note) if others else recording, origins=(origin,))


def _replace_in_npz(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as archive:
        for entry in old.infolist():
            archive.compression = entry.compress_type
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry.filename, "w", force_zip64=True) as member:
                if name in new:
                    np.save(member, new[name])
                else:
                    member.write(old.read(entry))


def _fill(file: h5py.File, name: str, values: Array) -> h5py.Dataset:
    """A new dataset, written in blocks along its longer side."""
    dataset = file.create_dataset(name, values.shape, values.dtype)
    wide = values.ndim == 2 and values.shape[1] > len(values)
    for rows in walk(values.T if wide else values):
        part = np.s_[:, rows] if wide else rows
        dataset[part] = values[part]
    return dataset


def replace_in_hdf5(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """Copy a file with `new` values, by each dataset's path and in the order of its axes."""
    shutil.copyfile(source, target)
    with h5py.File(target, "r+") as file:
        for name, values in new.items():
            # A new dataset, since the old one may be of integers, or stored in another file.
            old = file.pop(name)
            dataset = _fill(file, name, values)
            for old_axis, axis in zip(old.dims, dataset.dims, strict=False):
                for scale in old_axis.values():
                    old_axis.detach_scale(scale)
                    axis.attach_scale(scale)
            for key in set(old.attrs) - {"DIMENSION_LIST", "MATLAB_int_decode"}:
                dataset.attrs.create(key, old.attrs[key], dtype=old.attrs.get_id(key).dtype)
            if "MATLAB_class" in old.attrs:
                kind = "single" if values.itemsize == 4 else "double"
                dataset.attrs["MATLAB_class"] = np.bytes_(kind)


def _warn_of_rounding(path: Path, recording: Recording) -> None:
    """Name the columns that a matrix of floats cannot hold: words, and very long integers."""
    lost = [
        repr(recording.names[k])
        for k, cells in recording.kept.items()
        if cells.dtype.kind != "f"
        and not all(is_missing(str(c)) for c in set(cells[~(abs(recording.data[:, k]) <= 2**53)]))
    ]
    if lost:
        warn(
            f"{path.name} holds only floats, so in {listing(lost)} text became NaN and integers "
            "kept 16 digits. Write .csv."
        )


def _as_stored(path: Path, recording: Recording, origin: _SourceVariables) -> Arrays:
    """The variables that changed, each in its own shape and by its place in the file."""
    changed = {}
    for k, (name, old) in enumerate(origin.arrays.items()):
        if old.dtype.names:
            columns = [recording.kept.get(at, column) for at, column in enumerate(recording.data.T)]
            values: Array = np.rec.fromarrays(columns, names=old.dtype.names)  # type: ignore[call-overload]
        elif len(origin.arrays) == 1:
            _warn_of_rounding(path, recording)
            values = recording.data.T if origin.transposed else recording.data
        elif k in recording.kept:
            continue
        else:
            values = recording.data[:, k]
        values = values.reshape(old.shape)
        changed[getattr(old, "place", name)] = values.T if getattr(old, "flipped", 0) else values
    return changed


def _write_mat(path: Path, recording: Recording, names: list[str], rate_name: str) -> None:
    """A new file of one matrix or several vectors, with `struct.field` as a struct again."""
    check_fits_mat(recording.data.nbytes)
    variables: dict[str, object] = dict(
        zip(names, np.hsplit(recording.data, len(names)), strict=True)
    )
    if recording.rate:
        variables.setdefault(rate_name, recording.rate)
    nested: dict[str, Any] = {}
    for name, value in variables.items():
        *structs, field = name.lstrip("_").split(".")  # SciPy would leave out a name like _x
        scope = nested
        for struct in structs:
            scope = scope.setdefault(struct, {})
        scope[field] = value
    scipy.io.savemat(path, nested, appendmat=False, long_field_names=True)


def _format(path: Path) -> str:
    return path.suffix.lower().replace("hdf5", "h5")


def _copier(source: Path) -> Callable[[Path, Path, Mapping[str, Array]], None] | None:
    """What copies this file with new values. There is none for .npy, or for MATLAB's v4."""
    if h5py.is_hdf5(source):
        return replace_in_hdf5
    if _format(source) == ".mat" and scipy.io.matlab.matfile_version(source)[0]:
        return replace_in_mat
    return _replace_in_npz if _format(source) == ".npz" else None


def write_array(path: Path, recording: Recording) -> bool:
    """Write the columns, and say whether the input's other variables are in the file too."""
    suffix = _format(path)
    data = recording.data
    # The input is of use if it has this format, and the same columns.
    origin = recording.origins[0] if len(recording.origins) == len(recording.runs) else None
    if not isinstance(origin, _SourceVariables) or _format(origin.path) != suffix:
        origin = None
    if origin and len(recording.runs) == 1:
        copy = _copier(origin.path)
        changed = _as_stored(path, recording, origin)
        if copy:
            copy(origin.path, path, changed)
            return True
        data = changed.popitem()[1] if recording.named else data  # a structured array
    else:
        _warn_of_rounding(path, recording)
    rate: dict[str, Any] = {"rate": recording.rate} if recording.rate else {}
    if suffix == ".mat":
        names = (list(origin.arrays), origin.rate_name) if origin else (["data"], "rate")
        _write_mat(path, recording, *names)
    elif suffix == ".h5":
        with h5py.File(path, "w") as file:
            _fill(file, "data", data)
            file.update(rate)
    else:
        with path.open("wb") as handle:
            if suffix == ".npz":
                np.savez(handle, data=data, **rate)
            else:  # np.save would read all of a memory map at once
                header = np.lib.format.header_data_from_array_1_0(data) | {"fortran_order": False}
                np.lib.format.write_array_header_1_0(handle, header)
                handle.writelines(block.tobytes() for block in blocks_of(data))
    return False
