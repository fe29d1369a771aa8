"""What refits on disjoint halves of the data say of the model's components."""

from dataclasses import dataclass

import numpy as np

from headwater.core.arrays import Array


def _canonical(joint: Array, first: Array, second: Array) -> float:
    """The smallest canonical correlation between two sets of variables."""

    def whitener(members: Array) -> Array:
        values, vectors = np.linalg.eigh(joint[np.ix_(members, members)])
        return vectors / np.sqrt(np.maximum(values, 1e-12))

    cross = whitener(first).T @ joint[np.ix_(first, second)] @ whitener(second)
    return min(float(np.linalg.svd(cross, compute_uv=False)[-1]), 1.0)


def _score(between: Array, with_model: Array) -> Array:
    """The expected correlation with the large-data limit, from the halves' agreement.

    Each half has twice the model's squared error, so the halves differ by four times that error.
    That allowance is right only where errors shrink with more rows, so it never raises the score
    above the halves' plain agreement with the model itself.
    """
    allowed = 2 * between / np.sqrt(1 + 3 * between**2)  # the angle's tangent, halved
    return np.minimum(np.minimum(allowed, with_model), 1.0)


@dataclass(frozen=True)
class Refits:
    """For each split, the correlations among the model's, one half's and the other's sources."""

    joint: Array  # (splits, 3 d, 3 d)
    sharing: Array | None  # between views, on rows that a refit did not see
    persistence: Array | None  # the lower correlation with a refit on the earlier or later rows

    @property
    def count(self) -> int:
        return self.joint.shape[1] // 3

    def stabilities(self) -> Array:
        """(splits, d): the score of each component alone."""
        own, a, b = np.arange(3 * self.count).reshape(3, -1)
        joint = np.abs(self.joint)
        return _score(joint[:, a, b], (joint[:, own, a] + joint[:, own, b]) / 2)

    def stability(self, members: Array) -> float:
        """The score of the span of several components, in its weakest direction."""
        a, b = members + self.count, members + 2 * self.count
        pairs = ((a, b), (members, a), (members, b))
        found = np.array([[_canonical(joint, *pair) for pair in pairs] for joint in self.joint])
        return float(_score(found[:, 0], found[:, 1:].mean(axis=1)).mean())

    def leakages(self) -> Array:
        """[split, i, j]: the share of its refits' component i that is the model's component j."""
        d = self.count
        # Weights rather than correlations, in case the model's own sources are correlated.
        weights = self.joint[:, d:, :d] @ np.linalg.pinv(self.joint[0, :d, :d], hermitian=True)
        shares = weights**2 / np.maximum((weights**2).sum(axis=2, keepdims=True), 1.0)
        return shares.reshape(-1, 2, d, d).mean(axis=1) * (1 - np.eye(d))
