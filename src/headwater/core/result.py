"""How every public result describes itself, once, for the terminal, JSON, notebooks and reports."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, get_args
from urllib.parse import quote

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Plain = dict[str, Any]  # data for JSON, by name
Notes = tuple[str, ...]  # sentences for the user, such as the warnings that were given
Settings = dict[str, str]  # of a run, in words, as a report lists them

# The verdicts on sources, axes, edges and effects, from the most trust to the least.
Verdict = Literal["supported", "plausible", "ambiguous", "dependent"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# Told apart with any colour vision, and always shown beside the word itself.
VERDICT_COLOURS = {
    "supported": "#00795c",
    "plausible": "#1b5fa8",
    "ambiguous": "#b36b00",
    "dependent": "#6a4c9c",
}


@dataclass(frozen=True)
class LimitCheck:
    """One measured value, compared with the limit that it should meet."""

    name: str
    value: float
    limit: float
    passed: bool

    @classmethod
    def at_most(cls, name: str, value: float, limit: float) -> Self:
        return cls(name, float(value), float(limit), bool(value <= limit))

    @classmethod
    def at_least(cls, name: str, value: float, limit: float) -> Self:
        return cls(name, float(value), float(limit), bool(value >= limit))


class Hyperlink(str):
    """A table's cell that leads to another report by a relative path, or to a section."""

    address: str

    def __new__(cls, text: str, path: str = "", anchor: str = "") -> Self:
        link = super().__new__(cls, text)
        link.address = f"#{anchor}" if anchor else quote(path)
        return link


@dataclass(frozen=True)
class Section:
    """One part of a result. Every string is plain text, which the renderers escape."""

    title: str
    text: str = ""
    table: Sequence[Sequence[str]] = ()  # the first row is the heading; numbers align right
    draw: "Callable[[Figure], object] | None" = None  # called only when HTML is wanted
    points: Sequence[str] = ()  # a bulleted list, after the table
    html_only: bool = False  # too detailed for a terminal, or only a figure and its caption
    # The rest show in HTML alone.
    cards: "Sequence[Section]" = ()  # boxed subsections, such as one for each component
    verdict: str = ""  # a badge beside the title
    anchor: str = ""
    image: str = ""  # a figure that is already drawn, from `core.media`
    sound: str = ""  # likewise


class Result:
    """The base of every public result, which is a frozen dataclass.

    A subclass gives `summary`, as a field or a property: the finding, in the user's terms. It
    may add `checks`, a sequence of `LimitCheck`, and override `sections` and `to_dict`.
    """

    _DERIVED: ClassVar[Sequence[str]] = ()  # properties that `to_dict` gives beside the fields

    if TYPE_CHECKING:

        @property
        def summary(self) -> str: ...

    def sections(self) -> Sequence[Section]:
        """The details that follow the summary, in print and in reports.

        Returns
        -------
        sequence of Section
        """
        return ()

    def to_dict(self) -> Plain:
        """The summary and every field, as plain data that is ready for JSON.

        Returns
        -------
        dict
        """
        return _public_fields(self, "summary", *self._DERIVED)

    def __str__(self) -> str:
        from headwater.core.render import to_text

        return to_text(self)

    def _repr_html_(self) -> str:
        from headwater.core.render import to_html

        return to_html(self)


@dataclass(frozen=True)
class Findings(Result):
    """A result put together from parts, for a command that reports on several results at once."""

    summary: str
    parts: Sequence[Section] = ()
    data: Mapping[str, object] = field(default_factory=dict)

    def sections(self) -> Sequence[Section]:
        return self.parts

    def to_dict(self) -> Plain:
        return {"summary": self.summary, **plain(self.data)}


def _public_fields(record: Any, *derived: str) -> Plain:
    names = [item.name for item in dataclasses.fields(record) if not item.name.startswith("_")]
    return {name: plain(getattr(record, name)) for name in (*derived, *names)}


def plain(value: Any) -> Any:
    """`value` as the lists, dicts, numbers and strings that JSON holds.

    JSON has no NaN or infinity, so NaN becomes None, and infinity the string "inf" or "-inf".
    """
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _public_fields(value)
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if hasattr(value, "columns"):  # a DataFrame
        return plain(value.to_dict("list"))
    if hasattr(value, "tolist"):  # an array, or one of NumPy's scalars
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return str(value) if isinstance(value, PurePath) else value
