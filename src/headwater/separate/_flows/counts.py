"""Sparse counts from many cells, such as spikes: an encoder of a window of rows, and a decoder.

One row of such counts says almost nothing, and no invertible map leads from it to the sources. So
the cells are smoothed over time, and encoded by `nets.reduction.SplitCells`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator, default_rng
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

from headwater.core.arrays import Array, Arrays
from headwater.core.errors import InputError
from headwater.core.validation import Observed
from headwater.separate.conditions import Conditions
from headwater.separate.contract import State
from headwater.separate.runs import stretches
from headwater.separate.selection import Effort, Gain

if TYPE_CHECKING:
    from headwater.nets.algebra import Params
    from headwater.nets.coders import Dense

USUAL_COMPONENTS = 3
_MOST_VALUES = 2**25  # that are trained on
_PARTNERS = 8  # drawn for each row
_NEAR = 0.1  # how far a partner's covariates lie from the row's own, in standard deviations
# The windows and lags to choose among, in rows. With bins of 25 ms they reach from one bin to
# several seconds.
_TIME_SCALES = ((1, 1), (37, 3), (73, 6), (145, 12), (145, 30))
# A longer time scale gives smoother sources, and is taken if it predicts unseen cells within this
# many nats an event of the best. Chosen on two rats' place cells.
_TOLERANCE = 0.04

# For the rows to train on and a lag: each row's partners, (rows, _PARTNERS).
Pairing = Callable[[Array, int], Array]


def _smoothed(run: Array, window: int, width: int = 1) -> Array:
    """By a Gaussian. At a `width` of 3 it fills the window, out to three standard deviations."""
    deviation = width * (window - 1) / 18
    return gaussian_filter(run.clip(0).astype(np.float32), (deviation, 0), truncate=3)


def _features(run: Array, window: int) -> Array:
    """Square roots, which even out Poisson noise, of the counts at two widths."""
    return np.sqrt(np.hstack([width * _smoothed(run, window, width) for width in (1, 3)]))


@dataclass(frozen=True)
class CountEncoder:
    """It takes the place of a `Frame`, for consecutive rows."""

    window: int  # in rows, centred on the one encoded
    latent: int
    centre: Array  # of the features
    scale: Array
    events: Array  # the mean number in a row, over all cells
    params: "Params" = None

    @property
    def coder(self) -> "Dense":
        """Its sizes are part of the model format. The decoder has one output for each cell."""
        from headwater.nets.coders import Dense

        return Dense(len(self.centre), self.latent, 64, 1)

    def blank_params(self, rng: Generator) -> "Params":
        cells = len(self.centre) // 2
        decoder = replace(self.coder, features=cells).init(rng)["decoder"]
        return self.coder.init(rng) | {"decoder": decoder, "log_rates": np.zeros((cells, 1))}

    def standard(self, run: Array) -> Array:
        return (_features(run, self.window) - self.centre) / self.scale

    def _run(self, name: str, **batch: Array) -> Array:
        from headwater.nets import flows, reduction

        return flows.evaluate(getattr(reduction, name), self.coder, self.params, batch).T

    def apply(self, run: Array) -> Array:
        return self._run("ball_codes", x=self.standard(run).T)

    def undo(self, codes: Array) -> Array:
        """Each cell's expected count, when the population fires at its mean rate."""
        return self.events * np.exp(self._run("log_shares", z=codes.T))

    def jacobian(self, codes: Array) -> Array:
        raise InputError("An encoder of counts has no mixing, and so no Jacobian to measure.")

    def gains(self, features: Array, counts: Array) -> Array:
        """For each row: the log-likelihood of which cells fired, less that under fixed rates.

        The even cells are predicted from the odd ones, and the other way round.
        """
        odd = np.arange(counts.shape[1]) % 2 == 1
        total = np.zeros(len(counts))
        for seen in (odd, ~odd):
            codes = self._run("ball_codes", x=(2 * features * np.tile(seen, 2)).T)
            shares = self._run("log_shares", z=codes.T)
            total += (counts * (shares - self.params["log_rates"].T))[:, ~seen].sum(axis=1)
        return total

    def arrays(self, name: str) -> Arrays:
        from headwater.nets.flows import named

        sizes = {"centre": self.centre, "scale": self.scale, "events": self.events}
        return named({name: sizes | self.params})

    @classmethod
    def read(cls, state: State, name: str, cells: int, latent: int, window: int) -> "CountEncoder":
        from headwater.nets.flows import restored

        centre, scale = (state.array(f"{name}.{k}", (2 * cells,)) for k in ("centre", "scale"))
        if not (1 <= window <= 10_000 and (scale > 0).all()):
            raise InputError(
                f"it claims a window of {window} rows, or a scale that is not positive"
            )
        blank = cls(window, latent, centre, scale, state.array(f"{name}.events", ()))
        template = {name: blank.blank_params(default_rng(0))}
        return replace(blank, params=restored(template, state.array)[name])


@dataclass(frozen=True)
class FittedCounts:
    encoder: CountEncoder
    lag: int
    gain: Gain  # on held-out rows
    control: float = 0.0  # the same gain, once the auxiliary variable is shifted in time


def _later_rows(data: Observed, rng: Generator) -> Pairing:
    """Partners that come about a lag later, in the same run."""
    rows = np.arange(len(data.values))
    last = np.append(data.starts, len(rows))[np.searchsorted(data.starts, rows, "right")] - 1
    jitter = rng.uniform(0.5, 1.5, (len(rows), _PARTNERS))
    return lambda _, lag: np.minimum(
        rows[:, None] + (lag * jitter).round().astype(int), last[:, None]
    )


def _similar_rows(given: Conditions, rng: Generator) -> Pairing:
    """Partners among the training rows, with the same label and similar covariates."""
    places = np.column_stack([1e3 * given.label, given.covariates, np.zeros(len(given.label))])
    jittered = places + _NEAR * rng.normal(size=(_PARTNERS, *places.shape))
    places[:, -1] = _NEAR * rng.normal(size=len(places))  # which breaks ties
    return lambda training, _: training[KDTree(places[training]).query(jittered)[1].T]


def fit_counts(
    data: Observed,
    given: Conditions | None,
    latent: int,
    linear: bool,
    known: tuple[int, int] | None,
    effort: Effort,
    rng: Generator,
) -> FittedCounts:
    """Choose the window and the lag on held-out rows, unless they are `known`; then fit all rows.

    A row's partner has a similar auxiliary variable if that is `given`, and otherwise comes later.
    """
    from headwater.nets.reduction import SplitCells
    from headwater.nets.training import Plan, Rows, side_by_side, train

    picks = stretches(len(data.values), _MOST_VALUES // data.values.shape[1])
    data = data.take(picks)
    given = given and given.take(picks)
    counts = data.values
    rows = np.arange(len(picks))
    rates = counts.mean(axis=0) + 0.1 / len(rows)  # a cell that never fired here still might
    pairing = _similar_rows(given, rng) if given else _later_rows(data, rng)
    # Long blocks, since smoothing makes neighbouring rows near copies.
    held = rows * 20 // len(rows) % 5 == 2

    def fit(
        pairing: Pairing, scales: tuple[int, int], draws: Generator, final: bool = False
    ) -> FittedCounts:
        window, lag = scales
        training = rows if final else rows[~held]
        x = np.vstack([_features(run, window) for run in data.runs()])
        targets = np.vstack([_smoothed(run, window) for run in data.runs()])
        variance = x.var(axis=0)
        # The floor keeps a cell that hardly fires from being blown up.
        scale = np.sqrt(variance + variance.mean())
        blank = CountEncoder(window, latent, x.mean(axis=0), scale, np.array(rates.sum()))
        x = (x - blank.centre) / scale
        partners = pairing(training, lag)

        def take(pairs: Array) -> Arrays:
            row, which = np.divmod(pairs, _PARTNERS)
            return {"x": x[row].T, "partner": x[partners[row, which]].T, "counts": targets[row].T}

        params = blank.blank_params(draws) | {"log_rates": np.log(rates / rates.sum())[:, None]}
        params["encoder"]["exit"]["weight"] *= not linear
        frozen = ("log_rates", "['exit']['weight']") if linear else ("log_rates",)
        plan = Plan(effort.share(0.3 if final else 0.15), 0.03, 1.0, frozen, keep_last=True)
        pairs = (_PARTNERS * training[:, None] + np.arange(_PARTNERS)).ravel()
        unseen = _PARTNERS * draws.permutation(rows[held])
        batches = Rows(take, pairs, unseen[: 128 if final else None]).with_noise(
            128, noise=len(rates)
        )
        trained = train(SplitCells(blank.coder), params, batches, plan, draws)
        encoder = replace(blank, params=trained.params)
        losses = trained.losses if given else -encoder.gains(x[held], counts[held])
        return FittedCounts(encoder, 0 if given else lag, Gain.of(np.zeros_like(losses), losses))

    if known:
        return fit(pairing, known, rng, final=True)
    options = list({window: 0 for window, _ in _TIME_SCALES}.items()) if given else _TIME_SCALES
    trials = side_by_side(partial(fit, pairing), options, rng, "Choosing a window")
    gains = np.array([trial.gain.value for trial in trials])
    tolerance = 0 if given else _TOLERANCE * rates.sum()
    best = np.flatnonzero(gains >= gains.max() - tolerance)[-1]
    control = 0.0
    if given:
        shifted = _similar_rows(given.take(np.roll(rows, int(0.38 * len(rows)))), rng)
        control = fit(shifted, options[best], rng).gain.value
    final = fit(pairing, options[best], rng, final=True)
    return replace(final, gain=trials[best].gain, control=control)
