"""`CausalICA` and `discover(latent=True)`: accuracy, speed, verdicts, edges and real data.

Give words of the parts or problems to run, such as `speed`, `real` or `sprites`; by default all.
"""

import time
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.decomposition import FastICA
from threadpoolctl import threadpool_limits

import headwater as hw
from benchmarks.common import FIGURES, chosen, data_file, matched, seeds
from headwater.core.arrays import cross_correlation, standardise
from headwater.core.stats.marginals import ranked
from headwater.plot.discovery import condition_effects
from tests.causal.interventions import mixture, sprites, variables

RIGHT = 0.9  # the least correlation of a right variable with a true one
PAIRS = [[0, 1], [1, 2], [2], [3], [4]]
SENSORS = ["ir_1", "vis_1", "ir_2", "vis_2", "ir_3", "vis_3", "current"]


def causes(seed, **settings):
    return hw.datasets.latent_causes(**settings, random_state=seed)


def skewed(seed):
    rng = np.random.default_rng([seed, 1])
    return mixture(seed, draw=lambda size: rng.exponential(size=size) - 1)


# Each problem, and how many seeds it gets.
PROBLEMS = {
    "linear, 5 in 20": (causes, 40),
    "linear, 20 in 80": (partial(causes, d=20, n_channels=80), 5),
    "linear, narrower variance only": (partial(mixture, spreads=(0.3, 0.6)), 20),
    "linear, wider variance only": (partial(mixture, spreads=(2, 3)), 20),
    "linear, noise of 0.3": (partial(causes, noise=0.3), 20),
    "linear, 200 rows a condition": (partial(causes, n=200), 20),
    "linear, skewed noise": (skewed, 20),
    "linear, repeats and placebos": (partial(mixture, targets=[*PAIRS[2:], [0], [1], [2], []]), 20),
    "linear, soft": (partial(causes, soft=True), 40),
    "linear, 2 untouched": (partial(causes, untouched=2), 40),
    "linear, two conditions set two": (partial(mixture, targets=PAIRS), 40),
    "linear, weakened to 0.6": (partial(mixture, soft=0.6), 20),
    "linear, weakened to 0.8": (partial(mixture, soft=0.8), 20),
    "bent": (partial(causes, layers=3), 5),
    "bent, soft": (partial(causes, layers=3, soft=True), 3),
    "bent, 2 untouched": (partial(causes, layers=3, untouched=2), 3),
    "sprites": (sprites, 2),
}


def cpu_time(function, *args):
    began = time.process_time()
    result = function(*args)
    return time.process_time() - began, result


def scored(problem, seed):
    """The matched correlation, and counts of the variables, edges and conditions."""
    truth, observed, conditions, edges = problem
    result = hw.causal.discover(observed, conditions, latent=True, random_state=seed)
    kept = result.latents.notna().all(axis=1).to_numpy()
    truth, latents = truth[kept], result.latents[kept].to_numpy()
    match = abs(cross_correlation(ranked(latents), ranked(truth)))
    counts = Counter(fits=1, counted=latents.shape[1] == truth.shape[1], edges=len(edges))
    for best, finding in zip(match.max(axis=1), result.audit.findings, strict=True):
        counts[f"{'right' if best >= RIGHT else 'wrong'} {finding.verdict}"] += 1
        counts["limit too high"] += finding.purity_lower > best
    true_one = dict(zip(result.latents, match.argmax(axis=1).tolist(), strict=True))
    drawn = {(true_one[edge.cause], true_one[edge.effect]): edge for edge in result.edges}
    counts["wrong or missing edges"] = len(edges ^ set(drawn))
    for link, edge in drawn.items():
        counts[f"{'right' if link in edges else 'wrong'} supported edges"] += (
            edge.verdict == "supported"
        )
    counts.update(condition.verdict for condition in result.conditions)
    return matched(latents, truth, rank=True).mean(), counts


def accuracy(name):
    draw, count = PROBLEMS[name]
    runs = [cpu_time(scored, draw(seed), seed) for seed in seeds(count)]
    scores, total = [score for _, (score, _) in runs], sum((c for _, (_, c) in runs), Counter())
    seconds = np.median([seconds for seconds, _ in runs])
    print(f"{name}: median {np.median(scores):.4f}, least {min(scores):.4f}, {seconds:.1f} CPU s")
    print("   ", ", ".join(f"{key} {value}" for key, value in sorted(total.items())), flush=True)


def speed():
    """FastICA is told the number of variables, and CausalICA is not."""
    for d, channels in ((5, 20), (20, 80)):
        rows = []
        for seed in seeds(5):
            truth, x, conditions, _ = causes(seed, d=d, n_channels=channels)
            ours = cpu_time(hw.CausalICA().fit_transform, x, conditions)
            theirs = cpu_time(FastICA(d, random_state=seed).fit_transform, x)
            scores = (matched(found, truth, rank=True).mean() for _, found in (ours, theirs))
            rows.append([ours[0] / theirs[0], *scores])
        ratio, ours, theirs = np.median(rows, axis=0)
        print(f"{d} in {channels}: {ours:.4f} against {theirs:.4f}, in {ratio:.2f} of the time")


def pair():
    """The means under two interventions at once, which the fit saw only one at a time."""
    errors, naive = [], []
    for seed in seeds(20):
        rng = np.random.default_rng(seed)
        z, conditions, _ = variables(rng, 5, 2000, [[j] for j in range(5)])
        x = z @ rng.normal(size=(5, 20)) + 0.1 * rng.normal(size=(len(z), 20))
        result = hw.causal.discover(x, conditions, latent=True, random_state=seed)
        # The truth follows from the true variables' regressions on their predecessors.
        means = np.array([z[conditions == k].mean(axis=0) for k in range(6)])
        expected = np.zeros(5)
        for j in range(5):
            intact = np.c_[np.ones(len(z)), z[:, : j + 1]][conditions != j + 1]
            slopes = np.linalg.lstsq(intact[:, :-1], intact[:, -1])[0]
            expected[j] = means[j + 1, j] if j in (0, 2) else slopes @ np.r_[1, expected[:j]]
        signs = np.sign(cross_correlation(z, result.latents.to_numpy()).diagonal())
        predicted = result.under(1, 3).sample(20_000, random_state=0).mean().to_numpy()
        offset = signs * result.latents[conditions == 0].mean().to_numpy() - means[0]
        errors.append(abs(signs * predicted - offset - expected).max())
        naive.append(abs(means[1] + means[3] - means[0] - expected).max())
    print(
        f"pair: largest error {np.median(errors):.3f}; adding both effects {np.median(naive):.3f}"
    )


def real():
    sachs = pd.read_csv(data_file("sachs/sachs_9_conditions.csv"))
    rng, proteins = np.random.default_rng(0), standardise(np.log(sachs.iloc[:, :11].to_numpy()))
    mixed = proteins @ rng.normal(size=(11, 30)) + 0.05 * rng.normal(size=(len(sachs), 30))
    cells = np.load(data_file("perturb_seq/dixit.npz"))
    files = sorted(
        data_file("light_tunnel").glob("uniform_*.csv"), key=lambda p: "ref" not in p.stem
    )
    tunnel = {path.stem.removeprefix("uniform_"): pd.read_csv(path) for path in files}
    for name, data in {
        "Sachs, mixed": (mixed, sachs.condition),
        "Perturb-seq": (cells["counts"], cells["target"]),
        "light tunnel": (tunnel,),
        "its sensors": ({name: table[SENSORS] for name, table in tunnel.items()},),
    }.items():
        result = hw.causal.discover(*data, latent=True)
        print(f"{name} ({result.encoder.mixing_kind_}): {result.summary}", flush=True)


def figure():
    """The tutorial's picture."""
    _, x, conditions, _ = causes(2, untouched=1)
    names = np.array(["control", "drug A", "drug B", "drug C", "drug D"])[conditions]
    page = Figure()
    condition_effects(hw.causal.discover(x, names, latent=True), page)
    page.savefig(FIGURES / "hidden-variables.png", dpi=90)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # FastICA seldom converges on these
    parts = {name: partial(accuracy, name) for name in PROBLEMS}
    parts |= {"speed": speed, "pair": pair, "real": real, "figure": figure}
    with threadpool_limits(1):
        for name in chosen(parts):
            parts[name]()
