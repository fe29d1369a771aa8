"""Questions about families of interventions, answered for all their members at once.

A family is the image of a box under an affine map, so each is linear algebra or a linear programme.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import linprog

from headwater.causal._scm.interventions import Family
from headwater.core.arrays import Array

TOLERANCE = 1e-9
# For means and set values, whose size may be a mere offset, as a time stamp's is.
FINE = 1e-11
_MOST_CORNERS = 8  # bounded parameters


def close(a: Array, b: Array, scale: Array | float = 0.0, tolerance: float = TOLERANCE) -> bool:
    return bool(
        (np.abs(a - b) <= tolerance * np.maximum(np.maximum(np.abs(a), np.abs(b)), scale)).all()
    )


def _normalised(matrix: Array, target: Array) -> tuple[Array, Array]:
    size = np.abs(matrix).max(axis=1, initial=0.0)
    size[size == 0] = 1.0
    return matrix / size[:, None], target / size


def _programme(cost: Array, matrix: Array, target: Array, bounds: Array) -> tuple[int, Array]:
    """SciPy's status and minimiser, in units near 1, since the solver's tolerances are absolute."""
    sizes = np.where(np.isfinite(bounds), np.abs(bounds), 0.0).max(axis=1)
    unit = np.where(sizes > 0, sizes, np.abs([*sizes, *target]).max() or 1.0)
    matrix, target = _normalised(matrix * unit, target)
    cost, options = cost * unit, {"primal_feasibility_tolerance": 1e-10}
    cost = cost / (np.abs(cost).max() or 1.0)
    found = linprog(cost, A_eq=matrix, b_eq=target, bounds=bounds / unit[:, None], options=options)
    return found.status, found.x * unit if found.status == 0 else unit


def find_point(
    matrix: Array, base: Array, target: Array, bounds: Array, near: Array | None = None
) -> Array | None:
    """A point within bounds at which `base + matrix @ point` is `target`, if there is one."""
    start = np.zeros(matrix.shape[1]) if near is None else near
    scaled, wanted = _normalised(matrix, target - base)
    point = start + np.linalg.lstsq(scaled, wanted - scaled @ start)[0]

    def holds(x: Array) -> bool:
        reach = np.abs(matrix).sum(axis=1) * 1e-4 * np.abs([*x, *start]).max(initial=0.0)
        return close(base + matrix @ x, target, np.abs(base) + np.abs(matrix) @ np.abs(x) + reach)

    if not holds(point):
        return None
    if holds(inside := np.clip(point, *bounds.T)):
        return inside
    status, x = _programme(np.zeros(len(point)), scaled, scaled @ point, bounds)
    return inside if status == 0 and holds(inside := np.clip(x, *bounds.T)) else None


def locate(family: Family, single: Family) -> Array | None:
    """The parameters at which the family is this intervention."""
    if family.targets != single.targets:
        return None
    if not family.parameters:
        return np.zeros(0) if close(family.offset, single.offset, tolerance=FINE) else None
    return find_point(family.slope, family.offset, single.offset, family.bounds)


def extent(
    direction: Array, matrix: Array, target: Array, bounds: Array
) -> tuple[float, float] | None:
    """The least and most of `direction @ x` within bounds, where `matrix @ x` is `target`."""
    scaled, wanted = _normalised(matrix, target)
    ends = []
    for sign in (1, -1):
        status, x = _programme(sign * direction, scaled, wanted, bounds)
        if status not in (0, 3):
            return None
        ends.append(float(direction @ x) if status == 0 else -sign * math.inf)
    return ends[0], ends[1]


def contains(outer: Family, inner: Family) -> bool:
    """Whether all of `inner` is in `outer`: its corners, and its endless directions."""
    if outer.targets != inner.targets:
        return False
    if not inner.targets:
        return True
    if not inner.parameters:
        return locate(outer, inner) is not None
    if not np.isfinite(outer.bounds).any():
        scaled = _normalised(np.hstack([outer.slope, inner.slope]), inner.offset)[0]
        ours, theirs = np.hsplit(scaled, [len(outer.parameters)])
        spanned = close(ours @ np.linalg.lstsq(ours, theirs)[0], theirs, np.abs(theirs).max(axis=0))
        return spanned and locate(outer, inner.at(np.zeros(len(inner.parameters)))) is not None
    ends = [[x for x in pair if math.isfinite(x)] or [0.0] for pair in inner.bounds.tolist()]
    if sum(len(pair) > 1 for pair in ends) > _MOST_CORNERS:
        return outer.key == inner.key
    cone, zero = (
        np.where(np.isfinite(outer.bounds), 0.0, outer.bounds),
        np.zeros(len(outer.targets)),
    )
    return all(locate(outer, inner.at(np.array(c))) is not None for c in product(*ends)) and all(
        find_point(outer.slope, zero, np.sign(inner.bounds[k, end]) * inner.slope[:, k], cone)
        is not None
        for k, end in np.argwhere(np.isinf(inner.bounds))
    )


def _overlap(outer: Family, line: Family) -> tuple[float, float] | None:
    """The stretch of a one-parameter family that lies in `outer`."""
    matrix, bounds = np.hstack([line.slope, -outer.slope]), np.vstack([line.bounds, outer.bounds])
    return extent(np.eye(len(bounds))[0], matrix, outer.offset - line.offset, bounds)


def covered(family: Family, pieces: Sequence[Family]) -> bool:
    """Whether the pieces surely include all of the family: one alone, or stretches of a line."""
    pieces = [piece for piece in pieces if piece.targets == family.targets]
    if any(contains(piece, family) for piece in pieces):
        return True
    return len(family.parameters) == 1 and gap(family, pieces) is None


def gap(line: Family, pieces: Sequence[Family]) -> Array | None:
    """A parameter of a one-parameter family at which none of these families has its member."""
    overlaps = (_overlap(p, line) for p in pieces if p.parameters and p.targets == line.targets)
    reached, end = line.bounds[0].tolist()
    for low, high in [*sorted(filter(None, overlaps)), (end, end)]:
        if low > reached and not math.isclose(low, reached, rel_tol=TOLERANCE):
            finite = [x for x in (reached, low) if math.isfinite(x)] or [0.0]
            step = 2 * abs(finite[0]) + 1
            return np.array([max(reached, finite[0] - step) + min(low, finite[-1] + step)]) / 2
        reached = max(reached, high)
    return None


def _agreeing(lower: Family, upper: Family) -> tuple[Array, Array, Array]:
    """`matrix`, `base` and `target` for the two families' parameters at which lower ≤ upper."""
    shared = upper.restricted(lower.targets)
    return np.hstack([lower.slope, -shared.slope]), lower.offset, shared.offset


def precedes(lower: Family, upper: Family) -> bool:
    """Whether some member of `upper` extends some member of `lower`."""
    if not set(lower.targets) <= set(upper.targets):
        return False
    return find_point(*_agreeing(lower, upper), np.vstack([lower.bounds, upper.bounds])) is not None


def keeps_order(lower: Family, upper: Family, lower_image: Family, upper_image: Family) -> bool:
    """Whether the images are in order wherever the two families' members are, as some must be."""
    if not set(lower_image.targets) <= set(upper_image.targets):
        return False
    change, base, target = _agreeing(lower_image, upper_image)
    if not change.any():
        return close(base, target)
    matrix, *ends = _agreeing(lower, upper)
    bounds = np.vstack([lower.bounds, upper.bounds])
    point = find_point(matrix, ends[0], ends[1], bounds)
    if point is None or not close(
        base + change @ point, target, np.abs(base) + np.abs(change) @ np.abs(point)
    ):
        return False
    free = null_space(_normalised(matrix, ends[0])[0]) if len(matrix) else np.eye(len(point))
    moving = np.abs(change @ free).max(axis=1, initial=0.0) > TOLERANCE * np.abs(change).max(axis=1)
    # Bounds may pin down what the equations leave free, as where two intervals only touch.
    spans = (extent(row, matrix, ends[1] - ends[0], bounds) for row in change[moving])
    return all(span and math.isclose(*span, rel_tol=TOLERANCE) for span in spans)


def order_pairs(items: Sequence[Family]) -> list[tuple[int, int]]:
    """Every (i, j) with i ≠ j for which a member of item i precedes one of item j."""
    singles = {item.key: k for k, item in enumerate(items) if not item.parameters}
    families = [k for k, item in enumerate(items) if item.parameters]
    sets = {targets: set(targets) for targets in dict.fromkeys(item.targets for item in items)}
    below = {t: [s for s in sets if sets[s] < sets[t]] for t in sets}
    pairs = []
    for j, upper in enumerate(items):
        if not upper.parameters:
            keys = (upper.restricted(targets).key for targets in below[upper.targets])
            pairs += [(singles[key], j) for key in keys if key in singles]
        for i in range(len(items)) if upper.parameters else families:
            if (
                i != j
                and sets[items[i].targets] <= sets[upper.targets]
                and precedes(items[i], upper)
            ):
                pairs.append((i, j))
    return pairs


def _typical(family: Family, rng: np.random.Generator) -> Array:
    """Parameters that are unlikely to be special, yet short to print."""
    low, high = family.bounds.T
    share, size = rng.integers(11, 90, (2, len(low))) / 100
    start = np.where(
        np.isfinite(low), low, np.where(np.isfinite(high), high - 3, np.where(size < 0.4, -3, 0))
    )
    return start + share * np.where(np.isfinite(high - low), high - low, 3.0)


def probes(items: Sequence[Family], rng: np.random.Generator) -> list[Family]:
    """Single interventions that stand for all: typical and extreme members, and their relatives."""
    found = [item for item in items if not item.parameters]
    families = [item for item in items if item.parameters]
    for family in families:
        points = [_typical(family, rng) for _ in range(3 if len(families) <= 20 else 1)]
        if np.isfinite(family.bounds).any():
            sides = [
                np.zeros(len(points[0]), int),
                np.ones(len(points[0]), int),
                *rng.integers(2, size=(2, len(points[0]))),
            ]
            corners = (family.bounds[np.arange(len(side)), side] for side in sides)
            points += [
                np.where(np.isfinite(corner), corner, 10 * np.sign(corner) + points[0])
                for corner in corners
            ]
        found += [family.at(point) for point in points]
    for single, family in product(found[:200], families[:200]):
        smaller, larger = sorted((single.targets, family.targets), key=len)
        if smaller and len(smaller) < len(larger) and set(smaller) <= set(larger):
            ours, theirs = family.restricted(smaller), single.restricted(smaller)
            point = find_point(
                ours.slope, ours.offset, theirs.offset, ours.bounds, _typical(family, rng)
            )
            found += [] if point is None else [family.at(point)]
    return list({single.key: single for single in found}.values())


def far_members(items: Sequence[Family]) -> list[Family]:
    """Members far out along unbounded families, past where another model's bounds may end."""
    endless = [item for item in items if np.isinf(item.bounds).any()]
    sizes = (
        (f, sign * 1e6 * (1 + np.arange(len(f.parameters)))) for f in endless for sign in (1, -1)
    )
    return [family.at(np.clip(size, *family.bounds.T)) for family, size in sizes]
