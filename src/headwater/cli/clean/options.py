"""What `headwater clean` can be told."""

from dataclasses import dataclass

from headwater.core.errors import InputError
from headwater.core.validation import check_positive


@dataclass(frozen=True)
class CleanOptions:
    remove: tuple[str, ...]  # labels
    highpass: float | None = None
    lowpass: float | None = None
    notch: float | None = None
    reference: str | None = None
    components: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("highpass", "lowpass", "notch"):
            if getattr(self, name) is not None:
                check_positive(f"--{name}", getattr(self, name))
        if self.highpass and self.lowpass and self.highpass >= self.lowpass:
            raise InputError(
                f"--highpass is {self.highpass:g} Hz; it must be under --lowpass, {self.lowpass:g}."
            )

    def filters(self) -> dict[str, float]:
        steps = {"high-pass": self.highpass, "low-pass": self.lowpass, "notch": self.notch}
        return {name: hertz for name, hertz in steps.items() if hertz}

    def settings(self) -> dict[str, str]:
        filters = [f"{name} at {hertz:g} Hz" for name, hertz in self.filters().items()]
        return {
            "Filter": f"{', '.join(filters) or 'none'}; the fit saw a copy high-passed at "
            f"{max(self.highpass or 0, FIT_HIGHPASS):g} Hz",
            "Reference": self.reference or "as recorded",
            "To remove": ", ".join(self.remove) or "nothing",
            "Seed": str(self.seed),
        }


FIT_HIGHPASS = 1.0
