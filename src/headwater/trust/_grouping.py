"""Gather doubtful components into groups, keeping stable groups as small as the evidence allows."""

from collections.abc import Callable

import numpy as np

from headwater.core.arrays import Array

_WEAK_LINK = 0.05
_MINOR_SHARE = 0.6


def find_groups(
    certain: Array, dependence: Array, closest: Array, is_stable: Callable[[Array], bool]
) -> list[Array]:
    """Merge components along three kinds of link, given as square matrices, in this order.

    `certain` links always merge. Links of `dependence` (0 for none) merge strongest first; but a
    strong source, such as a heart, leaks weakly into everything and would swallow every other
    group, so a stable group ignores a weak link that is minor beside its own. `closest` links
    merge only what is not in a stable group by then.
    """
    label = np.arange(len(certain))

    def members(k: int) -> Array:
        return np.flatnonzero(label == label[k])

    def settled(k: int) -> bool:
        return len(members(k)) > 1 and is_stable(members(k))

    def ignores(k: int, size: float) -> bool:
        own = dependence[np.ix_(members(k), members(k))].max()
        return size < min(_WEAK_LINK, _MINOR_SHARE * own) and settled(k)

    for i, j in np.argwhere(certain):
        label[members(j)] = label[i]
    for i, j in sorted(np.argwhere(np.triu(dependence)), key=lambda pair: -dependence[*pair]):
        if label[i] != label[j] and not any(ignores(k, dependence[i, j]) for k in (i, j)):
            label[members(j)] = label[i]
    for i, j in np.argwhere(closest):
        if label[i] != label[j] and not settled(i) and not settled(j):
            label[members(j)] = label[i]
    groups = [members(k) for k in range(len(label))]
    return [group for k, group in enumerate(groups) if len(group) > 1 and group[0] == k]
