"""What `check` returns."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from textwrap import shorten
from typing import TYPE_CHECKING, Literal

from headwater.causal._scm.transformation import Transformation
from headwater.core.errors import listing
from headwater.core.result import Notes, Plain, Result, Section, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOTIONS = {
    "uniform": "a uniform transformation",
    "abstraction": "a τ-abstraction",
    "strong": "a strong abstraction",
    "constructive": "a constructive abstraction",
}
_MOST_PRINTED = 20  # entries of ω
_MOST_CHARACTERS = 200  # in a cell

CheckVerdict = Literal["exact", "not exact", "undecided"]


@dataclass(frozen=True)
class Witness:
    """What breaks a transformation.

    `kind` is "distribution" (an intervention under which the models differ), "unreached" (a macro
    intervention that stands for nothing) or "order" (interventions whose order is lost).
    """

    kind: Literal["distribution", "unreached", "order"]
    micro: tuple[str, ...]
    macro: tuple[str, ...]
    micro_distribution: str = ""
    macro_distribution: str = ""


@dataclass(frozen=True)
class Deviation:
    """How far the macro model is off under one micro intervention, at its best image."""

    micro: str
    macro: str
    error: float


def _cells(pairs: dict[str, str]) -> list[list[str]]:
    return [[shorten(text, _MOST_CHARACTERS) for text in pair] for pair in pairs.items()]


@dataclass(frozen=True)
class Check(Result):
    """The result of `check`.

    Attributes
    ----------
    verdict : "exact", "not exact" or "undecided"
    reason : str
    method : "algebra", "exact inference", "symbolic algebra" or "sampling"
    witness : Witness or None
        What breaks a pair that is not exact.
    omega
        The map that was verified or found; unless the verdict is "exact", the best one tried.
    tolerance
        The relative difference below which a proof takes two numbers to be equal.
    bound
        After sampling, how large an unseen difference could be, as a Kolmogorov distance.
    errors, metric, holds_on
        For a pair that is not exact: the error under each intervention, its unit, and a largest
        set of micro interventions on which the macro model does hold.
    max_error : float or None
        As given to `check`.
    within : bool or None
        True if `omega` is onto, keeps the order, and has an error of at most `max_error` under
        every allowed intervention. False if the error of the best map tried is surely above it.
        None if neither was shown, or no `max_error` was given.
    error_range : tuple of float, or None
        With `max_error`, what the largest error is surely at least and at most.
    uniform
        For an exact pair, whether it stays so under any distribution of the micro noise; None if
        that is unknown.
    notions : dict
        Which of Beckers and Halpern's stronger notions hold.
    notes : tuple of str
    """

    verdict: CheckVerdict
    reason: str
    method: str
    tolerance: float
    _problem: Transformation = field(repr=False, compare=False)
    omega: dict[str, str] = field(default_factory=dict)
    witness: Witness | None = None
    bound: float | None = None
    errors: tuple[Deviation, ...] = ()
    metric: str | None = None
    holds_on: tuple[str, ...] = ()
    max_error: float | None = None
    within: bool | None = None
    error_range: tuple[float, float] | None = None
    uniform: bool | None = None
    notes: Notes = ()
    _approximation: str = field(default="", repr=False)  # `within`, in words
    _stronger: Callable[[], list[bool | None]] = field(default=list, repr=False, compare=False)

    @cached_property
    def notions(self) -> dict[str, bool | None]:
        """For "uniform", "abstraction", "strong" and "constructive": True, False or None.

        Each implies the one before. None means unknown. It is worked out when first asked for.
        """
        if self.uniform is False or self.verdict == "not exact":
            return dict.fromkeys(_NOTIONS, False)
        known = [self.uniform, *self._stronger()]
        rest = dict.fromkeys(_NOTIONS, False if False in known else None)
        return rest | dict(zip(_NOTIONS, known, strict=False))

    @property
    def worst(self) -> Deviation | None:
        """The largest of `errors`."""
        return max(self.errors, key=lambda deviation: deviation.error, default=None)

    @property
    def summary(self) -> str:
        """The verdict, whether the error is within `max_error`, and the reason."""
        return " ".join(
            filter(None, [f"{self.verdict.capitalize()}.", self._approximation, self.reason])
        )

    def _remarks(self) -> Iterator[str]:
        witness = self.witness
        if witness and witness.micro_distribution:
            yield f"Micro model through τ, {witness.micro[0]}: {witness.micro_distribution}."
            yield f"Macro model, {witness.macro[0]}: {witness.macro_distribution}."
        worst = self.worst
        if worst and worst.error:
            size = f"is {worst.error:.3g}" if math.isfinite(worst.error) else "has no bound"
            yield f"The largest error ({self.metric}) {size}, under {worst.micro}."
        if self.holds_on:
            verb = "was not refuted" if self.method == "sampling" else "does hold"
            yield f"The macro model {verb} on {listing(self.holds_on)}."
        if self.verdict == "exact" and self.uniform is not False:
            # Each notion implies the one before, so the boundaries say it all.
            clauses = []
            for state, verb in ((True, "is"), (None, "is not known to be"), (False, "is not")):
                if names := [_NOTIONS[key] for key in _NOTIONS if self.notions[key] is state]:
                    clauses.append(f"it {verb} {names[-1 if state else 0]}")
            yield f"In Beckers and Halpern's terms, {'; '.join(clauses)}."
        yield from self.notes

    def _draw_orders(self, figure: "Figure") -> None:
        from headwater import plot

        plot.interventions(self._problem, self, figure=figure)

    def sections(self) -> list[Section]:
        omega = _cells(self.omega)
        if omega[_MOST_PRINTED:]:
            omega[_MOST_PRINTED:] = [[f"and {len(omega) - _MOST_PRINTED:,} more", ""]]
        ranked = sorted(self.errors, key=lambda deviation: -deviation.error)
        errors = [(x.micro, x.macro, f"{x.error:.3g}") for x in ranked]
        return [
            Section("", points=list(self._remarks())),
            Section(
                "The models, and τ",
                "Dotted blue arrows lead from micro variables to the macro variables that they "
                "make up. Dashed grey links mark shared noise.",
                [("macro variable", "is"), *_cells(self._problem.tau)],
                self._problem._draw,
                html_only=True,
            ),
            Section(
                "The interventions, and ω",
                "A solid arrow leads to an intervention that extends another. Dotted arrows are ω, "
                "or the best match for each intervention tried. Red marks what breaks the pair.",
                [("micro", "macro", f"error: {self.metric}"), *errors],
                self._draw_orders,
                html_only=True,
            ),
            Section(
                "",
                table=[("micro intervention", "ω of it"), *omega],
                html_only=not (self.within or self.verdict == "exact"),
            ),
        ]

    def to_dict(self) -> Plain:
        """The summary and the attributes, ready for JSON. An error that has no bound is None.

        Returns
        -------
        dict
        """
        data = super().to_dict() | {"worst": plain(self.worst), "notions": self.notions}
        for entry in (data["worst"], *data["errors"]):
            if entry and entry["error"] == "inf":
                entry["error"] = None
        return data
