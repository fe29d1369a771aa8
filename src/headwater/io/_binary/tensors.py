"""Safetensors files. Only the tensor that is used is read, so the file may be a whole model."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headwater.core.arrays import Array
from headwater.core.storage.scratch import by_rows

_TYPES = {"BF16": "<u2", "BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind, sizes in (("f", (2, 4, 8)), ("i", (1, 2, 4, 8)), ("u", (1, 2, 4, 8)))
    for size in sizes
}


@dataclass(frozen=True)
class Tensor:
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return np.dtype("<f4" if self.kind == "BF16" else _TYPES[self.kind])

    def read(self) -> Array:
        if not self.size:
            return np.zeros(self.shape, self.dtype)
        rows = self.shape[0] if self.shape else 1
        held: Array = np.memmap(
            self.path, _TYPES[self.kind], "r", self.offset, (rows, self.size // rows)
        )
        if self.kind == "BF16":  # the upper half of a float32
            held = by_rows(lambda block: (block.astype("<u4") << 16).view("<f4"), held)
        return held.reshape(self.shape)


def tensors_in(path: Path) -> dict[str, Tensor | None]:
    """By name; None for a type that NumPy cannot hold."""
    import safetensors

    # The library checks the header against the file, but gives NumPy no bfloat16.
    with safetensors.safe_open(path, "np") as checked, path.open("rb") as handle:
        names, length = checked.keys(), int.from_bytes(handle.read(8), "little")
        header = json.loads(handle.read(length))

    def tensor(entry: dict[str, Any]) -> Tensor | None:
        start = 8 + length + entry["data_offsets"][0]
        known = entry["dtype"] in _TYPES
        return Tensor(path, entry["dtype"], tuple(entry["shape"]), start) if known else None

    return {name: tensor(header[name]) for name in sorted(names)}
