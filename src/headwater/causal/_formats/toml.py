"""The former name of `_scm.problem_files`."""

from headwater.causal._scm.problem_files import *  # noqa: F403
