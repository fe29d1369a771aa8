"""Printing a result that is made of sections."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from headwater.cli.console import say, say_fields, say_json, say_wrapped, say_written
from headwater.core.text import printable

if TYPE_CHECKING:
    from headwater.report.findings import Findings, Section


def _say_table(section: "Section") -> None:
    rows = [[printable(" ".join(cell.split())) for cell in row] for row in section.table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(widths[k]) if k in section.numbers else cell.ljust(widths[k])
            for k, cell in enumerate(row)
        )
        say("  ".join(cells).rstrip())


def say_sections(sections: "Sequence[Section]") -> None:
    for section in sections:
        say()
        say_wrapped(f"{section.title}. {section.text}")
        if len(section.table) > 1:
            say()
            _say_table(section)


def say_findings(findings: "Findings", json: bool, *written: Path | None) -> None:
    if json:
        say_json(findings.to_dict(), *written)
        return
    say_fields(findings.settings)
    say()
    say_wrapped(findings.summary)
    say_sections(findings.sections)
    say_written(*written)
