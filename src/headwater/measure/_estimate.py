"""An estimate with its evidence, and how it is written down."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TypeVar

from headwater.core.errors import listing, warn
from headwater.core.result import Notes, Plain, Result, Section, plain


def _json_ready(value: object) -> object:
    """As `plain`, but the measures' JSON is documented to hold null for infinity."""
    if isinstance(value, tuple):
        return [_json_ready(item) for item in value]
    return None if isinstance(value, float) and math.isinf(value) else plain(value)


def rounded(number: float, error: float) -> str:
    """The number, down to the second digit of its error."""
    if not math.isfinite(number):
        return str(number)
    if error < 1e-12 * abs(number):  # no error but rounding
        error = 0.0
    if not 0 < error < math.inf or abs(number) >= 1e6 or 0 < max(abs(number), error) < 1e-5:
        return f"{number:.4g}"
    places = min(max(1 - math.floor(math.log10(error)), 0), 6)
    return f"{round(number, places) + 0.0:.{places}f}"


class Noted(Result):
    """A result of one line, with notes on what limits it."""

    notes: Notes

    def sections(self) -> list[Section]:
        return [Section("", points=self.notes)]

    def to_dict(self) -> Plain:
        """Ready for JSON, with null for infinity.

        Returns
        -------
        dict
        """
        shown = [field.name for field in fields(self) if field.repr]  # type: ignore[arg-type]
        names = ["summary", *self._DERIVED, *shown]
        return {name: _json_ready(getattr(self, name)) for name in names}


@dataclass(frozen=True)
class Estimate(Noted):
    """A measured quantity. Logarithms are natural.

    Attributes
    ----------
    quantity : str
        Its name.
    value : float
        The estimate for the mixture at hand. With finitely many components it is biased for
        the population that they were drawn from.
    monte_carlo_stderr, data_stderr : float
        Its standard errors from drawing points, and from having a sample of the data.
    interval : (float, float)
        95% limits for the population's value, with the bias included. When they are far apart,
        trust them and not `value`.
    n_samples : int
        How many points were drawn from each part of the proposal.
    notes : tuple of str
        What limits the estimate, in words.
    dimensions : tuple of Estimate
        For a sum or count over dimensions, an estimate for each.
    log_value, log_interval : optional
        For χ², the logarithms of `value` and `interval`, which are finite when those overflow.
    log_gap : float, optional
        For Hellinger and α, the logarithm of what `value` lacks of its maximum.
    """

    quantity: str
    value: float
    interval: tuple[float, float]
    monte_carlo_stderr: float = 0.0
    data_stderr: float = 0.0
    n_samples: int = 0
    notes: Notes = ()
    dimensions: tuple["Estimate", ...] = ()
    log_value: float | None = None
    log_interval: tuple[float, float] | None = None
    log_gap: float | None = None

    _DERIVED = ("stderr",)

    @property
    def stderr(self) -> float:
        """The standard error: `monte_carlo_stderr` and `data_stderr` together."""
        return math.hypot(self.monte_carlo_stderr, self.data_stderr)

    def __float__(self) -> float:
        return self.value

    @property
    def cells(self) -> tuple[str, str, str]:
        """The value, standard error and interval as text, to the digits that mean something."""
        if self.log_value and self.log_interval and 100 < self.log_value < math.inf:
            low, high = (
                f"exp({log:.1f})" if 100 < log < math.inf else f"{plain:.3g}"
                for plain, log in zip(self.interval, self.log_interval, strict=True)
            )
            return f"exp({self.log_value:.1f})", "-", f"{low} to {high}"
        stderr = self.stderr if self.stderr > 1e-12 * abs(self.value) else 0.0
        value, error, low, high = (rounded(x, stderr) for x in (self.value, stderr, *self.interval))
        if self.log_gap is not None and -math.inf < self.log_gap < -10:
            top = f"{self.value + math.exp(self.log_gap):.4g}"
            return f"{top} - exp({self.log_gap:.2f})", "-", f"{self.interval[0]:.4g} to {top}"
        return value, error, f"{low} to {high}"

    @property
    def summary(self) -> str:
        """The value, its standard error and its interval, in one line."""
        value, error, interval = self.cells
        if error not in ("-", "0"):
            value += f" ± {error}"
        return f"{self.quantity}: {value}, 95% interval {interval}"


def estimate_sections(estimates: Sequence[Estimate], text: str = "") -> list[Section]:
    """A table of estimates, and then each of their notes once."""
    rows = [(estimate.quantity, *estimate.cells) for estimate in estimates]
    about = defaultdict(list)
    for estimate in estimates:
        for note in estimate.notes:
            about[note].append(estimate.quantity)
    notes = [f"{note} (This concerns {listing(names)}.)" for note, names in about.items()]
    table = [("quantity", "value", "standard error", "95% interval"), *rows]
    return [Section("Estimates", text, table, points=notes)]


E = TypeVar("E", bound=Estimate)


def with_warnings(estimate: E) -> E:
    """Warn of each note, for the caller who reads nothing but the value."""
    for note in estimate.notes:
        warn(f"{estimate.quantity}: {note}")
    return estimate
