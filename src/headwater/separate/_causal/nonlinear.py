"""Undo a nonlinear mixing, by learning codes that are Gaussian under every condition.

That fixes the variables up to a linear map (Buchholz et al., 2023), which the linear model then
finds. Each condition's Gaussian is free, so training never asks that a condition have one target,
and whether it has remains a test of the fit.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from headwater.core.arrays import Array
from headwater.core.stats.whitening import whitener
from headwater.nets import flows
from headwater.nets.algebra import Batch, Params, Tensor
from headwater.nets.layers import Fixed
from headwater.nets.objectives import Likelihood
from headwater.nets.reduction import Reduced
from headwater.nets.training import Plan, Rows, train, train_best
from headwater.separate._causal.moments import ConditionMoments
from headwater.separate._flows.frames import Frame, principal_weights, rotation
from headwater.separate._flows.reduction import Reduction, sample_of
from headwater.separate.selection import Effort


@dataclass(frozen=True)
class Gaussians:
    """One for each "label", in which each coordinate is regressed on those before it."""

    labels: int

    def init(self, d: int, rng: Generator) -> Params:
        return self.of(np.zeros((self.labels, d)), np.tile(np.eye(d), (self.labels, 1, 1)))

    @staticmethod
    def of(means: Array, covariances: Array) -> Params:
        roots = np.linalg.inv(np.linalg.cholesky(covariances + 1e-3 * np.eye(means.shape[1])))
        sharpness = roots.diagonal(axis1=1, axis2=2)
        slopes = np.moveaxis(roots / sharpness[..., None], 0, -1)
        return {"mean": means.T, "slopes": slopes, "sharpness": np.log(sharpness).T}

    def log_prob(self, params: Params, y: Tensor, given: Batch) -> Tensor:
        member = jax.nn.one_hot(given["label"], self.labels, axis=0, dtype=y.dtype)
        centred = y - params["mean"] @ member
        sharpness = params["sharpness"] @ member
        slopes = params["slopes"] * np.tri(len(y), k=-1, dtype=np.float32)[..., None]
        residual = centred + (slopes @ member * centred).sum(axis=1)
        return sharpness - (residual * jnp.exp(sharpness)) ** 2 / 2


def fit_flow(
    entry: Frame | Reduction, data: Array, label: Array, effort: Effort, rng: Generator
) -> tuple[Frame | Reduction, Params]:
    """The entry, trained if it is a reduction, and the flow that follows it."""
    density = Gaussians(int(label.max()) + 1)
    objective = Likelihood(flows.FREE_FORM, density)
    plan = Plan(effort.steps, 0.015)

    def start(codes: Array) -> Params:
        """The linear model, in coordinates of its own, so that starts bend in unrelated ways."""
        moments = ConditionMoments.of(codes, label)
        d = codes.shape[1]
        matrix = rotation(d, rng) @ whitener(moments.pooled()).T
        white = moments.through(matrix, codes.mean(axis=0))
        params = objective.init(d, rng)
        params["flow"][0] = Fixed.of(matrix, codes.mean(axis=0))
        return params | {"density": density.of(white.means, white.covariances)}

    def rows_of(x: Array) -> Rows:
        return Rows.split(lambda k: {"x": x[k].T, "label": label[k]}, np.arange(len(x)), rng)

    if isinstance(entry, Reduction):
        x = entry.standard(data)
        d = entry.latent
        joint = Reduced(entry.coder, objective)
        rows = rows_of(x).with_noise(entry.coder.batch, noise=d)
        if len(entry.shape) == 1:
            coder = entry.linear_params(principal_weights(sample_of(x), d, rng), sample_of(x), rng)
            codes = replace(entry, params=coder).apply(data)
            starts = [coder | start(codes) for _ in range(effort.starts)]
            params = train_best(joint, starts, rows, plan, rng).params
            return entry.fitted(params, sample_of(data)), params["flow"]
        # A step on images is costly and their codes hold little noise, so the flow comes after.
        first = entry.coder.init(rng) | objective.init(d, rng)
        params = train(joint, first, rows, Plan(effort.steps, 0.03, frozen=("flow",)), rng).params
        entry = entry.fitted(params, sample_of(data))
    codes = entry.apply(data)
    starts = [start(codes) for _ in range(effort.starts)]
    return entry, train_best(objective, starts, rows_of(codes), plan, rng).params["flow"]
