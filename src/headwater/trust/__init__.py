"""Whether the data determine the components that a model found."""

from headwater.trust._audit import audit, examine
from headwater.trust._axes import Axes, Axis, audit_axes, find_axes
from headwater.trust._case import check_auditable, sampled
from headwater.trust._result import Audit, Finding, purity_text
from headwater.trust._selection import AutoICA, Choice, choose

__all__ = [
    "Audit",
    "AutoICA",
    "Axes",
    "Axis",
    "Choice",
    "Finding",
    "audit",
    "audit_axes",
    "check_auditable",
    "choose",
    "examine",
    "find_axes",
    "purity_text",
    "sampled",
]
