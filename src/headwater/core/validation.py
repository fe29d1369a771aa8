"""Turn what users pass into finite numeric arrays, or say in their own names what is wrong."""

import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from sklearn.utils import check_array

from headwater.core import eeg
from headwater.core.arrays import Array, take, walk
from headwater.core.eeg import spatial_filters
from headwater.core.errors import InputError, counted, listing, warn
from headwater.core.shards import gathered
from headwater.core.storage.scratch import Spool

MAX_CHANNELS = 2048

RandomState = int | Generator | np.random.RandomState | None
# What a user may pass as a table: an array, a DataFrame, a tensor, an MNE recording and more.
# The libraries that define those types are optional, so `as_observed` does the checking.
Data = Any


@dataclass(frozen=True)
class Observed:
    values: Array  # (rows, channels), in the user's own numeric type
    names: list[str] | None
    usable: Array | None = None  # a mask of the rows to learn from; None means all
    starts: Array = field(default_factory=lambda: np.zeros(1, int))  # of each run or epoch
    kinds: list[str] | None = None  # each channel's type, of an MNE recording
    spatial_filters: list[str] | None = None  # its reference and projectors, if they are known

    def usable_values(self) -> Array:
        if self.usable is None:
            return self.values
        chosen = Spool((int(self.usable.sum()), self.values.shape[1]), self.values.dtype)
        return chosen.fill(self.values[rows][self.usable[rows]] for rows in walk(self.values))

    def compact(self) -> "Observed":
        """The usable rows alone. A new run starts wherever some were left out."""
        if self.usable is None:
            return self
        first = np.diff(self.usable, prepend=False)
        first[self.starts] = True
        starts = np.flatnonzero(first[self.usable])
        return replace(self, values=self.usable_values(), usable=None, starts=starts)

    def take(self, rows: Array) -> "Observed":
        """These ascending rows of compact data. A new run starts at each gap among them."""
        first = (np.diff(rows, prepend=-2) != 1) | np.isin(rows, self.starts)
        return replace(self, values=take(self.values, rows), starts=np.flatnonzero(first))

    def runs(self) -> list[Array]:
        """The stretches within which each row follows the one before in time."""
        return np.split(self.values, self.starts[1:])

    def labels(self) -> list[str]:
        """How messages refer to each channel."""
        if self.names is None:
            return [f"column {k}" for k in range(self.values.shape[1])]
        return [repr(name) for name in self.names]


def check_finite(
    values: Array, place: Callable[[int, int], str], usable: Array | None = None
) -> None:
    """Refuse NaN and infinity, naming the first one's `place(row, column)`."""
    if values.dtype.kind != "f":
        return
    first = None
    count = 0
    for rows in walk(values):
        bad = ~np.isfinite(values[rows])
        if usable is not None:
            bad &= usable[rows, None]
        if bad.any():
            count += int(bad.sum())
            row, column = np.argwhere(bad)[0]
            first = first or (rows.start + int(row), int(column))
    if first:
        what = "a missing value (NaN)" if np.isnan(values[first]) else "an infinite value (inf)"
        others = f", the first of {count:,} that are not finite" if count > 1 else ""
        raise InputError(
            f"There is {what} at {place(*first)}{others}. Every value must be a finite number: "
            "fill it in, or leave out that row or column."
        )


def _frame_values(frame: pd.DataFrame) -> Array:
    for name, column in frame.items():
        if column.dtype.kind in "mM" or (
            column.dtype.kind not in "biufc"
            and (pd.to_numeric(column, errors="coerce").isna() & column.notna()).any()
        ):
            raise InputError(
                f"Column {name!r} holds {column.dtype} values that are not numbers. "
                "Pass only the measured channels, as in X.select_dtypes('number')."
            )
    if all(isinstance(kind, np.dtype) and kind.kind in "iufc" for kind in frame.dtypes):
        return frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan)


def unwrapped(data: Data) -> Data:
    """A PyTorch tensor's values, or a masked array's with NaN where it is masked."""
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        return (data.float() if data.element_size() < 4 else data).numpy()  # NumPy has no bfloat16
    return data.astype(np.float64).filled(np.nan) if np.ma.is_masked(data) else data


def as_real(name: str, value: Data) -> Array:
    """Finite float64 of any shape, from NumPy, JAX, PyTorch, pandas or nested lists."""
    try:
        array = np.asarray(unwrapped(gathered(value)))
        if array.dtype.kind in "cUSmM":
            raise TypeError(f"it holds {array.dtype} values")
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}.") from None

    def place(flat: int, _: int) -> str:
        index = ", ".join(map(str, np.unravel_index(flat, array.shape)))
        return f"{name}[{index}]" if index else name

    check_finite(array.reshape(-1, 1), place)
    return array


def as_table(name: str, value: Data, fewest: int) -> Array:
    """Finite float64 of at least `fewest` rows, as (rows, columns); a vector is a column."""
    table = as_real(name, value)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or len(table) < fewest or table.shape[1] == 0:
        raise InputError(
            f"{name} has shape {table.shape}, where (rows, columns) with at least "
            f"{counted(fewest, 'row')} is needed. Each row must be one sample."
        )
    return table


def _as_matrix(data: Data) -> Array:
    """Real numbers of shape (rows, channels), in their own type if it is a usual one."""
    data = _frame_values(data) if isinstance(data, pd.DataFrame) else unwrapped(data)
    try:
        values = check_array(data, dtype="numeric", ensure_all_finite=False, input_name="X")
    except ValueError as error:
        raise InputError(str(error)) from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"X holds {values.dtype} values. Convert them to real numbers.")
    return values.astype(np.float64) if values.dtype.kind == "b" or values.itemsize > 8 else values


def _from_mne(recording: Data, channels: Sequence[str] | None) -> Observed:
    names = eeg.brain_channels(recording.info) if channels is None else list(channels)
    if not names:
        raise InputError(
            "The recording has no good EEG, MEG or other brain channels. "
            "Check info['bads'] and the channel types, or pass recording.get_data().T."
        )
    return Observed(
        _as_matrix(eeg.rows_of(recording, names)),
        names,
        eeg.usable_rows(recording),
        eeg.run_starts(recording),
        eeg.sub_info(recording.info, names).get_channel_types(),
        spatial_filters(recording),
    )


def as_observed(data: Data, channels: Sequence[str] | None = None) -> Observed:
    """Read an array, a DataFrame or an MNE recording; of the last, only `channels` if given."""
    if isinstance(data, Observed):
        return data
    data = gathered(data)
    if eeg.is_mne(data):
        observed = _from_mne(data, channels)
    else:
        named = hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns)
        observed = Observed(_as_matrix(data), list(data.columns) if named else None)

    def place(row: int, column: int) -> str:
        if isinstance(data, pd.DataFrame):
            return f"row {data.index[row]}, column {data.columns.tolist()[column]!r}"
        return f"row {row}, column {observed.names[column] if observed.names else column!r}"

    check_finite(observed.values, place, observed.usable)
    return observed


def check_shape(rows: int, channels: int, transpose: str = "pass X.T") -> None:
    """Refuse a shape that no separation could use. `transpose` says how to flip the data."""
    if rows <= channels:
        flipped = (
            f"The data look transposed: rows must be samples and columns channels, so {transpose}."
            if channels >= 2 * rows > 2
            else "Record more samples, or use fewer channels."
        )
        raise InputError(
            f"Too few rows: {counted(rows, 'sample')} of {counted(channels, 'channel')}, where at "
            f"least {channels + 1:,} are needed. {flipped}"
        )
    if channels > MAX_CHANNELS:
        raise InputError(
            f"There are {channels:,} channels and the limit is {MAX_CHANNELS:,}. "
            "Choose fewer, or reduce them with PCA first."
        )


def warn_if_short(rows: int, sources: int) -> None:
    """An unmixing has sources² entries, and each needs several rows."""
    advised = max(5 * sources**2, 50)
    if rows < advised and sources > 1:
        warn(
            f"{counted(rows, 'row')} are too few to trust {counted(sources, 'component')}; at "
            f"least {advised:,} are advised. Record more samples, or fit fewer components."
        )


def as_sequence(given: Any) -> list[Any]:
    """One item or several, as a list. Text is one item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def check_count(name: str, value: Any, least: int = 1, most: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} is {value!r}; it must be a whole number of at least {least}.")
    if int(value) > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}. Ask for no more.")
    return int(value)


def check_positive(name: str, value: Any, or_zero: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not (0 < value < np.inf or (or_zero and value == 0)):
        least = "of at least 0" if or_zero else "above 0"
        raise InputError(f"{name} is {value!r}; it must be a finite number {least}.")
    return float(value)


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} is {value!r}; the choices are {listing(map(repr, choices))}.")
    return str(value)


def check_components(chosen: Any, count: int) -> list[int]:
    """One or several component numbers, as a sorted list without repeats."""
    picks = as_sequence(chosen)
    wrong = [
        k
        for k in picks
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 0 <= int(k) < count
    ]
    if wrong:
        raise InputError(
            f"There is no component {listing(wrong)}: the model's are numbered 0 to {count - 1}."
        )
    return sorted(set(map(int, picks)))


def generator(random_state: RandomState) -> Generator:
    """A generator from None, a seed, a `Generator` or a `RandomState`."""
    if isinstance(random_state, np.random.RandomState):
        return default_rng(random_state.randint(2**31, size=4))
    if random_state is None or isinstance(random_state, Generator):
        return default_rng(random_state)
    return default_rng(check_count("random_state", random_state, least=0))


# How people and programs write that a value is missing.


_MARK = re.compile(
    r"""
      | n/?a | n\.a\.? | nat | null | none | missing | [-+]?nan   # blank; R, pandas, SQL, Julia
      | <(?:na|missing|undefined)> | \\n                          # pandas, MATLAB, MySQL
      | \.[a-z_]? | \.\.\.?                                       # Stata, SAS, the World Bank
      | \#n/a | \#null!                                           # Excel, SPSS
      | -?1\.\#(?:ind|qnan)0* | -?nan\(ind\)                      # C on Windows
      | -{1,3} | [–—?*•:]                                         # Weka, Minitab, JMP, Eurostat
    """,
    re.IGNORECASE | re.VERBOSE,
)
_NINES = re.compile(r"-9|-?99+(?:\.9+)?")
_ROUND = re.compile(r"-[1-9]00+")
# With fewer different values, a column may be a list of settings such as -100, 0 and 1.
_FEWEST_LEVELS = 20


def is_missing(cell: str) -> bool:
    """Whether the text is blank, or a mark for a missing value such as NA or Stata's `.a`."""
    return _MARK.fullmatch(cell) is not None


def missing_code(values: Array) -> float | None:
    """The number, such as -999, that stands for a missing value in a column, if one does.

    A code is the column's lowest or highest value, and is either further from the others than they
    are from one another, or is the only negative value. It is spelled with nines, or is a round
    number such as -200. It must also be repeated, unless it is far off and has three nines or more.
    """
    known = values[np.isfinite(values)]
    for code in (known.min(), known.max()) if len(known) else ():
        nines = _NINES.fullmatch(f"{code:.10g}")
        if not (nines or _ROUND.fullmatch(f"{code:.10g}")):
            continue
        others = np.unique(known[known != code])
        repeated = np.count_nonzero(known == code) >= 3
        if len(others) < (2 if nines else _FEWEST_LEVELS) or len(known) < _FEWEST_LEVELS:
            continue
        far = np.abs(others - code).min() > np.ptp(others)
        only_negative = code < 0 <= others[0]
        if (repeated and (far or only_negative)) or (far and nines and abs(code) >= 999):
            return float(code)
    return None
