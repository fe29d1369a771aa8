"""hw.causal.discover on real data, beside causal-learn and gies.

python -m benchmarks.causal.experiments [tunnel | discrete | continuous | knockouts]

A peer's undirected edge counts as right if either direction is true. Headwater's ambiguous edges
count in the direction that they are listed in.
"""

import io
import os
import random
import re
import sys
import time
import warnings
from collections import Counter
from contextlib import redirect_stdout
from importlib import import_module

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import headwater as hw
from benchmarks.causal.graphs import errors, pairs_of
from benchmarks.common import data_file

PROTEINS = ["raf", "mek", "plc", "pip2", "pip3", "erk", "akt", "pka", "pkc", "p38", "jnk"]
# What each reagent was meant to act on.
REAGENTS = {
    "cd3cd28+aktinhib": ["akt"],
    "cd3cd28+g0076": ["pkc"],
    "cd3cd28+psitect": ["pip2"],
    "cd3cd28+u0126": ["mek"],
    "cd3cd28+ly": ["pip3"],
    "pma": ["pkc"],
    "b2camp": ["pka"],
}
WITH_PEERS = not os.environ.get("NO_PEERS")


def line(title, found, truth, seconds):
    right, missing, extra, turned = errors(found, truth)
    print(
        f"  {title:32} right {right}; missing {missing} + extra {extra} + reversed {turned} = "
        f"{missing + extra + turned}; precision {right / max(len(found), 1):.2f}, recall "
        f"{right / len(truth):.2f}, F1 {2 * right / (len(found) + len(truth)):.2f}; "
        f"{seconds:.1f} CPU s",
        flush=True,
    )


def ours(data, truth, title="Headwater", **arguments):
    began = time.process_time()
    result = hw.causal.discover(data, **arguments)
    line(title, pairs_of(result.edges), truth, time.process_time() - began)
    turned = [edge for edge in result.edges if (edge.effect, edge.cause) in truth]
    print(f"    {sum(not edge.directed for edge in turned)} of those reversed are undirected")
    right = [(edge.cause, edge.effect) in truth for edge in result.edges]
    area = np.nan if all(right) else roc_auc_score(right, [e.confidence for e in result.edges])
    tally = Counter(zip((edge.verdict for edge in result.edges), right, strict=True))
    print(
        f"    {result.model}; {len(result.confounded)} confounded; by confidence "
        f"{''.join('+' if ok else '-' for ok in right)}, AUC {area:.2f}; "
        + ", ".join(
            f"{n} {verdict} {'right' if ok else 'wrong'}" for (verdict, ok), n in tally.items()
        )
    )


def peer(title, search, names, truth):
    """`search` gives a matrix that has [i, j] for an edge from i to j, and both if undirected."""
    if not WITH_PEERS:
        return
    random.seed(0)
    began = time.process_time()
    with redirect_stdout(io.StringIO()):
        matrix = search()
    found = {(names[i], names[j]) for i, j in np.argwhere(matrix)}
    title += f" ({sum(edge[::-1] in found for edge in found) // 2} undirected)"
    found -= {
        (a, b)
        for a, b in found
        if (b, a) in found and ((b, a) in truth or ((a, b) not in truth and a > b))
    }
    line(title, found, truth, time.process_time() - began)


def boss(values):
    from causallearn.search.PermutationBased.BOSS import boss

    return boss(standardised(values), verbose=False).graph == -1


def standardised(values):
    return np.asarray((values - values.mean(axis=0)) / values.std(axis=0))


def tunnel():
    from causallearn.search.ConstraintBased.PC import pc
    from causallearn.search.PermutationBased.GRaSP import grasp
    from causallearn.search.ScoreBased.GES import ges

    graph = pd.read_csv(data_file("light_tunnel/adjacency_lt_standard.csv"), index_col=0)
    rows = pd.read_csv(data_file("light_tunnel/uniform_reference.csv"))[graph.columns]
    rows = rows.loc[:, rows.nunique() > 1]
    names, values = list(rows.columns), standardised(rows)
    truth = {(a, b) for a in names for b in names if graph.loc[a, b]}
    print(f"Light tunnel: {len(names)} columns, {len(truth)} true edges")
    ours(rows, truth)
    peer("BOSS", lambda: boss(values), names, truth)
    peer("GRaSP", lambda: grasp(values, verbose=False).graph == -1, names, truth)
    peer("GES", lambda: ges(values)["G"].graph == -1, names, truth)
    peer("PC", lambda: pc(values, 0.01, show_progress=False).G.graph == -1, names, truth)


def consensus():
    text = data_file("sachs/ground_truth_20_edges.txt").read_text()
    return set(re.findall(r"(\w+) --> (\w+)", text))


def discrete():
    cells = pd.read_csv(data_file("sachs/sachs.interventional.txt"), sep=r"\s+")
    cells.columns = [*PROTEINS, "INT"]
    print("Sachs, discretised: 20 true edges")
    ours(cells, consensus(), by="INT", targets={k: [PROTEINS[k - 1]] for k in set(cells.INT) - {0}})


def continuous():
    cells = pd.read_csv(data_file("sachs/sachs_9_conditions.csv")).drop(columns="condition_id")
    cells.columns, truth = [*PROTEINS, "condition"], consensus()
    print("Sachs, nine conditions: 20 true edges")
    ours(cells, truth, by="condition", targets=REAGENTS)
    for scale, values in (("", cells[PROTEINS]), (", logarithms", np.log(cells[PROTEINS]))):
        groups = dict(list(values.groupby(cells.condition, sort=False)))
        data = [rows.to_numpy() for rows in groups.values()]
        aims = [[PROTEINS.index(k) for k in REAGENTS.get(name, [])] for name in groups]
        peer(f"BOSS{scale}", lambda values=values: boss(values), PROTEINS, truth)
        peer(
            f"gies{scale}",
            lambda data=data, aims=aims: import_module("gies").fit_bic(data, aims)[0],
            PROTEINS,
            truth,
        )


def knockouts():
    """Every other knock-out is held out, and the model predicts how each moves the other genes."""
    saved = np.load(data_file("perturb_seq/dixit.npz"))
    target, names = saved["target"], [*map(str, saved["genes"]), "control"]
    cells = pd.DataFrame(saved["counts"], columns=names[:-1])
    cells = cells.loc[:, cells.mean() > 0.5]  # the rarer genes are mostly 0
    genes, cells["condition"] = list(cells.columns), np.array(names)[target]
    held_out = [gene for gene in genes if gene in set(cells.condition)][::2]
    rest = cells[~cells.condition.isin(held_out)].groupby("condition").head(300)
    aims = {name: [name] for name in set(rest.condition) & set(genes)}
    result = hw.causal.discover(rest, by="condition", targets=aims)
    print(f"Held out {held_out}. {result.summary()}", flush=True)
    model, said, seen, chance = result.to_sem(), [], [], []
    control, before = np.log1p(cells[genes][target < 0]), model.sample(20_000, random_state=0)
    for gene in held_out:
        others = [name for name in genes if name != gene]
        after = model.do({gene: 0}).sample(20_000, random_state=0)
        held = np.log1p(cells[others][cells.condition == gene])
        said.append((np.log1p(after) - np.log1p(before))[others].mean())
        seen.append(held.mean() - control[others].mean())
        chance.append(held.var() / len(held) + control[others].var() / len(control))
    said, seen, chance = map(np.concatenate, (said, seen, chance))
    clear = np.abs(seen) > 3 * np.sqrt(chance)
    print(
        f"Perturb-seq: correlation of predicted and observed shifts "
        f"{np.corrcoef(said, seen)[0, 1]:.2f}; "
        f"root mean square error {np.sqrt(np.mean((said - seen) ** 2)):.3f}, against "
        f"{np.sqrt(np.mean(seen**2)):.3f} for no change and "
        f"{np.sqrt(chance.mean()):.3f} from sampling; "
        f"AUC for the {clear.sum()} clear shifts of {len(clear)}: "
        f"{roc_auc_score(clear, np.abs(said)):.2f}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {part.__name__: part for part in (tunnel, discrete, continuous, knockouts)}
    for name in sys.argv[1:] or parts:
        parts[name]()
