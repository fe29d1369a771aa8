"""Moved to `ima`."""

from headwater.separate._flows.ima import low_contrast as low_contrast
