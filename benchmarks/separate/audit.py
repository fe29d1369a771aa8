"""The audit on real recordings, and its time beside the fit's and python-picard's.

python -m benchmarks.separate.audit [real | speed]
"""

import subprocess
import sys
import tempfile

import mne
import numpy as np
from scipy.stats import spearmanr

import headwater as hw
from benchmarks.common import chosen, data_file, eeg, matched, timed
from headwater.core.stats.filtering import beats


def real_recordings():
    x = np.loadtxt(data_file("foetal_ecg/foetal_ecg.dat"))[:, 1:]
    apart = 0
    for seed in range(20):
        model = hw.ICA(random_state=seed).fit(x)
        counts = [0 if (p := beats(s)) is None else len(p) for s in model.transform(x).T]
        result, foetus = hw.audit(model, x, random_state=seed), counts.index(22)
        apart += foetus in result.usable or any(
            g.stable and foetus in g.members and counts.index(14) not in g.members
            for g in result.groups
        )
    print(f"foetal heart usable, or in a stable group without the mother's: {apart}/20 seeds")

    runs = [f"eeg_motor/S001R0{k}.edf" for k in (3, 4, 5)]
    for name in ("eeglab/eeglab_data.set", *runs):
        raw = mne.io.read_raw(data_file(name), preload=True, verbose="error")
        x = raw.filter(1, None, verbose="error").get_data().T
        forehead = 0 if "eeglab" in name else raw.ch_names.index("Fpz.")
        model = hw.ICA(random_state=0).fit(x)
        blink = hw.audit(model, x).findings[np.abs(model.mixing_[forehead]).argmax()]
        print(f"the blink in {name}: {blink.verdict}, purity {blink.purity_text}")

    x = eeg()
    for name, (seen, unseen) in (("first", np.split(x, 2)), ("second", np.split(x, 2)[::-1])):
        model, other = (hw.ICA(random_state=0).fit(half) for half in (seen, unseen))
        recurrence = matched(model.transform(x), other.transform(x))
        score = hw.audit(model, seen).stability
        order = np.argsort(-score)
        print(
            f"EEG, {name} half audited: Spearman {spearmanr(score, recurrence).statistic:.2f}; "
            f"recurrence {recurrence[order[:8]].mean():.2f} for the top 8, "
            f"{recurrence[order[-8:]].mean():.2f} for the bottom 8"
        )


def speed():
    from benchmarks.separate.linear import with_picard

    x, rows = np.delete(eeg(), [1, 5], axis=1), []  # as the command fits it, without the EOG
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "headwater",
            "separate",
            data_file("eeglab/eeglab_data.set"),
        ]
        command += ["--method", "linear", "--highpass", "1", "--out", out, "--force"]
        for seed in (0, *range(5)):  # the first is a warm-up
            fit, model = timed(hw.ICA(random_state=seed).fit, x)
            whole = timed(
                subprocess.run, [*command, "--seed", str(seed)], capture_output=True, check=True
            )
            rows.append(
                [fit, timed(hw.audit, model, x)[0], timed(with_picard, x, seed)[0], whole[0]]
            )
    fit, audit, picard, whole = np.median(rows[1:], axis=0)
    print(np.round(rows[1:], 2))
    print(f"fit {fit:.2f} s, audit {audit:.2f} s: {audit / fit:.1f} times")
    print(f"picard {picard:.2f} s, the command {whole:.2f} s: {whole / picard:.1f} times")


if __name__ == "__main__":
    for name in chosen(["real", "speed"]):
        {"real": real_recordings, "speed": speed}[name]()
