"""A result as text, as JSON and as HTML. Users' text stays text in all three."""

import json
import platform
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import version

from headwater.core.result import VERDICT_COLOURS, LimitCheck, Result, Section, Settings, plain
from headwater.core.text import printable
from headwater.core.version import __version__

LINE_WIDTH = 96
MOST_HTML_ROWS = 500  # keeps a report small enough to send
_LIBRARIES = ("numpy", "scipy", "numba", "scikit-learn", "jax", "matplotlib")
_NUMBER = re.compile(r"[-+<>≤≥±]? ?(\d|\.\d|inf\b)|-?$")


def _numeric_columns(table: Sequence[Sequence[str]]) -> list[bool]:
    """Whether each column holds only numbers, perhaps with units or ranges, and so aligns right."""
    return [all(map(_NUMBER.match, column[1:])) for column in zip(*table, strict=True)]


def _all_sections(result: Result) -> list[Section]:
    sections = list(result.sections())
    checks = [check for check in getattr(result, "checks", ()) if isinstance(check, LimitCheck)]
    if checks:
        rows = [
            (c.name, f"{c.value:.3g}", f"{c.limit:.3g}", "passed" if c.passed else "failed")
            for c in checks
        ]
        # Ahead of any long list of cards.
        place = next((k for k, section in enumerate(sections) if section.cards), len(sections))
        sections.insert(
            place, Section("Checks", table=[("check", "value", "limit", "result"), *rows])
        )
    return sections


def _text_table(table: Sequence[Sequence[str]]) -> str:
    rows = [[printable(" ".join(cell.split())) for cell in row] for row in table]
    columns = []
    for cells, numeric in zip(zip(*rows, strict=True), _numeric_columns(rows), strict=True):
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        text,
        LINE_WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def to_text(result: Result, settings: Settings | None = None) -> str:
    """The summary, then each section without its figure, then the settings."""
    paragraphs = [_wrapped(result.summary)]
    for section in _all_sections(result):
        has_table = len(section.table) > 1
        if section.html_only or not (section.text or has_table or section.points):
            continue
        if section.title:
            paragraphs.append(_wrapped(f"{section.title}. {section.text}".strip()))
        elif section.text:
            paragraphs.append(_wrapped(section.text))
        if has_table:
            paragraphs.append(_text_table(section.table))
        if section.points:
            paragraphs.append("\n".join(_wrapped(point, "- ") for point in section.points))
    if settings:
        width = max(map(len, settings)) + 2
        paragraphs.append("\n".join(name.ljust(width) + text for name, text in settings.items()))
    return printable("\n\n".join(paragraphs))


def to_json(result: Result, **more: object) -> str:
    return json.dumps(plain({**result.to_dict(), **more}), indent=2, allow_nan=False)


def _render(template: str, result: Result, **values: object) -> str:
    import jinja2

    from headwater.core.media import image_if_small

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("headwater.core"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        summary=result.summary,
        sections=_all_sections(result),
        colours=VERDICT_COLOURS,
        most_rows=MOST_HTML_ROWS,
        numeric_columns=_numeric_columns,
        image_if_small=image_if_small,
        **values,
    )
    return printable(page)


def to_html(result: Result) -> str:
    """A fragment with its own styles, for a notebook."""
    return _render("result.html", result, warnings=())


def to_page(result: Result, title: str, settings: Settings, warnings: Sequence[str] = ()) -> str:
    """A whole report: one file that needs no network."""
    versions = [f"headwater {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in _LIBRARIES]
    settings = {**settings, "Versions": ", ".join(versions)}
    return _render("page.html", result, title=title, settings=settings, warnings=warnings)
