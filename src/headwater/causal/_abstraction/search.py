"""Choose an image for every micro intervention so that ω keeps the order and is onto."""

from collections.abc import Iterator, Sequence

from headwater.causal._abstraction.coverage import covered, keeps_order
from headwater.causal._scm.geometry import order_pairs
from headwater.causal._scm.interventions import Family

_MOST_STEPS = 50_000

Domains = list[list[int]]


class SearchLimitError(Exception):
    """There were too many choices to try them all."""


class OmegaSearch:
    """`options[i]` are the images under which item i's distributions match."""

    def __init__(self, items: Sequence[Family], options: Sequence[Sequence[Family]]) -> None:
        self.items, self.options, self.pairs = items, options, order_pairs(items)
        self.links: list[list[tuple[int, set[tuple[int, int]]]]] = [[] for _ in items]
        self._covered: dict[object, bool] = {}
        for i, j in self.pairs:
            fitting = {
                (a, b)
                for a, lower in enumerate(options[i])
                for b, upper in enumerate(options[j])
                if keeps_order(items[i], items[j], lower, upper)
            }
            self.links[i].append((j, fitting))
            self.links[j].append((i, {(b, a) for a, b in fitting}))

    def broken_pair(self) -> tuple[int, int] | None:
        """Two items in order, no two of whose images are."""
        unfit = {
            (i, j) for i, links in enumerate(self.links) for j, fitting in links if not fitting
        }
        return next((pair for pair in self.pairs if pair in unfit), None)

    def _propagate(self, domains: Domains, changed: list[int]) -> bool:
        while changed:
            for j, fitting in self.links[i := changed.pop()]:
                kept = [b for b in domains[j] if any((a, b) in fitting for a in domains[i])]
                if not kept:
                    return False
                if len(kept) < len(domains[j]):
                    domains[j] = kept
                    changed.append(j)
        return True

    def missed(self, required: Sequence[Family], domains: Domains | None = None) -> Family | None:
        """A required macro item that the images still open do not surely cover."""
        chosen = domains or [list(range(len(own))) for own in self.options]
        images = {(o := self.options[i][a]).key: o for i, own in enumerate(chosen) for a in own}
        for family in (f for f in required if f.key not in images):
            pieces = {key: o for key, o in images.items() if o.targets == family.targets}
            if (key := (family.key, *pieces)) not in self._covered:
                self._covered[key] = covered(family, list(pieces.values()))
            if not self._covered[key]:
                return family
        return None

    def solve(self, required: Sequence[Family]) -> list[Family] | None:
        """Images that keep the order and cover all that is required, or None if there are none."""
        start = [list(range(len(own))) for own in self.options]
        stack = [(start, list(range(len(start))))] if all(start) else []
        for _ in range(_MOST_STEPS):
            if not stack:
                return None
            domains, changed = stack.pop()
            if not self._propagate(domains, changed) or self.missed(required, domains):
                continue
            open_ = next((i for i, own in enumerate(domains) if len(own) > 1), None)
            if open_ is None:
                return [own[a] for own, (a,) in zip(self.options, domains, strict=True)]
            stack += [
                ([*domains[:open_], [a], *domains[open_ + 1 :]], [open_])
                for a in reversed(domains[open_])
            ]
        raise SearchLimitError

    def _extensions(self, chosen: dict[int, int], i: int) -> Iterator[dict[int, int]]:
        yield chosen
        for a in reversed(range(len(self.options[i]))):
            if all((a, chosen[j]) in fitting for j, fitting in self.links[i] if j in chosen):
                yield chosen | {i: a}

    def largest(self) -> tuple[list[int], bool]:
        """The most items that have images in order, and whether the search was complete."""
        possible = [i for i, own in enumerate(self.options) if own]

        def free(i: int) -> bool:
            return all(
                len(fit) == len(self.options[i]) * len(self.options[j]) for j, fit in self.links[i]
            )

        safe = set(filter(free, possible))
        contested = [i for i in possible if i not in safe]
        best: dict[int, int] = {}
        stack = [(0, best)]
        for _ in range(_MOST_STEPS):
            if not stack:
                break
            depth, chosen = stack.pop()
            best = max(best, chosen, key=len)
            if len(chosen) + len(contested) - depth > len(best):
                stack += [(depth + 1, more) for more in self._extensions(chosen, contested[depth])]
        return sorted({*safe, *best}), not stack
