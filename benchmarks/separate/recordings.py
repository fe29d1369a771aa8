"""Real recordings with a known answer: python -m benchmarks.separate.recordings [NAME...]

Settings are the defaults. Each figure is scored on data that the fit did not see, except for the
foetal beats, whose labels no fit sees at all.
"""

import time
import warnings

import matplotlib.pyplot as plt
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d
from scipy.signal import butter, find_peaks, sosfiltfilt
from scipy.stats import zscore
from sklearn.decomposition import PCA, FastICA
from sklearn.neighbors import KNeighborsRegressor

import headwater as hw
from benchmarks.common import FIGURES, PLAIN_AXES, chosen, data_file, seeds

SEEDS = (0, 1, 2)


def report(title, score, seeds=SEEDS):
    began = time.process_time()
    scores = [score(seed) for seed in seeds]
    seconds = (time.process_time() - began) / len(seeds)
    print(f"{title:44} {np.median(scores):.3f} of {np.round(scores, 3)}, {seconds:.1f} CPU s")


def rat(name):
    """Spike counts and positions in metres: four fifths to fit, and the last fifth to test."""
    record = np.load(data_file(f"hippocampus/{name}.npz"))
    cut = int(0.8 * len(record["spikes"]))
    return np.split(record["spikes"], [cut]), np.split(record["position"], [cut])


def decoding_error(transform, spikes, position):
    """The median error in cm, from the 36 nearest neighbours by cosine."""
    decoder = KNeighborsRegressor(36, metric="cosine").fit(transform(spikes[0]), position[0])
    return 100 * np.median(np.abs(decoder.predict(transform(spikes[1])) - position[1]))


def smoothed_pca(spikes):
    def smoothed(counts):
        return np.sqrt(gaussian_filter1d(counts.astype(float), 4, axis=0))

    pca = PCA(3).fit(smoothed(spikes))
    return lambda counts: pca.transform(smoothed(counts))


def cebra_time(spikes, seed, steps):
    """CEBRA-Time with the settings of its authors' hippocampus demonstration."""
    import cebra
    import torch

    torch.manual_seed(seed)
    settings = {"batch_size": 512, "learning_rate": 3e-4, "temperature": 1.12, "time_offsets": 10}
    model = cebra.CEBRA("offset10-model", output_dimension=3, max_iterations=steps, **settings)
    model.fit(spikes.astype(np.float32))
    return lambda counts: model.transform(counts.astype(np.float32))


def on_rats(methods, seeds=SEEDS):
    for name in ("achilles", "cicero"):
        spikes, position = rat(name)
        for title, fit in methods.items():

            def error(seed, fit=fit, spikes=spikes, position=position):
                return decoding_error(fit(spikes[0], position[0], seed), spikes, position)

            report(f"{name}, {title}", error, seeds)


def rats():
    on_rats(
        {
            "PCA of smoothed counts": lambda x, u, seed: smoothed_pca(x),
            "TemporalICA": lambda x, u, seed: hw.TemporalICA(3, random_state=seed).fit(x).transform,
            "AuxiliaryICA": lambda x, u, seed: (
                hw.AuxiliaryICA(3, random_state=seed).fit(x, u).transform
            ),
        }
    )


def cpu_timed(function, *args):
    began = time.process_time()
    result = function(*args)
    return time.process_time() - began, result


def peer():
    """CEBRA-Time gets as many steps as take a little over five times our fit's CPU time."""
    for name in ("achilles", "cicero"):
        spikes, position = rat(name)
        _, brief, longer = (cpu_timed(cebra_time, spikes[0], 0, steps)[0] for steps in (1, 1, 31))
        for seed in seeds(len(SEEDS)):
            ours, model = cpu_timed(hw.TemporalICA(3, random_state=seed).fit, spikes[0])
            steps = round(5.5 * ours * 30 / (longer - brief))
            theirs, transform = cpu_timed(cebra_time, spikes[0], seed, steps)
            errors = [decoding_error(f, spikes, position) for f in (model.transform, transform)]
            print(
                f"{name}, seed {seed}: TemporalICA {errors[0]:.1f} cm in {ours:.0f} CPU s, "
                f"CEBRA-Time {errors[1]:.1f} cm in {theirs:.0f} CPU s and {steps} steps",
                flush=True,
            )


def sherlock():
    """Sixteen people's fMRI during one film: the first 946 scans to fit, and the rest to test."""
    bold = np.load(data_file("sherlock/sherlock_pmc.npz"))["bold"] / 8
    return [list(part - part.mean(axis=1, keepdims=True)) for part in np.split(bold, [946], 1)]


def segment_matching(responses, length=9):
    """How often a person's stretch is nearest to the same moment in the others' mean."""
    responses = zscore(np.array(responses), axis=1)

    def stretches(response):
        windows = sliding_window_view(response, length, axis=0)
        return zscore(windows.reshape(len(windows), -1), axis=1)

    moments = np.arange(responses.shape[1] - length + 1)
    apart, hits = np.abs(moments[:, None] - moments), []
    for response in responses:
        likeness = stretches(response) @ stretches(responses.sum(axis=0) - response).T
        likeness[(apart > 0) & (apart < length)] = -np.inf
        hits.append(likeness.argmax(axis=1) == moments)
    return np.mean(hits)


def film():
    seen, unseen = sherlock()

    def by_svd(seed):
        axes = [np.linalg.svd(view, full_matrices=False)[2][:10] for view in seen]
        return segment_matching([view @ a.T for view, a in zip(unseen, axes, strict=True)])

    def by_views(seed):
        model = hw.MultiViewICA(10, mixing="linear", random_state=seed).fit(seen)
        return segment_matching(model.transform(unseen))

    report("film, an SVD of each view", by_svd, SEEDS[:1])
    report("film, MultiViewICA, which is deterministic", by_views, SEEDS[:1])


def printer():
    charts = np.load(data_file("printer/printer.npz"))
    seen = np.vstack([charts["a_reflectance"], charts["b_reflectance"]])
    methods = {
        "FastICA": (FastICA, np.asarray),
        "ICA of logarithms": (hw.ICA, np.log),
        "PostNonlinearICA": (hw.PostNonlinearICA, np.asarray),
        "AutoICA": (hw.AutoICA, np.asarray),
    }
    for title, (estimator, prepared) in methods.items():

        def accuracy(seed, estimator=estimator, prepared=prepared):
            model = estimator(3, random_state=seed).fit(prepared(seen))
            sources = model.transform(prepared(charts["grid_reflectance"]))
            return hw.measure.mcc(charts["grid_rgb"], sources)

        report(f"printer, {title}", accuracy)


def beat_f1(sources, beats):
    """Of the best component, at 1 kHz. A beat counts within 50 ms."""
    scores = []
    for source in (*sources.T, *-sources.T):
        peaks = find_peaks(source, height=0.4 * np.quantile(source, 0.995), distance=300)[0]
        hits = (np.abs(peaks[:, None] - beats).min(axis=0, initial=99) <= 50).sum()
        scores.append(2 * hits / (len(peaks) + len(beats)))
    return max(scores)


def foetus():
    band, scores = butter(4, [8, 70], "bandpass", fs=1000, output="sos"), []
    for path in sorted(data_file("foetal_cinc2013").glob("*.npz")):
        record, rows, began = np.load(path), np.arange(60_000), time.process_time()
        leads = [np.interp(rows, rows[x > -32768], x[x > -32768]) for x in record["ecg"].T]
        x = sosfiltfilt(band, leads).T
        models = FastICA(random_state=0).fit(x), hw.AutoICA(random_state=0).fit(x)
        scores.append([beat_f1(model.transform(x), record["fetal_beats"]) for model in models])
        seconds = time.process_time() - began
        print(path.stem, np.round(scores[-1], 2), models[1].method_, f"{seconds:.0f} CPU s")
    print("foetus, mean F1 of FastICA and AutoICA", np.mean(scores, axis=0).round(3))


@plt.rc_context(PLAIN_AXES)
def figures():
    """The pictures of the two tutorials."""
    (seen, spikes), (known, position) = rat("achilles")
    model = hw.TemporalICA(3, random_state=0).fit(seen)
    sources, seconds = model.transform(spikes), np.arange(len(spikes)) / 40
    decoder = KNeighborsRegressor(36, metric="cosine").fit(model.transform(seen), known)
    figure = plt.figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.add_subplot(1, 3, 1, projection="3d", title="The components, in unseen rows")
    figure.colorbar(axes.scatter(*sources.T, c=position, s=2), label="position (m)", shrink=0.7)
    axes = figure.add_subplot(1, 3, (2, 3), xlabel="seconds", ylabel="position (m)")
    axes.plot(seconds, position, color="0.6", label="tracked")
    axes.plot(seconds, decoder.predict(sources), ".", markersize=2, label="decoded")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    figure.savefig(FIGURES / "rat.png", dpi=90)
    print(model.describe(), decoding_error(model.transform, (seen, spikes), (known, position)))

    seen, unseen = sherlock()
    views = hw.MultiViewICA(10, mixing="linear", random_state=0).fit(seen)
    each = zscore(np.array(views.transform(unseen)), axis=1)[:, :300]
    figure, grid = plt.subplots(3, figsize=(10, 4.5), sharex=True, layout="constrained")
    for axes, k in zip(grid, (0, 2, 9), strict=True):
        axes.plot(each[..., k].T, color="0.8", linewidth=0.5)
        axes.plot(each[..., k].mean(axis=0))
        axes.set(title=f"component {k}: sharing_ {views.sharing_[k]:.2f}", ylim=(-3, 3))
    axes.set_xlabel("unseen scans")
    figure.savefig(FIGURES / "film.png", dpi=90)
    print(views.describe(), views.sharing_.round(2))


BENCHMARKS = {run.__name__: run for run in (rats, peer, film, printer, foetus, figures)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in chosen(BENCHMARKS):
        BENCHMARKS[name]()
