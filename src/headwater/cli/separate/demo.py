"""`headwater demo`: problems with known answers, through the same path as a user's file."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwater import datasets
from headwater.cli.outputs import check_outputs, noting_warnings
from headwater.cli.separate.options import FitOptions
from headwater.cli.separate.recordings import RecordingInput
from headwater.cli.separate.separating import Separation, earlier_output, separate
from headwater.core.arrays import Array, cross_correlation
from headwater.io.recording import Recording, Role
from headwater.separate import ICA
from headwater.trust import audit

_TRUTHS = ("pulse", "hum", "sawtooth", "bursts", "Gaussian noise", "Gaussian noise")

# For each component: its verdict, its true source, and their correlation.
Score = list[tuple[str, str, float]]


@dataclass(frozen=True)
class Demo:
    separation: Separation
    scores: dict[str, Score]


def _recording(title: str, observed: Array, rate: float | None) -> Recording:
    names = tuple(f"sensor {k}" for k in range(observed.shape[1]))
    paths = (Path(title),)
    roles: tuple[Role, ...] = tuple("signal" for _ in names)
    if rate is None:
        return Recording("table", paths, observed, names, roles, named=True)
    return Recording(
        "table",
        paths,
        np.column_stack([np.arange(len(observed)) / rate, observed]),
        ("time", *names),
        ("time", *roles),
        named=True,
        rate=rate,
        rate_source="the time column",
    )


def _score(found: Array, verdicts: list[str], truth: Array, names: tuple[str, ...]) -> Score:
    match = np.abs(cross_correlation(found, truth))
    pairs = zip(*linear_sum_assignment(-match), strict=True)
    return [(verdicts[i], names[j], float(match[i, j])) for i, j in pairs]


def demo_folder(out: Path | None, force: bool) -> Path:
    if out is None:
        names = (Path("headwater-demo" + (f"-{k}" if k > 1 else "")) for k in count(1))
        out = next(name for name in names if force or not name.exists())
    for folder in (out, out / "curved", out / "room"):
        check_outputs(folder, earlier_output(folder), [], force)
    return out


def _separated(
    recording: Recording, out: Path, options: FitOptions
) -> tuple[Separation, list[str]]:
    with noting_warnings() as noted:
        given, method = RecordingInput(recording, options), options.first_method(as_views=False)
        result = separate(given, method, out, options, noted)
    return result, result.audit.verdicts if result.audit else []


def linear_demo(out: Path, seed: int) -> Demo:
    truth, observed, _ = datasets.signals(random_state=seed)
    recording = _recording("the demo mixture", observed, 250.0)
    result, verdicts = _separated(recording, out, FitOptions("linear", seed=seed))
    found = result.model.transform(observed)
    return Demo(result, {"linear ICA": _score(found, verdicts, truth, _TRUTHS)})


def _beside_linear(
    recording: Recording, out: Path, truth: Array, names: tuple[str, ...], seed: int
) -> Demo:
    result, chosen = _separated(recording, out, FitOptions(seed=seed))
    linear = ICA(random_state=seed).fit(observed := recording.data)
    verdicts = audit(linear, observed, random_state=seed).verdicts
    found = result.model.transform(observed)
    scores = {
        "linear ICA": _score(linear.transform(observed), verdicts, truth, names),
        "the chosen model": _score(found, chosen, truth, names),
    }
    return Demo(result, scores)


def nonlinear_demo(out: Path, seed: int) -> Demo:
    truth, observed, _ = datasets.moebius(3, near_pole=True, random_state=seed)
    recording = _recording("the nonlinear mixture", observed, None)
    return _beside_linear(recording, out / "curved", truth, ("A", "B", "C"), seed)


def room_demo(out: Path, seed: int) -> Demo:
    truth, observed, _ = datasets.room(random_state=seed)
    names, voices = ("left", "right"), ("the low voice", "the high voice")
    recording = Recording(
        "audio",
        (Path("the simulated room"),),
        observed,
        names,
        ("signal", "signal"),
        named=False,
        rate=16_000.0,
        rate_source="the simulation",
    )
    return _beside_linear(recording, out / "room", truth, voices, seed)
