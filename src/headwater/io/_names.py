"""What a column's name says about it."""

import re

_SECONDS = {
    r"s|secs?|seconds?|sekunden": 1.0,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"[uμ]s|[uμ]secs?|micros|microseconds?": 1e-6,
    r"ns|nsecs?|nanos|nanoseconds?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": 86400.0,
}


def plain_name(name: str) -> str:
    """Lower-case words: 'Time (ms)' and 'timeMs' are both 'time ms'."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def seconds_in(name: str) -> float | None:
    """The length of the unit of time that a name mentions."""
    words = plain_name(name).split()
    return next((s for p, s in _SECONDS.items() if any(re.fullmatch(p, w) for w in words)), None)
