"""Whether the data determine the components that a model found."""

from headwater.trust._audit import Examination, audit, examine
from headwater.trust._axes import LEVELS, Axes, Axis, audit_axes, axes_of, find_axes, sign_by_skew
from headwater.trust._axis_evidence import recurrence
from headwater.trust._result import Audit, Finding, purity_text
from headwater.trust._selection import AutoICA, Choice, choose
from headwater.trust._subject import check_auditable, sampled

__all__ = [
    "LEVELS",
    "Audit",
    "AutoICA",
    "Axes",
    "Axis",
    "Choice",
    "Examination",
    "Finding",
    "audit",
    "audit_axes",
    "axes_of",
    "check_auditable",
    "choose",
    "examine",
    "find_axes",
    "purity_text",
    "recurrence",
    "sampled",
    "sign_by_skew",
]
