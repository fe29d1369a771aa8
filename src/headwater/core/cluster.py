"""Moved to `parallel`."""

from headwater.core.parallel import share

__all__ = ["share"]
