"""`headwater demo`: problems with known answers, through the same path as a user's file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import headwater as hw
from headwater.cli import options as shared
from headwater.cli.console import check_outputs, present, say, warnings_so_far
from headwater.cli.separate.command import FitOptions
from headwater.core.errors import listing
from headwater.core.result import Findings, Plain, Section

if TYPE_CHECKING:
    from headwater.cli.separate.pipeline import Separation
    from headwater.core.arrays import Array

_CAUSES_STORY = (
    "Twenty sensors see a mixture of A, B, C and D, which cause each other. Each of four "
    "conditions sets one of them. Discovery should find the variables, the targets and the graph."
)


@dataclass(frozen=True)
class Example:
    name: str  # its key in the JSON, and its subfolder unless it is the first
    title: str  # in place of a file's name
    story: str
    problem: "hw.datasets.Mixed"
    source_names: Sequence[str]
    rate: float | None = None
    audio: bool = False
    method: str = "auto"


def examples(seed: int) -> Iterator[Example]:
    yield Example(
        "linear",
        "the demo mixture",
        "Six sensors hear a pulse, a hum, a sawtooth, bursts and two Gaussian noises. No method "
        "can tell the two noises apart, and the audit should say so.",
        hw.datasets.signals(random_state=seed),
        ("pulse", "hum", "sawtooth", "bursts", "Gaussian noise", "Gaussian noise"),
        rate=250.0,
        method="linear",
    )
    yield Example(
        "curved",
        "the nonlinear mixture",
        "Three sensors see sources A, B and C through a nonlinear map. Linear ICA should fail, "
        "the audit should catch that, and IMA should find them.",
        hw.datasets.moebius(3, near_pole=True, random_state=seed),
        ("A", "B", "C"),
    )
    yield Example(
        "room",
        "the simulated room",
        "Two microphones hear two synthetic voices in a room. Linear ICA should fail on the "
        "echoes, and convolutive ICA should part the voices. Listen to them in the report.",
        hw.datasets.room(random_state=seed),
        ("the low voice", "the high voice"),
        rate=16_000.0,
        audio=True,
    )


def _scores(
    truth: "Array", names: Sequence[str], sources: "Array", verdicts: Sequence[str]
) -> list[Plain]:
    """Each component's verdict, its true source, and their correlation."""
    from scipy.optimize import linear_sum_assignment

    from headwater.core.arrays import cross_correlation

    match = abs(cross_correlation(sources, truth))
    return [
        {"verdict": verdicts[k], "source": names[j], "correlation": match[k, j]}
        for k, j in zip(*linear_sum_assignment(-match), strict=True)
    ]


def _truth_section(subject: str, scores: list[Plain]) -> Section:
    rows = [
        (str(k), str(row["verdict"]), f"{row['correlation']:.3f}", str(row["source"]))
        for k, row in enumerate(scores)
    ]
    return Section(
        f"The truth about {subject}",
        "Neither the fit nor the audit saw the true sources.",
        [("component", "verdict", "correlation", "with"), *rows],
    )


def _run(example: Example, folder: Path, seed: int) -> "Separation":
    """Separate as the command does, and add how the models compare with the truth."""
    from headwater.cli.separate.pipeline import separate
    from headwater.cli.separate.recordings import RecordingInput
    from headwater.io.recording import Recording

    warnings_so_far.clear()
    options = FitOptions(example.method, seed=seed)
    observed = example.problem.observed
    names = tuple(f"sensor {k}" for k in range(observed.shape[1]))
    recording = Recording(
        "audio" if example.audio else "table",
        (Path(example.title),),
        observed,
        names,
        tuple("signal" for _ in names),
        named=not example.audio,
        rate=example.rate,
        rate_source="the simulation" if example.rate else "",
    )
    given = RecordingInput(recording, options)
    done = separate(given, options.first_method(as_views=False), folder, options)
    fitted = done.model, done.audit
    audited = {"linear ICA": fitted}
    if example.method == "auto":
        linear = hw.ICA(random_state=seed).fit(observed)
        audited["linear ICA"] = linear, hw.audit(linear, observed, random_state=seed)
        audited["the chosen model"] = fitted
    truth = {}
    sections = list(done.findings.parts)
    for title, (model, audit) in audited.items():
        sources = model.transform(observed)
        verdicts = audit.verdicts if audit else []
        truth[title] = _scores(example.problem.sources, example.source_names, sources, verdicts)
        sections.append(_truth_section(title, truth[title]))
    data = {**done.findings.data, "truth": truth, "warnings": [*warnings_so_far]}
    findings = Findings(done.findings.summary, sections, data | {"written": done.written})
    return replace(done, findings=findings)


def _causes(folder: Path, seed: int) -> Findings:
    """Discover hidden variables, write the report, and add how they compare with the truth."""
    from headwater.core.render import to_page
    from headwater.core.storage.atomic import staged_folder

    warnings_so_far.clear()
    truth, observed, conditions, edges = hw.datasets.latent_causes(4, random_state=seed)
    result = hw.causal.discover(observed, conditions, latent=True, random_state=seed)
    assert isinstance(result, hw.causal.LatentDiscovery)
    scores = _scores(truth, "ABCD", result.latents.to_numpy(), result.audit.verdicts)
    arrows = listing(f"{'ABCD'[cause]} -> {'ABCD'[effect]}" for cause, effect in sorted(edges))
    section = replace(_truth_section("the variables", scores), points=[f"In truth, {arrows}."])
    findings = Findings(result.summary, [*result.sections(), section], result.to_dict())
    with staged_folder(folder) as stage:
        page = to_page(findings, "Causes behind the demo mixture", {"Seed": str(seed)})
        (stage / "report.html").write_text(page, encoding="utf-8")
    return replace(findings, data={**findings.data, "truth": scores})


def demo(
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to write; by default a new folder, headwater-demo."),
    ] = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Run problems with known answers: linear, curved, a room, and hidden causes."""
    from headwater.cli.separate.pipeline import earlier_output

    if out is None:
        names = (Path("headwater-demo" + (f"-{k}" if k > 1 else "")) for k in count(1))
        out = next(name for name in names if force or not name.exists())
    planned = [(out / e.name if k else out, e) for k, e in enumerate(examples(seed))]
    causes = out / "causes"
    for folder in (*(folder for folder, _ in planned), causes):
        check_outputs(folder, earlier_output(folder), [], force)
    results = {}
    written = []
    for number, (folder, example) in enumerate(planned, 1):
        if not json:
            say(str(Findings(f"{number}. {example.story}")) + "\n")
        done = _run(example, folder, seed)
        results[example.name] = done.findings
        written += done.written
        if not json:
            present(done.findings, "", done.settings, as_json=False, written=done.written)
            say()
    results["causes"] = _causes(causes, seed)
    written.append(causes / "report.html")
    if not json:
        say(str(Findings(f"{len(results)}. {_CAUSES_STORY}")) + "\n")
        present(results["causes"], "", {}, as_json=False, written=written[-1:])
    else:
        everything = Findings(f"{len(results)} problems with known answers.", data=results)
        present(everything, "", {}, as_json=True, written=written)
