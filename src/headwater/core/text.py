"""Users' text: decoding it, and keeping it inert wherever it is shown."""

import math
import re
from typing import NamedTuple

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]


class Decoded(NamedTuple):
    text: str
    encoding: str


def read_as_text(raw: bytes, encoding: str | None = None) -> Decoded | None:
    """Turn bytes into text with Unix line ends.

    Parameters
    ----------
    raw : bytes
    encoding : str, optional
        By default, whichever of UTF-8, UTF-16 and Windows-1252 fits.

    Returns
    -------
    Decoded or None
        The text and its encoding; None if the bytes are not text in it.
    """
    from charset_normalizer import from_bytes

    try:
        if encoding is None:
            # The threshold would reject what does not look like prose, as no table does.
            encoding = from_bytes(
                raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
            )[0].encoding
        text = raw.decode(encoding)
    except (IndexError, ValueError):
        return None
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return None if "\0" in text else Decoded(text, encoding)


def plain_name(name: str) -> str:
    """A column's name as lower-case words: 'Time (ms)' and 'timeMs' are both 'time ms'."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that UTF-8 cannot hold."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def guard_cell(text: str) -> str:
    """Stop a spreadsheet from running the text as a formula."""
    if not text.startswith(_FORMULA_STARTS) or re.fullmatch(r"[-+\d.,eE ]+", text):
        return text
    return f"'{text}"


def unguard_cell(text: str) -> str:
    """Undo `guard_cell`."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_STARTS) else text
