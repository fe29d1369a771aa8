"""`align` on known algorithms, and beside pyvene: python -m benchmarks.causal.networks [PART...]"""

import copy
import sys
import time
import warnings
from collections import Counter
from functools import cache, partial
from unittest import mock

import numpy as np
import torch

import headwater as hw
from headwater.causal._alignment.subspaces import Subspaces
from tests.causal import networks as known

SEEDS = range(100, 103)
trained = cache(known.equality_network)


def aligned(network, inputs, macro, values, **options):
    start = time.process_time()
    found = hw.causal.align(network, inputs, macro, values, output="Y", **options)
    return found, time.process_time() - start


def show(title, found, seconds):
    controls = np.round(list(found.controls.values()), 2)
    print(f"{title}: {found.verdict}, {found.accuracy:.3f}, controls {controls}, {seconds:.1f} s")


def right():
    for seed in SEEDS:
        for width in (16, 256):
            network, x, values = known.planted(seed, width)
            options = {"layer": "hidden", "variable": "S"}
            show(f"planted in {width}", *aligned(network, x, known.PLANTED, values, **options))
        x, values = known.equality_data(2000, np.random.default_rng(seed), 4)
        for width in (16, 64):
            options = {"layer": "0", "variable": "L", "dimensions": width // 2}
            found = aligned(trained(seed, width), x, known.EQUALITY, values, **options)
            show(f"equality, width {width}", *found)


def wrong():
    """Another route gives the right answers through a variable that the network does not have."""
    verdicts = Counter()
    for seed in SEEDS:
        network, x, values = known.planted(seed)
        for s, y in (("xor(A, C)", "where(B, S, C)"), ("A or B", "xor(S, A != B, C)")):
            macro = known.algorithm(S=s, Y=y)
            for size in (1, 4):
                options = {"layer": "hidden", "variable": "S", "dimensions": size}
                verdicts[
                    "another route", aligned(network, x, macro, values, **options)[0].verdict
                ] += 1
        x, values = known.equality_data(2000, np.random.default_rng(seed), 4)
        cases = {
            "another route": (
                trained(seed, 64),
                known.algorithm("WX", L="W or X", Y="not L or W and X"),
            ),
            "another task": (trained(seed, 64), known.algorithm("WX", L="W", Y="L and X")),
            "untrained": (known.equality_network(seed, 64, steps=0), known.EQUALITY),
        }
        for title, (network, macro) in cases.items():
            options = {"layer": "0", "variable": "L", "dimensions": 32}
            verdicts[title, aligned(network, x, macro, values, **options)[0].verdict] += 1
        print(f"up to seed {seed}: {dict(verdicts)}", flush=True)


class ByKeyword(torch.nn.Module):
    """pyvene passes inputs by keyword, and reads `config`."""

    def __init__(self, network):
        super().__init__()
        self.network, self.config = network, None

    def forward(self, x):
        return self.network(x)


def by_pyvene(run, swap, table, taken, goal, batch, steps, tested):
    """Its low-rank search, stopped once it is as accurate as ours. Its tests are not timed.

    `run(base, source)` gives logits, and `table[base, taken[source]]` is the class wanted.
    """
    rng, cut = np.random.default_rng(0), int(0.6 * len(taken))
    order = rng.permutation(len(taken))
    base, source = rng.choice(order[cut:], (2, 10 * tested))
    changed = np.flatnonzero(table[base, taken[source]] != table[base, taken[base]])[:tested]
    base, source, best, spent = base[changed], source[changed], 0.0, 0.0
    optimiser = torch.optim.Adam(swap.parameters(), swap.rate)
    for step in range(1, steps + 1):
        start = time.process_time()
        optimiser.param_groups[0]["lr"] = swap.rate * (1 - (step - 1) / steps)
        b, s = rng.choice(order[:cut], (2, batch))
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(run(b, s), torch.tensor(table[b, taken[s]])).backward()
        optimiser.step()
        spent += time.process_time() - start
        if step % (steps // 40) == 0:
            with torch.no_grad():
                answers = run(base, source).argmax(dim=1).numpy()
            if (best := max(best, (answers == table[base, taken[source]]).mean())) >= goal:
                break
    return best, spent


def beside(title, ours, make, rates, *more):
    """Our search alone, our whole call with its controls, and pyvene at its best rate."""
    searches, search = [], Subspaces.search

    def timed(*args):
        start = time.process_time()
        found = search(*args)
        searches.append(time.process_time() - start)
        return found

    with mock.patch.object(Subspaces, "search", timed):
        found, whole = ours()
    goal, results = found.accuracy - 0.005, []
    for rate in rates:
        torch.manual_seed(0)
        run, swap = make()
        swap.rate = rate
        results.append(by_pyvene(run, swap, *more[:2], goal, *more[2:]))
    accuracy, seconds = max(results, key=lambda result: (min(result[0], goal), -result[1]))
    print(
        f"{title}: {found.accuracy:.3f} in {searches[0]:.2f} s, {whole:.2f} s with tests and "
        f"controls; pyvene {accuracy:.3f} in {seconds:.2f} s; ratio {seconds / searches[0]:.1f}",
        flush=True,
    )


def peer():
    import pyvene

    def compare(title, network, x, macro, values, layer, variable, width, size, table, taken):
        def make():
            swap = pyvene.LowRankRotatedSpaceIntervention(embed_dim=width, low_rank_dimension=size)
            site = {"component": f"network.{layer}.output", "intervention": swap}
            model = pyvene.IntervenableModel(site, ByKeyword(copy.deepcopy(network)))
            model.disable_model_gradients()
            return lambda b, s: model({"x": x[b]}, [{"x": x[s]}])[1], swap

        ours = partial(aligned, network, x, macro, values, layer=layer, variable=variable)
        more = table.astype(int), taken.to_numpy(int), 256, 1000, 2000
        beside(title, partial(ours, dimensions=size), make, (0.01, 0.03), *more)

    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its first use imports much
    network, x, values = known.planted(SEEDS[0], 256)
    aligned(network, x[:100], known.PLANTED, values[:100], layer="hidden", variable="S", steps=1)
    table, taken = np.c_[values.C, ~values.C], values.A & values.B
    compare(
        "planted",
        network,
        torch.tensor(x),
        known.PLANTED,
        values,
        "hidden",
        "S",
        256,
        1,
        table,
        taken,
    )
    x, values = known.equality_data(2000, np.random.default_rng(SEEDS[0]), 4)
    table = np.c_[~values.X, values.X]
    compare(
        "equality",
        trained(SEEDS[0], 64),
        x,
        known.EQUALITY,
        values,
        "0",
        "L",
        64,
        32,
        table,
        values.W,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", hw.HeadwaterWarning)
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (right, wrong, peer)}
    for name in sys.argv[1:] or parts:
        parts[name]()
