"""What `headwater separate` can be told about the fit, and which options go together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headwater.core.errors import InputError, listing
from headwater.separate.registry import METHODS, Method, methods

_WITHOUT_TIME = ("auto", "linear", "post-nonlinear", "ima", "auxiliary")


@dataclass(frozen=True)
class FitOptions:
    method: str = "auto"
    components: int | None = None
    highpass: float | None = None
    auxiliary: str | None = None
    segments: int | None = None
    max_iter: int | None = None
    seed: int = 0
    audit: str = "quick"
    report: bool = True
    time_budget: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # those of the registry that were set
    labels: str | None = None
    ordered: bool | None = None  # whether the rows are in order of time; None leaves it open

    def first_method(self, as_views: bool) -> Method:
        """The method asked for, or the one that `auto` starts from. No option is ignored."""
        known = methods(as_views)
        if self.method not in (*known, "auto"):
            scope = "one recording" if as_views else "several files with --as views"
            raise InputError(
                f"--method {self.method} is for {scope}. Here the choices are "
                f"{listing(['auto', *known])}."
            )
        method = known.get(self.method) or next(iter(known.values()))
        own = {name: getattr(self, name) for name in ("highpass", "auxiliary", "segments")}
        for name, value in (own | dict(self.settings)).items():
            if value is not None and name not in method.options:
                others = dict.fromkeys(m.name for m in METHODS if name in m.options)
                why = ": a filter does not pass through nonlinear mixing" * (name == "highpass")
                place = (
                    "--as views" if self.method in others or as_views else f"--method {self.method}"
                )
                raise InputError(
                    f"--{name.replace('_', '-')} does not apply to {place}{why}. Leave it out, or "
                    f"use {' or '.join(f'--method {other}' for other in others)}."
                )
        sides = [f"--{name}" for name in ("auxiliary", "segments") if own[name]]
        if (
            len(sides := sides + [f"--{k}" for k in method.given_auxiliary if k in self.settings])
            > 1
        ):
            raise InputError(f"{listing(sides[:2])} cannot be combined. Give one.")
        if self.time_budget is not None and self.method != "auto":
            raise InputError(
                f"--time-budget is for --method auto, not {self.method}. Leave it out."
            )
        self._check_rows(method)
        return method

    def _check_rows(self, method: Method) -> None:
        if self.labels is not None and method.takes == "views":
            raise InputError("--labels is for one table or array. Leave it out with --as views.")
        timed = [f"--{name}" for name in ("highpass", "segments") if getattr(self, name)]
        if self.ordered is False and (
            timed or self.method not in _WITHOUT_TIME or method.takes == "views"
        ):
            what = "--as views" if method.takes == "views" else f"--method {self.method}"
            raise InputError(f"--unordered does not go with {(timed or [what])[0]}. Leave one out.")

    def arguments(self) -> dict[str, Any]:
        """For the estimator: the seed, and whatever the user has set."""
        steps = {} if self.max_iter is None else {"max_iter": self.max_iter}
        return {"random_state": self.seed, **self.settings, **steps}
