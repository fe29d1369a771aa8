"""The former name of `constructions`."""

from headwater.causal._abstraction.constructions import *  # noqa: F403
