"""Moved to `selection`."""

from headwater.separate.selection import component_count as component_count
from headwater.separate.selection import warn_of_glitch as warn_of_glitch
