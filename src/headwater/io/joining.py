"""Join several files into one recording, as runs in time or as channels side by side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from headwater.core.arrays import Array, blocks_of, extremes
from headwater.core.errors import InputError, listing
from headwater.core.labels import check_same_rows
from headwater.core.missing import is_missing
from headwater.core.storage.scratch import Spool, by_rows
from headwater.io._clock import clock_values
from headwater.io.columns import row_names
from headwater.io.recording import Recording, Role


def _cells(part: Recording, column: int) -> Array:
    if column in part.text:
        return part.text[column]
    return part.data[:, column].astype(str).astype(object)


def _in_order_of(first: Recording, part: Recording) -> list[int]:
    """Where each of the first file's columns is in this one."""
    if sorted(part.names) != sorted(first.names):
        odd = sorted(set(part.names) ^ set(first.names))
        raise InputError(
            f"Runs need the same columns, but only one of {first.paths[0]} and {part.paths[0]} has "
            f"{listing(map(repr, odd))}. Give the files the same columns and names."
        )
    return [part.names.index(name) for name in first.names]


def _as_runs(parts: Sequence[Recording]) -> Recording:
    first = parts[0]
    orders = [_in_order_of(first, part) for part in parts]
    if first.kind == "eeg":
        from headwater.io._eeg.reading import join_eeg

        return join_eeg(parts)
    pairs = list(zip(parts, orders, strict=True))
    roles: list[Role] = []
    changing = [np.subtract(*extremes(part.data)) != 0 for part in parts]
    for k in range(len(first.names)):
        # A trigger that never fires in one run looks like a dead signal there.
        varying = [
            part.roles[order[k]]
            for (part, order), changes in zip(pairs, changing, strict=True)
            if changes[order[k]]
        ] or [first.roles[k]]
        roles.append("signal" if "signal" in varying else varying[0])
    for part, order in pairs:  # checked here, where a bad cell's own file and line are known
        part.values([order[k] for k, role in enumerate(roles) if role == "signal"])
    worded = {k for part, order in pairs for k, at in enumerate(order) if at in part.text}
    tables = [part.data for part in parts]
    offsets = accumulate(map(len, tables), initial=0)

    def cells(columns: Sequence[int]) -> list[Array]:
        each = [part.as_written([order[k] for k in columns]) for part, order in pairs]
        return [np.concatenate(runs) for runs in zip(*each, strict=True)]

    whole = Spool((sum(map(len, tables)), len(roles)), np.result_type(*tables))
    return replace(
        first,
        data=whole.fill(rows[:, order] for part, order in pairs for rows in blocks_of(part.data)),
        roles=tuple(roles),
        text={k: np.concatenate([_cells(part, order[k]) for part, order in pairs]) for k in worded},
        lines=None,
        starts=tuple(at + k for part, at in zip(parts, offsets, strict=False) for k in part.starts),
        doubts={k: doubt for k, doubt in first.doubts.items() if roles[k] == first.roles[k]},
        cells=cells,
    )


def _check_aligned(parts: Sequence[Recording], what: str = "Channels") -> None:
    if len({len(part.data) for part in parts}) > 1:
        lengths = listing(f"{part.paths[0].name} has {len(part.data):,}" for part in parts)
        raise InputError(
            f"{what} need the same number of samples, but {lengths}. Trim them to the stretch "
            "that they share"
            + (", or add rows of NaN where one is missing." if what == "Views" else ".")
        )
    check_same_rows([(part.paths[0].name, (row_names(part) or ("", []))[1]) for part in parts])
    clocks = [
        (part, clock_values(part.data[:, k], part.text.get(k)))
        for part in parts
        for k in part.having("time")[:1]
    ]
    for part, clock in clocks[1:]:
        step = np.median(np.abs(np.diff(np.nan_to_num(clock), append=0)))
        if (np.abs(clock - clocks[0][1]) > step / 2).any():
            raise InputError(
                f"The time columns of {clocks[0][0].paths[0]} and {part.paths[0]} differ, so their "
                "rows are not simultaneous. Align them, or remove the time columns."
            )


def _as_channels(parts: Sequence[Recording]) -> Recording:
    if parts[0].kind == "eeg":
        raise InputError("EEG files can be joined as runs only. Merge their channels in MNE first.")
    _check_aligned(parts)
    for part in parts:
        part.values(part.having("signal"))
    stems = [part.paths[0].stem for part in parts]
    if len(set(stems)) < len(stems):
        stems = [f"{stem} (file {k})" for k, stem in enumerate(stems)]
    named = all(part.named or part.kind == "audio" for part in parts)
    names = [name for part in parts for name in part.names]
    owners = [(stem, part) for stem, part in zip(stems, parts, strict=True) for _ in part.names]
    for k, (name, (stem, part)) in enumerate(zip(list(names), owners, strict=True)):
        if not part.named or sum(name in other.names for other in parts) > 1:
            names[k] = stem if len(part.names) == 1 else f"{stem}: {name}"
    places = [(part, k) for part in parts for k in range(len(part.names))]

    def cells(columns: Sequence[int]) -> list[Array]:
        return [places[at][0].as_written([places[at][1]])[0] for at in columns]

    return replace(
        parts[0],
        data=by_rows(lambda *blocks: np.hstack(blocks), *(part.data for part in parts)),
        names=tuple(names),
        roles=tuple(role for part in parts for role in part.roles),
        named=named,
        missing_codes={},
        text={at: part.text[k] for at, (part, k) in enumerate(places) if k in part.text},
        starts=tuple(sorted({start for part in parts for start in part.starts})),
        doubts={at: part.doubts[k] for at, (part, k) in enumerate(places) if k in part.doubts},
        heading=(),
        cells=cells,
    )


def _timekeeper(parts: Sequence[Recording]) -> Recording:
    """The first part with a sampling rate, which the others must share."""
    timed = [(part, part.rate) for part in parts if part.rate is not None]
    if any(abs(rate / timed[0][1] - 1) > 1e-3 for _, rate in timed):
        rates = listing(f"{part.paths[0].name} has {rate:g} Hz" for part, rate in timed)
        raise InputError(f"The sampling rates differ: {rates}. Resample them to one rate.")
    return timed[0][0] if timed else parts[0]


def with_gaps(part: Recording) -> Recording:
    """Mark the rows in which every signal is blank as ones that this view is missing from."""
    signals = part.having("signal")
    missing = (np.isnan(rows[:, signals]).sum(axis=1) for rows in blocks_of(part.data))
    blank = np.concatenate([count == max(len(signals), 1) for count in missing])
    for k in set(signals) & set(part.text):
        blank[blank] = [is_missing(cell) for cell in part.text[k][blank]]
    if not blank.any():
        return part
    return replace(part, usable=~blank if part.usable is None else part.usable & ~blank)


def as_views(parts: Sequence[Recording]) -> list[Recording]:
    """The recordings with one rate and their gaps marked, if their rows are simultaneous."""
    if len(parts) < 2:
        raise InputError("--as views needs two or more files, one for each view.")
    _check_aligned(parts, "Views")
    clock = _timekeeper(parts)
    return [replace(with_gaps(p), rate=clock.rate, rate_source=clock.rate_source) for p in parts]


def join(parts: Sequence[Recording], how: str | None) -> Recording:
    """One recording of these, as "runs" or "channels"; mono audio is channels unless told."""
    notes = [note for part in parts for note in part.notes]
    if len({part.kind for part in parts}) > 1:
        kinds = listing(f"{part.paths[0].name} ({part.kind})" for part in parts)
        raise InputError(
            f"Files of different kinds cannot be joined: {kinds}. Convert them to one."
        )
    if how is None and all(part.kind == "audio" and len(part.names) == 1 for part in parts):
        how = "channels"
    if how is None:
        raise InputError(
            f"There are {len(parts)} files, so say how they belong together: --as runs if they are "
            "the same channels recorded one after another; --as channels if they are different "
            "channels of one mixture, recorded at the same time; or --as views if each is a "
            "device or subject that sees the same sources through its own noise and mixing."
        )
    clock = _timekeeper(parts)
    return replace(
        _as_runs(parts) if how == "runs" else _as_channels(parts),
        paths=tuple(part.paths[0] for part in parts),
        runs=(0, *accumulate(len(part.data) for part in parts[:-1])) if how == "runs" else (0,),
        origins=tuple(origin for part in parts for origin in part.origins),
        rate=clock.rate,
        rate_source=clock.rate_source,
        notes=(*dict.fromkeys(notes), f"Joined {len(parts)} files as {how}."),
    )
