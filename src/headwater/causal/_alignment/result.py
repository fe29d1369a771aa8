"""What `align` returns."""

import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from headwater.core.arrays import Array


@dataclass(frozen=True)
class Interchange:
    """A swap on which the network and the macro model part.

    Attributes
    ----------
    base : int
        The row of `inputs` that is run.
    sources : dict
        For each variable that is swapped, the row that it is taken from. If there is none, the
        network is wrong on `base` as it is.
    expected, found : int
        The class that the macro model gives, and the network's.
    """

    base: int
    sources: dict[str, int]
    expected: int
    found: int

    @property
    def source(self) -> int:
        """The first of `sources`, or else `base`."""
        return next(iter(self.sources.values()), self.base)

    def __str__(self) -> str:
        taken = " and ".join(f"{key} from row {row}" for key, row in self.sources.items())
        return (
            f"Row {self.base}, with {taken or 'nothing swapped'}, should give class "
            f"{self.expected} and gives {self.found}."
        )


@dataclass(frozen=True, eq=False)
class Alignment:
    """The result of `align`. Print it for the verdict in words.

    Attributes
    ----------
    verdict : "exact", "supported", "ambiguous" or "not exact"
    reason : str
    accuracy : float
        The share of right answers among held-out swaps that change the macro model's answer.
    interval : tuple of float
        Its 95% interval. It allows for swaps that share an input.
    unchanged : float
        The same share among swaps that should leave the answer as it was.
    plain : float
        The share of inputs on which the network and the macro model agree without a swap.
    baseline : float
        The best of `controls`.
    controls : dict
        `accuracy` for a "random subspace", and for the same search on an "untrained network".
    basis : array of shape (width, dimensions)
        Orthonormal columns; with several variables, each one's in turn.
    layer : str
    variables : tuple of str
    dimensions : tuple of int
        For each variable.
    witness : Interchange or None
        A swap that fails, if one was seen.
    sweep : dict
        For each layer and size tried, the accuracy on the validation swaps that chose among them.
    swaps : int
        How many swaps `accuracy` is of.
    notes : tuple of str
        The warnings that were given.
    """

    verdict: Literal["exact", "supported", "ambiguous", "not exact"]
    reason: str
    accuracy: float
    interval: tuple[float, float]
    unchanged: float
    plain: float
    baseline: float
    controls: dict[str, float]
    basis: Array = field(repr=False)
    layer: str
    variables: tuple[str, ...]
    dimensions: tuple[int, ...]
    witness: Interchange | None
    sweep: dict[tuple[str, int], float] = field(repr=False)
    swaps: int
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """The result, ready for JSON.

        Returns
        -------
        dict
        """
        sweep = [{"layer": a, "dimensions": b, "accuracy": x} for (a, b), x in self.sweep.items()]
        return asdict(self) | {"basis": self.basis.tolist(), "sweep": sweep}

    def __str__(self) -> str:
        low, high = self.interval
        figures = {
            "swaps that change the answer": f"{self.accuracy:.3f}  ({low:.3f} to {high:.3f})",
            **{
                f"  with {'an' if k[0] == 'u' else 'a'} {k}": f"{x:.3f}"
                for k, x in self.controls.items()
            },
            "swaps that keep it": f"{self.unchanged:.3f}",
            "inputs without a swap": f"{self.plain:.3f}",
        }
        sizes = f"{' + '.join(map(str, self.dimensions))} of {len(self.basis):,} dimensions"
        table = [f"Accuracy at {self.layer!r}, in {sizes}:"]
        table += [f"  {title:30}{figure}" for title, figure in figures.items()]
        lead = textwrap.fill(f"{self.verdict.capitalize()}. {self.reason}", 96)
        rest = [*([str(self.witness)] if self.witness else []), *self.notes]
        return "\n\n".join([lead, "\n".join(table), *(textwrap.fill(line, 96) for line in rest)])
