"""The linear model: each condition changes the mechanism of one hidden variable.

Under the control, the variables are a linear function of independent noise terms, one for each.
A change to one mechanism moves the rows along one direction, which is that variable's total
effect, and leaves all the other noise terms as they were. So the fit finds each condition's
direction, and then the noise terms, by the likelihood of all conditions together.

A hard intervention also cuts its variable off from its causes. The variable is then the one
combination of noise terms that is independent of the others under that condition, which is
what identifies it (Squires et al., 2023).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from headwater.core.arrays import Array, cross_correlation
from headwater.core.stats.whitening import whitener
from headwater.separate._causal.moments import TOLERANCE, ConditionMoments
from headwater.separate.contract import Identified

# In place of a condition's target.
UNCHANGED = -1
UNEXPLAINED = -2

_BISECTIONS = 12
_ANGLES = np.linspace(0, np.pi, 180, endpoint=False)
_SEARCHED_PARAMETERS = 5  # for each dimension: what a search for a direction gains, by simulation
_SHARED_TARGET = 0.25  # nats against two conditions having one target, to break ties
_NEW_DIRECTION = 0.1  # the share of a direction that must lie outside those already taken
_TOLERATED_SHARE = 0.01  # of a condition's whole change, which one target need not explain


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-300)


def _form(matrices: Array, vectors: Array) -> Array:
    return np.einsum("...i,...ij,...j->...", vectors, matrices, vectors)


def gains(white: ConditionMoments, directions: Array) -> Array:
    """How much of each condition's divergence a change along its unit direction explains."""
    return (_form(white.squares, directions) - 1 + np.log(_form(white.precisions, directions))) / 2


def best_directions(white: ConditionMoments) -> Array:
    """The direction of greatest gain for each condition.

    With S the second moments and P the precision, it is the leading eigenvector c of S + P / t
    where t = cᵀPc, and bisection finds that t. Where no mean shifts, two eigenvalues meet there,
    so the plane of the leading two is searched.
    """
    low, high = np.log(np.linalg.eigvalsh(white.precisions)[:, [0, -1]].T)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        weighted = white.squares + white.precisions * np.exp(-middle)[:, None, None]
        axes = np.linalg.eigh(weighted)[1]
        above = np.log(_form(white.precisions, axes[..., -1])) > middle
        low = np.where(above, middle, low)
        high = np.where(above, high, middle)
    turns = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])[: white.width]
    options = _unit(np.moveaxis(axes[..., :-3:-1] @ turns, 2, 0))
    return options[gains(white, options).argmax(axis=0), np.arange(len(axes))]


def mirrored(white: ConditionMoments, directions: Array) -> Array:
    """The other direction that explains each covariance. Only a shift in the mean rules it out.

    A change along c adds c uᵀ + u cᵀ to the second moments, which is symmetric in c and u.
    """
    change = white.squares - np.eye(white.width)
    along = _form(change, directions)[:, None] * directions / 2
    return _unit(np.einsum("kij,kj->ki", change, directions) - along + 1e-12 * directions)


def _misfit_limits(white: ConditionMoments) -> Array:
    return white.chance() + TOLERANCE + _TOLERATED_SHARE * white.divergences()


def _agreeing(white: ConditionMoments, best: Array, used: Array) -> Array:
    """Each direction or its mirror, so that any two of those used are parallel or orthogonal."""
    options = np.array([best, mirrored(white, best)])
    losses = -gains(white, options)
    chosen = best.copy()
    for k in np.tile(np.flatnonzero(used), 3):
        others = chosen[used & (np.arange(len(used)) != k)]
        cosines = (options[:, k] @ others.T) ** 2
        conflicts = np.minimum(cosines, 1 - cosines + _SHARED_TARGET).sum(axis=1)
        chosen[k] = options[np.argmin(losses[:, k] + conflicts), k]
    return chosen


def _proposal(white: ConditionMoments) -> tuple[Array, Array]:
    """Each condition's target, and the nearest orthonormal noise terms, from one at a time."""
    best = best_directions(white)
    gain = gains(white, best)
    misfits = (white.divergences() - gain) / _misfit_limits(white)
    changed = gain > white.chance(_SEARCHED_PARAMETERS * white.width) + TOLERANCE
    explained = (misfits < 1) & white.usable
    explained[0] = True
    target = np.where(explained, UNCHANGED, UNEXPLAINED)
    used = changed & explained
    directions = _agreeing(white, best, used)
    axes = np.empty((0, white.width))
    for k in sorted(np.flatnonzero(used), key=lambda k: misfits[k] / gain[k]):
        cosines = (axes @ directions[k]) ** 2
        if cosines.sum() < 0.5 and len(axes) < white.width:
            target[k] = len(axes)
            axes = np.vstack([axes, directions[k]])
        else:
            target[k] = cosines.argmax()
    left, _, right = np.linalg.svd(axes)
    return target, np.vstack([left @ right[: len(axes)], right[len(axes) :]])


def _regressions(terms: ConditionMoments, target: Array, causes: Array) -> Array:
    """Under each condition, the weights that leave its target's noise term free of its `causes`."""
    own_axis = np.eye(terms.width)[target.clip(0)]
    allowed = (causes[target.clip(0)] + own_axis) > 0
    among = np.where(allowed[:, :, None] & allowed[:, None], terms.covariances, np.eye(terms.width))
    weights = np.linalg.solve(among, own_axis[..., None])[..., 0]
    return weights / (weights * own_axis).sum(axis=1, keepdims=True)


def _likeliest(
    signal: ConditionMoments, target: Array, causes: Array, start: Array
) -> tuple[Array, Array]:
    """The rows that give the noise terms, and those terms' means, by maximum likelihood.

    `causes[i, j]` is whether an intervention on variable i may cut it off from noise term j.
    """
    d = signal.width
    base = signal.through(start)
    share = np.where(target == UNEXPLAINED, 0, signal.rows)
    share /= share.sum()
    intact = share[:, None] * (target[:, None] != np.arange(d))  # (conditions, terms)
    total = intact.sum(axis=0)
    changed = share * (target >= 0)
    # Each term has the mean and the covariance of the conditions that leave it intact.
    means = intact.T @ base.means / total[:, None]
    pooled = np.tensordot(intact.T / total[:, None], base.squares, 1)
    pooled -= means[:, :, None] * means[:, None]

    def loss(flat: Array) -> tuple[float, Array]:
        matrix = flat.reshape(d, d)
        spans = np.einsum("ij,ijk->ik", matrix, pooled)
        variances = (spans * matrix).sum(axis=1)
        weights = _regressions(base.through(matrix), target, causes)
        reach = np.einsum("ki,kij->kj", weights @ matrix, base.covariances)
        left = (reach * (weights @ matrix)).sum(axis=1)
        value = (total @ np.log(variances) + changed @ np.log(left)) / 2
        gradient = (total / variances)[:, None] * spans + (weights.T * changed / left) @ reach
        return value - np.linalg.slogdet(matrix)[1], (gradient - np.linalg.inv(matrix).T).ravel()

    options = {"gtol": 1e-3 / np.sqrt(signal.rows.sum() / 1e3), "ftol": 0, "maxiter": 300}
    matrix = minimize(loss, np.eye(d).ravel(), jac=True, method="L-BFGS-B", options=options).x
    matrix = matrix.reshape(d, d)
    matrix /= np.sqrt(_form(pooled, matrix))[:, None]
    return matrix @ start, (matrix * means).sum(axis=1)


def _earlier(terms: ConditionMoments, target: Array) -> Array:
    """[i, j]: whether j comes before i, in the causal order that the cuts agree with best.

    Variables that no condition touches come first, since only their noise terms are known.
    """
    d = terms.width
    weights = _regressions(terms, target, ~np.eye(d, dtype=bool))
    evidence = weights**2 * (terms.rows / _form(terms.covariances, weights))[:, None]
    cuts = (target == np.arange(d)[:, None]) @ evidence * (1 - np.eye(d))
    place = np.zeros(d)
    waiting = np.isin(np.arange(d), target)
    while waiting.any():
        first = np.where(waiting, cuts @ waiting, np.inf).argmin()
        place[first] = place.max() + 1
        waiting[first] = False
    return place[:, None] > place


@dataclass(frozen=True)
class TargetFit:
    """A fit, in the coordinates of the moments that it was given."""

    target: Array  # of each condition: a variable's number, UNCHANGED or UNEXPLAINED
    noise_terms: Array  # (d, d): each row gives one
    terms: ConditionMoments  # of those noise terms, without the sensors' noise
    white: ConditionMoments  # with that noise, where the fitted control is standard normal
    axes: Array  # (d, d): each row is a variable's direction in `white`
    causes: Array  # [i, j]: whether variable j comes before i
    kurtosis: float = 1.0  # of the rows within a condition, as a multiple of the Gaussian's

    @classmethod
    def of(
        cls, moments: ConditionMoments, target: Array, causes: Array, start: Array
    ) -> "TargetFit":
        signal = moments.denoised()
        rows, means = _likeliest(signal, target, causes, start)
        centre = np.linalg.solve(rows, means)
        terms = signal.through(rows, centre)
        whitening = whitener(np.eye(len(rows)) + terms.noise)
        white = moments.through(whitening.T @ rows, centre)
        return cls(target, rows, terms, white, _unit(whitening), causes)

    def misfits(self) -> Array:
        """The nats of each condition's change that its target does not explain."""
        explained = gains(self.white, self.axes[self.target.clip(0)]) * (self.target >= 0)
        return self.white.divergences() - explained

    def freed(self, causes: Array | None = None) -> tuple[Array, Array]:
        """What each condition sets free, as weights on the noise terms, and the nats that it cuts.

        That is its target if it is hard. If it cuts nothing, it is the target's noise term.
        """
        weights = _regressions(self.terms, self.target, self.causes if causes is None else causes)
        own_axis = np.eye(self.terms.width)[self.target.clip(0)]
        covariances = self.terms.covariances
        cuts = np.log(_form(covariances, own_axis) / _form(covariances, weights)) / 2
        return weights, cuts * (self.target >= 0)

    def unmixing(self) -> Array:
        """A row for each variable: the targets, and then the best that can be said of the rest.

        Several conditions with one target count by how much they cut, since a soft one shows
        only the noise term. An unexplained condition is read as if it had one hard target.
        """
        terms = self.terms
        weights, cuts = self.freed()
        members = self.target == np.arange(self.target.max() + 1)[:, None]
        rows = list(members * (cuts + 1e-12) * terms.rows @ weights)
        taken = np.eye(terms.width)[: len(rows)]
        unexplained = np.flatnonzero((self.target == UNEXPLAINED) & terms.usable)
        for k, direction in zip(unexplained, best_directions(terms)[unexplained], strict=True):
            rest = direction - taken.T @ taken @ direction
            if rest @ rest > _NEW_DIRECTION:
                taken = np.vstack([taken, _unit(rest)])
                rows.append(terms.precisions[k] @ direction)
        return np.vstack([*rows, np.linalg.svd(taken)[2][len(taken) :]]) @ self.noise_terms


def fit_mechanisms(codes: Array, label: Array, noise: Array) -> TargetFit:
    """Fit rows whose `label` is 0 for the control, and whose sensor noise has this covariance.

    Conditions that the joint fit does not explain are set aside, the worst first.
    """
    moments = ConditionMoments.of(codes, label)
    moments.covariances[~moments.usable] = moments.pooled()  # theirs may be singular
    kurtoses = moments.kurtoses(codes, label)
    kurtosis = float(np.average(kurtoses, weights=moments.rows))
    # Heavy tails make a covariance less certain, as fewer rows would (Browne, 1984).
    moments = replace(moments, rows=moments.rows / kurtoses.clip(1), noise=noise)
    whitening = whitener(moments.covariances[0]).T
    target, rotation = _proposal(moments.through(whitening, moments.means[0]))
    start = rotation @ whitening
    anything = ~np.eye(moments.width, dtype=bool)
    while True:
        # The variables go in the order of their first conditions, and then those with none.
        order = list(dict.fromkeys([*target[target >= 0], *range(moments.width)]))
        target = np.where(target < 0, target, np.argsort(order)[target.clip(0)])
        free = TargetFit.of(moments, target, anything, start[order])
        fit = TargetFit.of(moments, target, _earlier(free.terms, target), free.noise_terms)
        misfits = (fit.misfits() / _misfit_limits(fit.white) * (target != UNEXPLAINED))[1:]
        if misfits.max() < 1:
            return replace(fit, kurtosis=kurtosis)
        target[1 + misfits.argmax()] = UNEXPLAINED
        start = start[order]


# For the audit: what the conditions show of each component.


# In nats a row. Noise, or a flow that is not quite right, can pass for a smaller cut.
_LEAST_CUT = 0.05
# Of the variables with a target, the share that must show a cut for the rest to be taken as roots.
_LEAST_HARD = 0.25


def _mirrors(fit: TargetFit) -> tuple[Array, Array]:
    """For each condition, whether its mirror direction fits as well, and the variable it gives.

    The directions of the other targets are taken, so the mirror can lie only among the rest.
    """
    terms = fit.terms
    d = fit.terms.width
    own_axis = np.eye(d)[fit.target.clip(0)]
    is_open = own_axis + (np.arange(d) > fit.target.max())
    mirror = mirrored(terms, own_axis) * is_open + 1e-9 * own_axis
    mirror /= np.linalg.norm(mirror, axis=1, keepdims=True)
    fits = gains(terms, mirror) > gains(terms, own_axis) - terms.chance(d) - TOLERANCE
    return fits, np.einsum("kij,kj->ki", terms.precisions, mirror)


def identify(sources: Array, label: Array, noise: Array) -> Identified:
    """Fit the mechanisms again to a model's sources, which may be of rows that it never saw."""
    sources = sources.astype(np.float64)
    fit = fit_mechanisms(sources, label, noise)
    d = sources.shape[1]
    weights, cuts = fit.freed()
    mirror_fits, by_mirror = _mirrors(fit)
    # While the mirror fits, chance can pass for a cut from a variable that no condition touches.
    from_targets = fit.freed(fit.causes & (np.arange(d) <= fit.target.max()))[1]
    least = _LEAST_CUT + fit.white.chance(d)
    is_cut = np.where(mirror_fits, from_targets, cuts) > least
    # A condition that sets both a variable and its untouched cause can pass for one on a blend.
    # So can one that only weakens the edges. That blend is far from the variable only if it is
    # mostly its own noise term, whose weight is 1; so its causes must explain over half of it.
    is_sure = is_cut & (cuts - from_targets < least) & ((weights**2).sum(axis=1) > 2)

    # A rival comes from the mirror, or from a second condition that cuts the same target.
    freed, mirrors = (sources @ (rows @ fit.noise_terms).T for rows in (weights, by_mirror))
    disputes = (fit.target[:, None] == fit.target) & np.outer(is_cut, is_cut)
    agreement = np.minimum(
        np.where(disputes, np.abs(cross_correlation(freed, freed)), 1).min(axis=1),
        np.where(mirror_fits, np.abs(cross_correlation(freed, mirrors)).diagonal(), 1),
    )

    match = np.abs(cross_correlation(sources, sources @ fit.unmixing().T))
    members = fit.target == match.argmax(axis=1)[:, None]  # (components, conditions)
    touched = members.any(axis=1)
    cut = members @ is_cut
    # Noise that a variable brings with it passes for a part of it. But nothing else can predict it.
    precisions = ConditionMoments.of(sources, label).precisions[fit.white.usable]
    most_noise = 1 / precisions.diagonal(axis1=1, axis2=2).max(axis=0, initial=1)
    return Identified(
        touched=touched,
        cut=cut,
        sure=members @ is_sure,
        soft=touched & ~cut & (cut.sum() < _LEAST_HARD * touched.sum()),
        agreement=np.where(members, agreement, 1).min(axis=1) * match.max(axis=1),
        noise=noise.diagonal(),
        most_noise=most_noise,
    )
