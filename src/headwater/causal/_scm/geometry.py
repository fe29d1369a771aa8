"""Questions about families of interventions, answered for all their members at once.

A family is the image of a box under an affine map, so each is linear algebra within bounds.
One intervention precedes another if the other sets the same targets to the same values, and more.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.linalg import lstsq
from numpy.random import Generator
from scipy.linalg import null_space
from scipy.optimize import lsq_linear

from headwater.causal._scm.interventions import Family
from headwater.core.arrays import Array

TOLERANCE = 1e-9  # a proof takes numbers to be equal within this share of their size
FINE = 1e-11  # the same for means and set values, whose size may be an offset, as a time stamp's is
_MOST_CORNERS = 256
_MOST_RELATED = 200  # interventions and families among which `probes` looks for pairs in order

Families = Sequence[Family]


def close(a: Array, b: Array, scale: Array | float = 0.0, tolerance: float = TOLERANCE) -> bool:
    return bool((abs(a - b) <= tolerance * np.maximum(np.maximum(abs(a), abs(b)), scale)).all())


def row_sizes(matrix: Array) -> Array:
    """A column to divide by, so that each row's largest entry is 1."""
    sizes = abs(matrix).max(axis=1, initial=0.0, keepdims=True)
    return np.where(sizes > 0, sizes, 1.0)


def _find_point(
    matrix: Array, base: Array, target: Array, bounds: Array, near: Array | float = 0.0
) -> Array | None:
    """A point within bounds at which `base + matrix @ point` is `target`, if there is one."""
    start = near + np.zeros(len(bounds))
    sizes = row_sizes(matrix)
    wanted = (target - base - matrix @ start) / sizes[:, 0]
    # The solver's tolerance is absolute, so it is set aside: it stops when it gains no more.
    steps = 5 * (len(start) + 1)
    fit = lsq_linear(matrix / sizes, wanted, bounds.T - start, "bvls", tol=1e-100, max_iter=steps)
    point = np.clip(start + fit.x, *bounds.T)
    reach = abs(point) + 1e-4 * np.abs([*point, *start, 0]).max()
    return point if close(base + matrix @ point, target, abs(base) + abs(matrix) @ reach) else None


def locate(family: Family, single: Family, near: Array | float = 0.0) -> Array | None:
    """The parameters at which the family is this intervention."""
    if family.targets != single.targets:
        return None
    if not family.parameters:
        return np.zeros(0) if close(family.offset, single.offset, tolerance=FINE) else None
    return _find_point(family.slope, family.offset, single.offset, family.bounds, near)


def has_member(family: Family, single: Family) -> bool:
    return locate(family, single) is not None


def contains(outer: Family, inner: Family) -> bool:
    """Whether all of `inner` is surely in `outer`: its corners, and its endless directions."""
    if outer.targets != inner.targets:
        return False
    if not inner.targets or outer == inner:
        return True
    if not inner.parameters:
        return has_member(outer, inner)
    if not np.isfinite(outer.bounds).any():
        both = np.hstack([outer.slope, inner.slope])
        ours, theirs = np.hsplit(both / row_sizes(both), [len(outer.parameters)])
        spanned = close(ours @ lstsq(ours, theirs)[0], theirs, abs(theirs).max(axis=0))
        return spanned and has_member(outer, inner.at(inner.nearest(0.0)))
    ends = [list(filter(math.isfinite, pair)) or [0.0] for pair in inner.bounds]
    if math.prod(map(len, ends)) > _MOST_CORNERS:
        return False
    endless = np.isinf(outer.bounds).any(axis=1)
    cone = np.where(np.isinf(outer.bounds), outer.bounds, 0.0)[endless]
    directions = (
        np.sign(inner.bounds[k, end]) * inner.slope[:, k]
        for k, end in np.argwhere(np.isinf(inner.bounds))
    )
    return all(has_member(outer, inner.at(corner)) for corner in product(*ends)) and all(
        _find_point(outer.slope[:, endless], 0 * direction, direction, cone) is not None
        for direction in directions
    )


def _difference(lower: Family, upper: Family) -> tuple[Array, Array, Array, Array]:
    """The arguments of `_find_point` for both families' parameters, at which lower ≤ upper."""
    shared = upper.restricted(lower.targets)
    bounds = np.vstack([lower.bounds, upper.bounds])
    return np.hstack([lower.slope, -shared.slope]), lower.offset, shared.offset, bounds


def keeps_order(lower: Family, upper: Family, lower_image: Family, upper_image: Family) -> bool:
    """Whether the images are in order wherever the two families' members are, as some must be.

    It does not see bounds that leave less freedom than the equations do.
    """
    change, base, target, _ = _difference(lower_image, upper_image)
    if not change.any():
        return close(base, target)
    equations = _difference(lower, upper)
    point = _find_point(*equations)
    if point is None:
        return False
    matrix = np.vstack([equations[0], 0 * point])
    moves = change / row_sizes(change) @ null_space(matrix / row_sizes(matrix))
    scale = abs(base) + abs(change) @ abs(point)
    return close(base + change @ point, target, scale) and close(moves, 0 * moves, 1.0)


def order_pairs(items: Families) -> list[tuple[int, int]]:
    """Every (i, j) with i ≠ j for which a member of item i precedes one of item j."""
    singles = {item: k for k, item in enumerate(items) if not item.parameters}
    families = [k for k, item in enumerate(items) if item.parameters]
    sets = {item.targets: set(item.targets) for item in items}
    below = {upper: [lower for lower in sets if sets[lower] < sets[upper]] for upper in sets}
    pairs = []
    for j, upper in enumerate(items):
        if not upper.parameters:
            parts = map(upper.restricted, below[upper.targets])
            pairs += [(singles[part], j) for part in parts if part in singles]
        for i in range(len(items)) if upper.parameters else families:
            is_below = i != j and sets[items[i].targets] <= sets[upper.targets]
            if is_below and _find_point(*_difference(items[i], upper)) is not None:
                pairs.append((i, j))
    return pairs


def _typical(family: Family, rng: Generator) -> Array:
    """Parameters that are unlikely to be special, yet short to print."""
    low, high = family.bounds.T
    share, side = rng.integers(11, 90, (2, len(low))) / 100
    start = np.select([np.isfinite(low), np.isfinite(high), side < 0.4], [low, high - 3, -3])
    return start + share * np.nan_to_num(high - low, posinf=3.0)


def probes(items: Families, rng: Generator) -> list[Family]:
    """Single interventions that stand for all: typical and extreme members, and their relatives."""
    singles = [item for item in items if not item.parameters]
    families = [item for item in items if item.parameters]
    for family in families:
        points = [_typical(family, rng) for _ in range(3 if len(families) <= 20 else 1)]
        if np.isfinite(family.bounds).any():
            for side in (0, 1, *rng.integers(2, size=(2, len(family.bounds)))):
                corner = np.where(side, *family.bounds.T[::-1])
                points.append(np.where(np.isinf(corner), 10 * np.sign(corner) + points[0], corner))
        singles += map(family.at, points)
    for single, family in product(singles[:_MOST_RELATED], families[:_MOST_RELATED]):
        smaller, larger = sorted((set(single.targets), set(family.targets)), key=len)
        if set() < smaller < larger:
            shared = family.restricted(smaller), single.restricted(smaller)
            point = locate(*shared, _typical(family, rng))
            if point is not None:
                singles.append(family.at(point))
    return list(dict.fromkeys(singles))


def far_members(items: Families) -> list[Family]:
    """Members far out along unbounded families, past where another model's bounds may end."""
    return [
        family.at(family.nearest(size * (1 + np.arange(len(family.bounds)))))
        for family in items
        if np.isinf(family.bounds).any()
        for size in (1e6, -1e6)
    ]
