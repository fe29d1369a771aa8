"""Moved to `nonlinear`."""

from headwater.plot.nonlinear import *  # noqa: F403
