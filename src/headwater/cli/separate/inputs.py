"""What `headwater separate` needs of its input, whether a recording, views or images."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from headwater.cli.separate.describing import Remarks
from headwater.core.arrays import Array
from headwater.core.result import Section
from headwater.core.validation import Data
from headwater.eeg import Labels
from headwater.plot.scene import Scene
from headwater.trust import Audit, Axes

# Any of the registry's estimators. Each kind of input knows which attributes its own models have.
Model = Any


@dataclass(frozen=True)
class Display:
    """What the report shows of a model's sources."""

    scene: Scene
    variance_shares: Array
    remarks: Remarks
    references: dict[str, Array] = field(default_factory=dict)  # correlations with EOG and ECG
    audible: bool = False
    mixture: Array | None = None  # what one microphone heard
    labels: Labels | None = None


class Input(ABC):
    settings: dict[str, str]  # what was read, in words
    facts: dict[str, Any]  # and for JSON
    names: list[str]  # of the channels, or of the views
    u: pd.DataFrame | None = None  # the auxiliary variable
    groups: Array | None = None  # for each row of `data`, the group that the audit keeps whole
    audited = True  # False if only its axes are judged
    only_method: str | None = None  # "linear" or "nonlinear", if views of this kind allow no other

    @abstractmethod
    def data(self, linear: bool) -> Data:
        """What a model learns from. For a linear one, that is filtered or has each run centred."""

    def components(self, asked: int | None) -> int | None:
        """How many to ask a linear model for."""
        return asked

    def display(self, model: Model, data: Data, verdicts: list[str] | None) -> Display | None:
        return None

    def axes(self, model: Model, audit: Audit | None) -> Axes | None:
        """For rows in no order, what is reported in place of the display."""
        return None

    def sections(self, model: Model) -> list[Section]:
        """Whatever else the report should show for this kind of input."""
        return []

    def finish(self, model: Model) -> None:  # noqa: B027
        """Make a linear model that was fitted on filtered data fit the data as they were read."""

    def write_result(self, path: Path, result: Array) -> None:
        """For `apply`: sources or cleaned samples of views that are not recordings."""
        raise NotImplementedError

    @abstractmethod
    def write(self, model: Model, folder: Path) -> None:
        """Write the sources."""
