"""NumPy, safetensors, MATLAB and HDF5 files: finding the recording among their variables.

A result is written into a copy of its input where the format is the same, so all else is untouched.
"""

import math
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from headwater.core.arrays import Array, blocks_of, row_blocks, walk
from headwater.core.errors import InputError, listing, suggestion, warn
from headwater.core.missing import is_missing
from headwater.core.storage.archive import npy_header, read_arrays
from headwater.core.storage.limits import check_unpacked, in_bytes
from headwater.core.storage.scratch import Spool, by_rows, goes_to_disk
from headwater.core.text import plain_name
from headwater.core.validation import MAX_CHANNELS
from headwater.io._matlab import BYTE_ORDERS, check_fits_mat, check_mat, replace_in_mat
from headwater.io.columns import from_columns
from headwater.io.options import ReadOptions
from headwater.io.recording import Recording

if TYPE_CHECKING:
    import h5py

MAX_SEARCHED = 8  # levels of structs or groups
# Integers that stand for an empty array's shape, or for an object such as a string or a table.
_PLACEHOLDERS = {"MATLAB_empty", "MATLAB_object_decode"}
_MATLAB_NAME = re.compile(r"[a-z]\w{0,62}(?:\.[a-z]\w{0,62})*", re.ASCII | re.IGNORECASE)
_MOST_LISTED = 12  # of more arrays, a message names the largest
_RATE_NAMES = {"fs", "sr", "rate", "srate", "sfreq", "fsample", "samplerate", "samplingrate"}


@dataclass(frozen=True)
class Unread:
    """An array in a file, which is read only if it is chosen."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Array]
    place: str = ""  # its path in an HDF5 file
    flipped: bool = False  # MATLAB stores columns first, so HDF5 sees its arrays transposed

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Held = Array | Unread


@dataclass(frozen=True)
class _SourceVariables:
    """Where in its file a recording is."""

    path: Path
    format: str  # npy, npz, safetensors, v4, v5, v7.3 or hdf5
    shapes: dict[str, tuple[int, ...]]  # of the matrix, or of each column; in HDF5, by its path
    transposed: bool = False
    fields: tuple[str, ...] = ()  # of a structured array
    flipped: tuple[str, ...] = ()  # those that HDF5 holds with their axes reversed
    rate_name: str = "rate"
    others: tuple[str, ...] = ()


def loaded(value: Held) -> Array:
    return value.read() if isinstance(value, Unread) else value


def _read_dataset(dataset: "h5py.Dataset", path: Path, flipped: bool) -> Array:
    fix, width = "Save a shorter stretch of it.", dataset.dtype.itemsize
    streamed = dataset.ndim == 2 and goes_to_disk(dataset.shape, dataset.dtype)
    check_unpacked(path, math.prod(dataset.shape) * width, fix, streamed)
    if not streamed:
        return np.asarray(dataset[()]).T if flipped else np.asarray(dataset[()])
    # Along the longer side, in whole chunks, so that each is unpacked once.
    wide = dataset.shape[1] >= dataset.shape[0]
    shape, chunk = (max(dataset.shape), min(dataset.shape)), (dataset.chunks or (1, 1))[wide]
    check_unpacked(path, chunk * shape[1] * width, fix)
    table = Spool(shape, dataset.dtype).fill(
        dataset[:, rows].T if wide else dataset[rows] for rows in row_blocks(*shape, chunk)
    )
    return table if wide == flipped else table.T


def _variables(
    group: Mapping[str, Any], path: Path, seen: set[object], prefix: str = ""
) -> Iterator[tuple[str, Held | None]]:
    """A file's variables, with a struct's fields as `struct.field`; None for what is not read."""
    import h5py

    for key in group:
        if key.startswith(("__", "#")):
            continue
        if isinstance(group, h5py.Group) and not isinstance(
            group.get(key, getlink=True), h5py.HardLink
        ):
            continue
        name, value = prefix + key, group[key]
        if isinstance(value, Mapping) and prefix.count(".") < MAX_SEARCHED:
            if isinstance(value, h5py.Group):
                if value.id in seen:  # links can form loops
                    yield name, None
                    continue
                seen.add(value.id)
            yield from _variables(value, path, seen, f"{name}.")
        elif isinstance(value, h5py.Dataset):
            kind = value.attrs.get("MATLAB_class")
            skip = kind in (b"char", b"cell") or _PLACEHOLDERS.intersection(value.attrs)
            if skip or value.dtype.kind not in "biuf" or value.shape is None:
                yield name, None
                continue
            flipped = kind is not None or path.suffix.lower() == ".mat"
            read = partial(_read_dataset, value, path, flipped)
            array = Unread(
                value.shape[:: -1 if flipped else 1], value.dtype, read, value.name, flipped
            )
            yield name, array if array.size > 1 else read()
        else:
            yield name, np.asarray(value) if isinstance(value, np.ndarray | int | float) else None


def tensors_in(path: Path) -> dict[str, Held]:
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


def _from_array(array: Array, what: str, path: Path, options: ReadOptions) -> Recording:
    """A recording of one array, which messages call `what`."""
    header, stored, transposed = array.dtype.names, array, False
    if header and all(array.dtype[name].kind in "biuf" for name in header):
        if any(array.dtype[name].shape for name in header):
            raise InputError(f"{what} has fields that are arrays. Give each channel its own field.")
        array = by_rows(partial(structured_to_unstructured, dtype=float), array.ravel())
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
    recording = from_columns("array", path, array, header)
    origin = _SourceVariables(path, "npy", {"": stored.shape}, transposed, header or ())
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
    deep = [name for name in variables if name.count(".") >= MAX_SEARCHED]
    if deep and not arrays:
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
            from_columns("array", path, checked.data, used),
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
    others = tuple(repr(name) for name in variables if name not in (*used, *rates))
    if others:
        notes.append(f"Read {listing(map(repr, used))} from {path.name}, not {listing(others, 5)}.")
    places = {getattr(arrays[name], "place", "") or name: arrays[name] for name in used}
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
    """A .npy file as a read-only memory map."""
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
    """The arrays of a .npz file; None for those of Python objects."""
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
        variables = dict(_variables(file, path, {file["/"].id}))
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
    return _from_variables(dict(_variables(variables, path, set())), path, options, form)


def _write_npy(handle: IO[bytes], table: Array) -> None:
    npy = np.lib.format
    layout = {"descr": npy.dtype_to_descr(table.dtype), "fortran_order": False}
    npy.write_array_header_1_0(handle, layout | {"shape": table.shape})
    for block in blocks_of(table):
        handle.write(block.tobytes())


def _replace_in_npz(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as archive:
        for entry in old.infolist():
            archive.compression = entry.compress_type
            with archive.open(entry.filename, "w", force_zip64=True) as member:
                name = entry.filename.removesuffix(".npy")
                if name in new:
                    _write_npy(member, new[name])
                else:
                    with old.open(entry) as content:
                        shutil.copyfileobj(content, member)


def replace_in_hdf5(source: Path, target: Path, new: Mapping[str, Array]) -> None:
    """Copy a file with `new` values, by each dataset's path and in the order of its axes."""
    import h5py

    shutil.copyfile(source, target)
    with h5py.File(target, "r+") as file:
        for name, values in new.items():
            # A new dataset, since the old one may be of integers, or stored in another file.
            old = file[name]
            attributes = [(key, old.attrs[key], old.attrs.get_id(key).dtype) for key in old.attrs]
            scales = [[scale.name for scale in axis.values()] for axis in old.dims]
            for axis, names in zip(old.dims, scales, strict=True):
                for scale in names:
                    axis.detach_scale(file[scale])
            del old, file[name]
            dataset = file.create_dataset(name, values.shape, values.dtype)
            wide = values.ndim == 2 and values.shape[1] > len(values)
            for rows in walk(values.T if wide else values):
                part = (slice(None), rows) if wide else rows
                dataset[part] = values[part]
            for key, value, dtype in attributes:
                if key == "MATLAB_class":
                    dataset.attrs[key] = np.bytes_("single" if values.itemsize == 4 else "double")
                elif key not in ("DIMENSION_LIST", "MATLAB_int_decode"):
                    dataset.attrs.create(key, value, dtype=dtype)
            for axis, names in zip(dataset.dims, scales, strict=False):
                for scale in names:
                    axis.attach_scale(file[scale])


_COPIERS = {
    (".npz", "npz"): _replace_in_npz,
    (".mat", "v5"): replace_in_mat,
    (".mat", "v7.3"): replace_in_hdf5,
    (".h5", "hdf5"): replace_in_hdf5,
    (".hdf5", "hdf5"): replace_in_hdf5,
}


def _warn_of_rounding(path: Path, recording: Recording) -> None:
    """Name what a matrix loses, in which every column becomes a float."""
    worded = [
        repr(recording.names[k])
        for k, cells in recording.text.items()
        if not all(map(is_missing, set(cells[np.isnan(recording.data[:, k])])))
    ]
    if worded:
        warn(f"{path.name} holds only numbers, so text in {listing(worded)} became NaN.")
    long = [
        repr(recording.names[k])
        for k, column in recording.kept.items()
        if column.dtype.kind != "f" and (np.abs(recording.data[:, k]) > 2**53).any()
    ]
    if long:
        warn(f"{path.name} holds floats, so {listing(long)} kept only 16 digits. Write .csv.")


def _as_stored(path: Path, recording: Recording, origin: _SourceVariables) -> dict[str, Array]:
    """The variables that changed, each in its own shape."""
    if len(origin.shapes) > 1:
        pairs = enumerate(zip(origin.shapes.items(), recording.data.T, strict=True))
        return {n: new.reshape(shape) for k, ((n, shape), new) in pairs if k not in recording.kept}
    ((name, shape),) = origin.shapes.items()
    if origin.fields:
        columns = [recording.kept.get(k, column) for k, column in enumerate(recording.data.T)]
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


def _write_new(path: Path, recording: Recording, origin: _SourceVariables | None) -> None:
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
            _write_npy(handle, data)
    elif suffix == ".npz":
        with path.open("wb") as handle:
            np.savez(handle, **rate)  # type: ignore[arg-type]
        with (
            zipfile.ZipFile(path, "a") as zipped,
            zipped.open("data.npy", "w", force_zip64=True) as f,
        ):
            _write_npy(f, data)
    elif suffix == ".mat":
        check_fits_mat(data.nbytes)
        _write_mat(path, variables | rate)
    else:
        import h5py

        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("data", data.shape, data.dtype)
            for rows in walk(data):
                dataset[rows] = data[rows]
            file.update(rate)


def write_array(path: Path, recording: Recording) -> bool:
    """Write the columns, and say whether the input's other variables are in the file too."""
    suffix, origins = path.suffix.lower(), recording.origins
    same_columns = origins and len(origins) == len(recording.runs)
    origin = origins[0] if same_columns and isinstance(origins[0], _SourceVariables) else None
    if origin and len(origins) == 1:
        copier = _COPIERS.get((suffix, origin.format))
        if copier:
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
