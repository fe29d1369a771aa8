"""`hw.causal.align` and its result. PyTorch is imported only once it is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from numpy.random import Generator
from numpy.typing import ArrayLike

from headwater.causal._alignment.interchanges import Algorithm, Classes, Columns
from headwater.causal._scm.sem import SEM
from headwater.core.arrays import Array
from headwater.core.errors import InputError, listing, warn
from headwater.core.pytorch import evaluating
from headwater.core.result import Notes, Plain, Result, Section
from headwater.core.validation import as_sequence, check_count, generator

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.nn import Module

Dimensions = int | Sequence[int] | Mapping[str, int]
AlignmentVerdict = Literal["exact", "supported", "ambiguous", "not exact"]


@dataclass(frozen=True)
class Interchange:
    """A swap on which the network and the macro model disagree.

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
        taken = listing(f"{key} from row {row}" for key, row in self.sources.items())
        return (
            f"Row {self.base}, with {taken or 'nothing swapped'}, should give class "
            f"{self.expected} and gives {self.found}."
        )


@dataclass(frozen=True, eq=False)
class Alignment(Result):
    """The result of `align`.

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

    verdict: AlignmentVerdict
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
    notes: Notes

    @property
    def summary(self) -> str:
        """The verdict on the variables, and its reason."""
        return f"{self.verdict.capitalize()} for {listing(self.variables)}. {self.reason}"

    @property
    def accuracies(self) -> dict[str, float]:
        """`accuracy`, the controls, `unchanged` and `plain`, each under its description."""
        return {
            "swaps that change the answer": self.accuracy,
            **{f"control: {title}": share for title, share in self.controls.items()},
            "swaps that keep it": self.unchanged,
            "inputs without a swap": self.plain,
        }

    def sections(self) -> list[Section]:
        def draw(figure: "Figure") -> None:
            from headwater import plot

            plot.alignment(self, figure=figure)

        text = (
            f"At {self.layer!r}, in {sum(self.dimensions)} of {len(self.basis):,} dimensions. The "
            f"first has a 95% interval of {self.interval[0]:.3f} to {self.interval[1]:.3f}."
        )
        rows = [(title, f"{share:.3f}") for title, share in self.accuracies.items()]
        remarks = [str(remark) for remark in (self.witness, *self.notes) if remark]
        return [Section("Accuracies", text, [("on", "accuracy"), *rows], draw, remarks)]

    def to_dict(self) -> Plain:
        sweep = [{"layer": a, "dimensions": b, "accuracy": x} for (a, b), x in self.sweep.items()]
        return super().to_dict() | {"sweep": sweep}


def align(
    network: "Module",
    inputs: ArrayLike | Columns,
    macro: SEM,
    values: Columns,
    *,
    layer: str | Sequence[str],
    variable: str | Sequence[str],
    output: str,
    dimensions: Dimensions = 1,
    position: ArrayLike | None = None,
    classes: Classes = None,
    basis: ArrayLike | None = None,
    steps: int = 1000,
    random_state: int | Generator = 0,
) -> Alignment:
    """Find or test the subspace of a network's layer that plays the part of a macro variable.

    An interchange intervention, or swap, runs one input with the variable's value from another.
    The network implements the macro model if swapping the subspace has the same effect on its
    answer (Geiger et al., 2024). The network runs in eval mode, and is left as it was.

    Parameters
    ----------
    network : torch.nn.Module
        It returns logits of shape (inputs, classes), one logit for two classes, or (inputs,
        tokens, classes), of which the last token's count. They may be under the key "logits".
    inputs : array or tensor of shape (inputs, ...), or mapping of such
        A mapping, such as a tokenizer's result, is passed by keyword.
    macro : SEM
        The algorithm. Given its root variables it must be deterministic.
    values : DataFrame
        The root variables for each input.
    layer : str or sequence of str
        The name of a submodule, whose output is searched; or several to sweep over.
    variable : str or sequence of str
        Several get orthogonal subspaces, and are swapped alone and together.
    output : str
        The macro variable that the network's arg-max should equal.
    dimensions : int, sequence of int or mapping
        The size of each variable's subspace; several sizes to sweep over; or a size for each
        variable's name.
    position : int or array of shape (inputs,), optional
        The token, for a layer of shape (inputs, tokens, features) or (tokens, inputs, features).
        By default the layer's whole output is one vector.
    classes : sequence or mapping, optional
        The network's output for each value of `output`, such as token numbers. The arg-max is then
        among those alone.
    basis : array of shape (width, dimensions), optional
        A subspace to test, in place of a search; with several variables, each one's in turn.
    steps : int
        The most gradient steps of one search.
    random_state : int or Generator

    Returns
    -------
    Alignment
    """
    try:
        import torch
    except ImportError:
        raise InputError('align needs PyTorch. Install the extra "torch".') from None
    from headwater.causal._alignment.experiment import Experiment
    from headwater.causal._alignment.patching import read_inputs

    if not isinstance(network, torch.nn.Module):
        raise InputError(f"network must be a torch.nn.Module, not a {type(network).__name__}.")
    with torch.inference_mode(False), evaluating(network), torch.enable_grad():
        tensors = read_inputs(network, inputs)
        count = len(next(iter(tensors.values())))
        algorithm = Algorithm(macro, values, as_sequence(variable), output, count)
        experiment = Experiment(algorithm, check_count("steps", steps), generator(random_state))
        experiment.load(network, tensors, position, classes)
        result = experiment.run(as_sequence(layer), dimensions, basis)
    for note in result.notes:
        warn(note)
    return result
