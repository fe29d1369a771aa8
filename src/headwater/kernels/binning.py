"""Moved to `histograms`."""

from headwater.kernels.histograms import linear_bins

__all__ = ["linear_bins"]
