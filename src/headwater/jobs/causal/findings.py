"""What `discover` and `coarsen` share: checking their outputs first, and writing them last."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from headwater.causal import SEM, Transformation, write
from headwater.causal.measurements import quoted
from headwater.cli.outputs import check_report, noting_warnings, write_report
from headwater.core.errors import InputError, warn
from headwater.report.findings import Findings, findings_report

# The findings, and how to get the model that --out writes.
Outcome = tuple[Findings, Callable[[], SEM | Transformation]]


def warn_of_guesses(left_out: Mapping[str, str]) -> None:
    if guessed := [name for name, role in left_out.items() if role in ("time", "index", "trigger")]:
        warn(
            f"Left out, as time, index or trigger columns: {quoted(guessed)}. If one is a cause, "
            "it is now a hidden one: include it with --columns."
        )


@dataclass(frozen=True)
class Outputs:
    model: Path | None
    report: Path | None
    force: bool

    def produce(self, inputs: Sequence[Path], work: Callable[[], Outcome]) -> Findings:
        if self.model is not None and self.model.suffix.lower() != ".toml":
            raise InputError(f"--out is {self.model}; it is a model file, so end it in .toml.")
        if self.model and self.report and self.model.resolve() == self.report.resolve():
            raise InputError("--out and --report name one file. Give each its own.")
        for path in (self.model, self.report):
            check_report(path, inputs, self.force)
        with noting_warnings() as noted:
            findings, make_model = work()
            model = self.model and make_model()
        findings = replace(findings, warnings=noted)
        page = self.report and findings_report(findings)
        if self.model and model:
            write(model, self.model)
        if self.report and page:
            write_report(self.report, page)
        return findings
