"""The distributions of noise, and conditional probability tables."""

from functools import cache
from typing import Any

from headwater.causal._scm import laws
from headwater.causal._scm.syntax import Node
from headwater.causal._scm.tables import Table

__all__ = ["Distribution", "Table"]


class Distribution(laws.Law):
    @cache  # noqa: B019
    def scipy(self) -> Any:
        return laws.scipy_law(self)

    def moments(self) -> tuple[float, float]:
        return laws.moments(self)

    def expression(self) -> Node:
        return laws.law_node(self)
