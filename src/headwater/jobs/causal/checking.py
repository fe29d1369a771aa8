"""`headwater check`: read a problem, decide it, and write a report if asked."""

from pathlib import Path

from headwater.causal import Check, check, read_problem
from headwater.cli.outputs import check_report, write_report
from headwater.core.errors import silenced
from headwater.io.reading import check_readable


def check_file(
    path: Path, samples: int, seconds: float, seed: int, report: Path | None, force: bool
) -> Check:
    check_report(report, [path], force)
    check_readable(path)
    problem = read_problem(path)
    with silenced():  # the result's notes say the same
        result = check(problem, n_samples=samples, time_limit=seconds, random_state=seed)
    if report is not None:
        from headwater.report import checking

        settings = {
            "Input": path.name,
            "Method": result.method,
            "Tolerance": f"{result.tolerance:g}",
            "Seed": str(seed),
        }
        write_report(
            report, checking.check_report(f"Check of {path.name}", problem, result, settings)
        )
    return result
