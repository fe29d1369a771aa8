"""Discovery on simulations and ordinary tables, and LiNGAM beside lingam's DirectLiNGAM.

python -m benchmarks.causal.discovery [kinds | hidden | variations | tables | netsim | large | speed
| real]. With NO_PEERS=1, the last three run Headwater alone.
"""

import re
import sys
import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import headwater as hw
from benchmarks.causal import graphs
from benchmarks.causal.experiments import WITH_PEERS, boss, ours, peer
from benchmarks.causal.graphs import draw_graph, pairs_of, wrong_edges
from benchmarks.common import data_file

# No setting was chosen on these.
SEEDS = range(4000, 4040)
# The known orders, from Carnegie Mellon's example-causal-datasets.
KNOWN_ORDERS = {
    "abalone": "Rings Sex; Shucked Shell Viscera; Whole",
    "airfoil": "Chord Attack Velocity; Frequency Displacement; Pressure",
    "auto_mpg": "modelyear origin weight; cylinders; displacement; horsepower; acceleration mpg",
    "yacht": "len-beam prismatic froude; cent-boy len-disp beam-draught; res-resist",
}


def told(counts):
    """`counts` has the number of edges for each verdict, and for whether they are right."""
    kinds = sorted({verdict for verdict, _ in counts})
    return "; ".join(f"{k}: {counts[k, True]} right, {counts[k, False]} wrong" for k in kinds)


def compare(title, data, truth):
    began = time.process_time()
    model = hw.causal.LiNGAM().fit(data)
    at = model.variables_.index
    counts = Counter((e.verdict, bool(truth[at(e.effect), at(e.cause)])) for e in model.edges_)
    print(
        f"{title}, {np.count_nonzero(truth)} true edges. Extra, missing, reversed: Headwater "
        f"{wrong_edges(model.adjacency_, truth)} in {time.process_time() - began:.2f} CPU s\n"
        f"    {told(counts)}",
        flush=True,
    )
    if WITH_PEERS:
        from lingam import DirectLiNGAM

        began = time.process_time()
        other = DirectLiNGAM().fit(data).adjacency_matrix_
        print(
            f"    DirectLiNGAM {wrong_edges(other, truth)} in {time.process_time() - began:.1f} s"
        )


def speed():
    for seed, (parents, noise) in enumerate([(1, "uniform"), (1.5, "mixed"), (2, "laplace")], 500):
        truth, data = draw_graph(seed, 50, 5000, parents, noise)
        compare(f"50 x 5,000, {noise}", data, truth)


def real():
    cells = pd.read_csv(data_file("sachs/sachs_9_conditions.csv")).iloc[:, :11]
    text = data_file("sachs/ground_truth_20_edges.txt").read_text()
    names, truth = text.splitlines()[1].split(";"), np.zeros((11, 11))
    for cause, effect in re.findall(r"(\w+) --> (\w+)", text):
        truth[names.index(effect), names.index(cause)] = 1
    compare("Sachs", cells, truth)
    compare("Sachs, logarithms", np.log(cells), truth)
    graph = pd.read_csv(data_file("light_tunnel/adjacency_lt_standard.csv"), index_col=0)
    rows = pd.read_csv(data_file("light_tunnel/uniform_reference.csv"))[graph.columns]
    rows = rows.loc[:, rows.nunique() > 1]
    compare("Light tunnel", rows, graph.loc[rows.columns, rows.columns].to_numpy().T)


def tally(system, **options):
    """True edges; then right and wrong ones, among the supported, and with the plausible too."""
    edges = hw.causal.discover(system.data, **system.arguments, **options).edges
    counts = [len(system.edges)]
    for verdicts in (["supported"], ["supported", "plausible"]):
        pairs = pairs_of(edge for edge in edges if edge.verdict in verdicts)
        counts += [len(pairs & system.edges), len(pairs - system.edges)]
    return np.array(counts)


def say(title, counts):
    true, *pairs = counts
    texts = [
        f"{right / true:.0%} of true edges, wrong {wrong} of {right + wrong}"
        for right, wrong in (pairs[:2], pairs[2:])
    ]
    print(f"{title:20} supported: {texts[0]}; with plausible: {texts[1]}", flush=True)
    return counts


def identifiable_share():
    """A bound for "intervened": an edge's cause must be set, or have a parent that is a witness."""
    possible = total = 0
    for seed in SEEDS:
        _, edges, arguments = graphs.draw_system(seed, "intervened", n=5)
        linked = {frozenset(edge) for edge in edges}
        for cause, effect in edges:
            witnesses = [a for a, b in edges if b == cause and {a, effect} not in linked]
            possible += cause in arguments["targets"] or bool(witnesses)
        total += len(edges)
    return possible / total


def kinds():
    systems = {kind: [graphs.draw_system(seed, kind) for seed in SEEDS] for kind in graphs.KINDS}
    say("all", sum(say(kind, sum(map(tally, drawn))) for kind, drawn in systems.items()))
    say("lagged, with lags=1", sum(tally(system, lags=1) for system in systems["lagged"]))
    print(f"At most {identifiable_share():.0%} of the edges of 'intervened' can be supported.")


def hidden():
    """Few edges are supported here, so it takes more systems to count the wrong ones."""
    systems = [graphs.draw_variation(seed, "gaussian-hidden") for seed in range(4000, 4200)]
    say("gaussian-hidden", sum(map(tally, systems)))


def variations():
    draws = {kind: partial(graphs.draw_variation, kind=kind) for kind in graphs.VARIATIONS}
    draws["assay"] = graphs.draw_assay
    say("all", sum(say(k, sum(map(tally, map(draw, SEEDS[:5])))) for k, draw in draws.items()))


def tables():
    """An edge is wrong if it runs against the known order, or from one row to another."""
    for name, order in KNOWN_ORDERS.items():
        table = pd.read_csv(data_file(f"tables/{name}.tsv"), sep="\t")
        tier = {column: k for k, text in enumerate(order.split(";")) for column in text.split()}
        numbers = table.apply(lambda x: x if x.dtype.kind in "if" else pd.factorize(x)[0])
        began = time.process_time()
        for column in numbers:
            HistGradientBoostingRegressor().fit(numbers.drop(columns=column), numbers[column])
        between = time.process_time()
        edges = hw.causal.discover(table).edges
        seconds = time.process_time() - between
        counts = Counter(
            (e.verdict, not (e.lag or tier.get(e.cause, np.nan) > tier.get(e.effect, np.nan)))
            for e in edges
        )
        ratio = seconds / (between - began)
        print(f"{name}: {seconds:.1f} CPU s, {ratio:.1f} times boosting's. {told(counts)}")


def netsim():
    for title, dated in (("as they are", False), ("with a time column", True)):
        counts = Counter()
        for k in range(1, 28, 2):
            rows = np.loadtxt(data_file(f"netsim/sim{k}_gt_processed.csv"), int, delimiter=",")
            truth = {(str(cause), str(effect)) for effect, cause, _ in rows}
            series = pd.read_csv(data_file(f"netsim/timeseries{k}.csv"))
            edges = hw.causal.discover(series.assign(time=series.index) if dated else series).edges
            counts.update((e.verdict, (e.cause, e.effect) in truth) for e in edges)
        print(f"NetSim, {title}. {told(counts)}", flush=True)


def large():
    effects, values = draw_graph(1000, 100, 5000, noise="gaussian")
    names = [f"X{k}" for k in range(100)]
    truth = {(names[j], names[i]) for i, j in np.argwhere(effects)}
    print(f"100 variables, 5,000 rows, linear Gaussian: {len(truth)} true edges")
    ours(values, truth)
    peer("BOSS", lambda: boss(values), names, truth)


if __name__ == "__main__":
    warnings.simplefilter("ignore", hw.HeadwaterWarning)
    hw.causal.discover(draw_graph(0, 4, 500)[1])  # loads the compiled kernels
    parts = {
        part.__name__: part
        for part in (kinds, hidden, variations, tables, netsim, large, speed, real)
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
