"""Train encoders for what views share, count those sources, and train a decoder of each view."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from math import ceil

import numpy as np
from numpy.random import Generator
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from headwater.core.arrays import Array, Arrays, standardise
from headwater.core.stats.marginals import normal_scores
from headwater.nets.algebra import Params
from headwater.nets.dimension import dimension
from headwater.nets.flows import stacked, unstacked
from headwater.nets.reduction import NONLINEAR_PARTS, Completed
from headwater.nets.training import Plan, Rows, Trained, train, train_each
from headwater.nets.views import EncodedViews
from headwater.separate._flows.base import MAX_COMPONENTS
from headwater.separate._flows.frames import blend, linear_unmixing, principal_weights
from headwater.separate._flows.reduction import Reduction, coder_for, sample_of
from headwater.separate._multiview.maps import NOISELESS, UNSEEN_NOISE, EncodedView
from headwater.separate.selection import CLEAR_GAIN, Effort, Gain
from headwater.separate.views import View, ViewStack

_MOST_ROWS = 10_000  # on which encoders are summarised
_IMAGE_BATCH = 96
_INDEPENDENCE = 0.5  # the weight of the penalty that keeps spare components from copying others
_FIRST_OFFER = 8  # components, in counting the shared ones
_BUMPS = 60  # radial basis functions for each column that explains another
# For the local rank: how many places are looked at, how many rows at each, and the strength of a
# direction, over that of the strongest, below which it does not count.
_PLACES = 200
_NEIGHBOURS = 100
_THIN = 0.12
_ROWS_TO_TRAIN_ON = 3000  # with fewer, training goes back to its best held-out point
Encoders = list[Params]  # one a view


def _loadings(stack: ViewStack) -> Array:
    """(views, d): each component's correlation with its source, by a one-factor fit."""
    pairs = stack.pairs()
    correlations = stack.correlations() * pairs
    loading = np.full_like(pairs[..., :1], 0.7, float)
    for _ in range(200):
        step = correlations @ loading / np.maximum(pairs @ loading**2, 1e-12)
        loading = ((loading + step) / 2).clip(0.05, 0.9995)
    return loading[..., 0].T


def _unexplained(y: Array, by: list[int], rng: Generator) -> Array:
    """What smooth functions of the columns `by` leave of all the columns."""
    if not by:
        return y
    inputs = y[:, by]
    count = min(_BUMPS * len(by), len(y) // 20)
    first, second = np.triu_indices(len(by))
    distances = cdist(inputs, inputs[rng.choice(len(y), count, replace=False)], "sqeuclidean")
    basis = np.hstack([inputs, inputs[:, first] * inputs[:, second], np.exp(-distances / len(by))])
    basis = standardise(basis)
    gram = basis.T @ basis + 1e-6 * len(y) * np.eye(basis.shape[1])
    return y - basis @ np.linalg.solve(gram, basis.T @ y)


def distinct_components(stack: ViewStack, rng: Generator) -> list[int]:
    """Those that are shared, less those that are only functions of others.

    Each in turn is the one with the most covariance between two views that the earlier ones leave.
    """
    d = stack.values.shape[1]
    chosen = list[int]()
    scores = [
        standardise(normal_scores(values.T[rows]))
        for values, rows in zip(stack.values, stack.present, strict=True)
    ]
    weights = stack.pairs() / np.maximum(stack.overlap, 1)
    least = stack.least_sharing()
    while len(chosen) < d:
        left = np.zeros((d, *stack.present.shape))
        for view, values in enumerate(scores):
            left[:, view, stack.present[view]] = _unexplained(values, chosen, rng).T
        common = (left @ left.mT * weights).max(axis=(1, 2))
        if not (common > least).any():
            break
        chosen.append(int(np.where(common > least, common, 0).argmax()))
    return chosen


def local_rank(stack: ViewStack, rng: Generator) -> int:
    """In how many directions two views move together, among rows that are close in the first.

    Views that share sources with little noise fold them into all the components on offer.
    """
    overlap = np.triu(stack.overlap, 1)
    pair = list(np.unravel_index(overlap.argmax(), overlap.shape))
    a, b = (standardise(values.T[stack.present[pair].all(axis=0)]) for values in stack.values[pair])
    if len(a) < 10 * _NEIGHBOURS:
        return a.shape[1]
    near = KDTree(a).query(a[rng.integers(len(a), size=_PLACES)], _NEIGHBOURS)[1]
    cross = (a[near] - a[near].mean(axis=1, keepdims=True)).mT @ b[near]
    strengths = np.linalg.svd(cross, compute_uv=False)
    return int((np.median(strengths / strengths[:, :1], axis=0) > _THIN).sum())


def _width(encoder: Params) -> int:
    """How many components it gives."""
    return len(encoder["exit"]["bias"]) // 2


def _turned(encoder: Params, matrix: Array) -> Params:
    """The encoder whose outputs are `matrix` times this one's."""
    d = matrix.shape[1]
    turned = dict(encoder)
    turned["exit"] = {k: np.tile(matrix @ part[:d], (2, 1)) for k, part in encoder["exit"].items()}
    if "skip" in encoder:
        turned["skip"] = {k: matrix @ part for k, part in encoder["skip"].items()}
    return turned


class EncoderTraining:
    """Views, and the rows on which their encoders are trained. An `anchor` is known sources."""

    def __init__(self, views: Sequence[View], rng: Generator, anchor: View | None = None) -> None:
        self.views = views
        self.anchor = anchor
        self.rng = rng
        self.blanks = [Reduction.blank(view.values, view.shape) for view in views]
        # Neighbours of one shape share compiled code.
        self.groups = [list(run) for _, run in groupby(range(len(views)), lambda k: views[k].shape)]
        self.present = np.stack([view.present for view in (*views, anchor) if view])
        rows = Rows.split(self._take, np.flatnonzero(self.present.sum(axis=0) > 1), rng)
        self.of_images = any(view.image for view in views)
        self.rows = replace(rows, batch=_IMAGE_BATCH) if self.of_images else rows
        # The rows on which encoders are summarised, and those on which they are judged.
        self.some = rows.training[:: ceil(len(rows.training) / _MOST_ROWS)]
        self.unseen = np.sort(rows.held_out)

    def _take(self, rows: Array) -> Arrays:
        batch = {"present": self.present[:, rows].astype(np.float32)}
        for g, group in enumerate(self.groups):
            each = [self.blanks[k].standard(self.views[k].at(rows)) for k in group]
            batch[f"x{g}"] = np.stack(each).mT
        if self.anchor:
            batch["anchor"] = self.anchor.at(rows).T
        return batch

    def start(self, encoders: Encoders) -> Params:
        d = _width(encoders[0])
        return {
            "views": [stacked([{"encoder": encoders[k]} for k in group]) for group in self.groups],
            "density": EncodedViews.density.init(len(self.present), d, self.rng),
            "turn": np.zeros((d, d)),
        }

    def encoders(self, params: Params) -> Encoders:
        turn = np.eye(len(params["turn"])) + params["turn"]
        return [
            _turned(unstacked(together["encoder"], place), turn)
            for group, together in zip(self.groups, params["views"], strict=True)
            for place in range(len(group))
        ]

    def fresh(self, d: int, weights: Sequence[Array] = ()) -> Encoders:
        """Random encoders, or linear ones with these weights on the channels as given."""
        encoders = [coder_for(view.shape, d).init(self.rng)["encoder"] for view in self.views]
        for encoder, blank, matrix in zip(encoders, self.blanks, weights, strict=False):
            encoder["exit"]["weight"] *= 0
            encoder["skip"]["weight"] = matrix * blank.scale * np.sqrt(len(blank.scale))
        return encoders

    def run(
        self,
        starts: list[Params],
        steps: float,
        frozen: tuple[str, ...] = (),
        strength: float = 0.0,
        keep_last: bool = False,
    ) -> Trained:
        """The best of the starts, once trained."""
        plan = Plan(ceil(steps), 0.03, strength, frozen, keep_last=keep_last)
        d = len(starts[0]["turn"])
        coders = tuple(coder_for(self.views[group[0]].shape, d) for group in self.groups)
        return train_each(EncodedViews(coders), starts, self.rows, plan, self.rng)[0]

    def settle(self, params: Params, steps: float) -> Trained:
        """Train the encoders, and before and after that only turn their axes, which cannot overfit.

        What finding the axes gains is so small that held-out rows would often stop short of them.
        """
        if self.of_images and self.is_noiseless(params):
            return self.run([params], steps / 2)
        params = self.run([params], steps / 3, frozen=("encoder",)).params
        main = self.run([params], steps, keep_last=len(self.rows.training) > _ROWS_TO_TRAIN_ON)
        return replace(self.run([main.params], steps / 4, frozen=("encoder",)), steps=main.steps)

    def is_noiseless(self, params: Params) -> bool:
        return bool(self.outputs(self.encoders(params), self.some).sharing().min() > NOISELESS)

    def outputs(self, encoders: Encoders, rows: Array) -> ViewStack:
        """With any anchor as the last view."""
        each = [
            replace(blank, latent=_width(encoder), params={"encoder": encoder}).apply(view.at(rows))
            for view, blank, encoder in zip(self.views, self.blanks, encoders, strict=True)
        ]
        if self.anchor:
            each.append(self.anchor.at(rows))
        present = self.present[:, rows]
        return ViewStack(np.stack(each).mT * present[:, None], present)

    def rotated(self, params: Params, at_random: bool = False) -> Params:
        """A new start, turned to the independent components of the views' mean."""
        encoders = self.encoders(params)
        stack = self.outputs(encoders, self.some)
        mean, deviation = stack.moments()
        standard = (stack.values - mean[..., None]) / deviation[..., None]
        total = (standard * stack.present[:, None]).sum(axis=0)
        turn = blend(len(total), self.rng) if at_random else linear_unmixing(total.T, self.rng)
        turn /= np.linalg.norm(turn, axis=1, keepdims=True)
        return self.start(
            [_turned(encoder, turn / s) for encoder, s in zip(encoders, deviation, strict=True)]
        )


def count_shared(training: EncoderTraining, limit: int, effort: Effort) -> tuple[int, Encoders]:
    """How many sources the views share, up to `limit`; and any sound encoders of them."""
    most = min(_FIRST_OFFER, limit)
    strength = 0.0 if training.of_images else _INDEPENDENCE
    while True:
        # The penalty keeps spare components from copying the others, but crumples those of images.
        start = training.start(training.fresh(most))
        trained = training.run([start], effort.steps / 5, strength=strength)
        encoders = training.encoders(trained.params)
        sees = training.outputs(encoders, training.unseen).shared_by()
        stack = training.outputs(encoders, training.some)
        real = np.flatnonzero(sees.any(axis=0))
        if len(real):
            real = real[distinct_components(stack.of_components(real), training.rng)]
        if len(real) > 1 and sees[:, real].all():
            kept = stack.of_components(real)
            rank = local_rank(kept, training.rng)
            if rank < len(real) or (rank < most and kept.sharing().min() > NOISELESS):
                return rank, []
        if len(real) < most or most == limit:
            return len(real), [_turned(encoder, np.eye(most)[real]) for encoder in encoders]
        most = min(2 * most, limit)


def fit_encoders(
    training: EncoderTraining,
    d: int,
    linear: Sequence[Array],
    sound: Encoders,
    effort: Effort,
) -> tuple[Encoders, Gain, int]:
    """Train from any `linear` weights, any encoders known to be `sound`, and random starts.

    The gain is over linear encoders, or for images over chance.
    """
    short = effort.steps / 10
    plain = None
    starts = [training.start(sound)] if sound else []
    if linear:
        first = training.start(training.fresh(d, linear))
        plain = training.run([first], short, frozen=NONLINEAR_PARTS)
        starts.append(plain.params)
    wanted = effort.starts if linear else max(effort.starts - 1, 1)
    while len(starts) < wanted:
        starts.append(training.start(training.fresh(d)))
    best = training.run(starts, short)
    params = best.params
    turnable = d > 1 and not training.anchor
    if turnable and effort.refitting:  # only a real optimum can undo a blend
        params = training.rotated(params, at_random=True)
    elif turnable:
        # Where the views' noise hardly tells the sources apart, their independence still can.
        rival = training.run([training.rotated(params)], short)
        params = rival.params if rival.objective < best.objective + CLEAR_GAIN else params
    best = training.settle(params, 0.4 * effort.steps)
    gain = Gain.of(0 * best.losses if plain is None else plain.losses, best.losses)
    params = best.params
    if turnable and training.is_noiseless(params):
        params = training.rotated(params)
    return training.encoders(params), gain, best.steps


def calibrated(training: EncoderTraining, encoders: Encoders) -> tuple[list[EncodedView], Array]:
    """Scale each view's outputs to `source + noise`. With them comes the noise, (views, d).

    A component that a view does not share is 0 there, and has enormous noise.
    """
    stack = training.outputs(encoders, training.some)
    sees = training.outputs(encoders, training.unseen).shared_by()
    mean, deviation = stack.moments()
    if training.anchor is None:
        sees |= ~sees.any(axis=0)  # the audit is left to say that nothing shares these
        loading = _loadings(replace(stack, sees=sees))
    else:  # the anchor is on the sources' scale already
        correlation = stack.correlations()[..., -1].T
        loading = (correlation * np.maximum(deviation[-1], 1)).clip(0.05, 0.9995)
        mean -= mean[-1] * deviation * loading
    scale = sees / (deviation * loading)
    entries = list(map(EncodedView, training.blanks, encoders, mean, scale))
    return entries, np.where(sees, np.sqrt(loading**-2 - 1), UNSEEN_NOISE)[: len(entries)]


def with_decoder(
    entry: EncodedView, view: View, rank: int, effort: Effort, rng: Generator
) -> EncodedView:
    """Count the view's private sources, and train their encoder together with the decoder."""
    d = len(entry.scale)
    surface = dimension(view.values, one_unit=bool(view.image))
    total = rank  # of its sources, shared and private
    if surface:
        total = surface.count if surface.clear or rank > MAX_COMPONENTS else rank - surface.even
    private = int(np.clip(total - np.count_nonzero(entry.scale), 0, MAX_COMPONENTS))
    blank = replace(entry.whole, latent=d + private)
    known = entry.apply(view.values)
    some = sample_of(view.values)
    params = blank.coder.init(rng)
    if not view.image:  # start from linear maps, with the principal components of what they leave
        x = blank.standard(some)
        y = entry.apply(some)
        weights = np.linalg.lstsq(x, y)[0].T
        if private:
            left = np.eye(x.shape[1]) - weights.T @ np.linalg.lstsq(x @ weights.T, x)[0]
            weights = np.vstack([weights, principal_weights(x @ left, private, rng) @ left.T])
        params = blank.linear_params(weights, x, rng)

    def take(rows: Array) -> Arrays:
        return {"x": blank.standard(view.values[rows]).T, "known": known[rows].T}

    rows = Rows.split(take, np.arange(len(known)), rng)
    rows = rows.with_noise(blank.coder.batch, noise=private)
    plan = Plan(effort.share(1 / 3), 0.03)
    params = train(Completed(blank.coder), params, rows, plan, rng).params
    entry = replace(entry, whole=replace(blank, params=params))
    codes = entry.codes(entry.apply(some), some)
    return replace(entry, whole=blank.fitted(params, some, codes))
