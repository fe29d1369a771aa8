"""What the tests of discovery share."""

import headwater as hw
from benchmarks.causal.graphs import pairs_of
from headwater.core.errors import silenced

NOISE = "normal(0, 1)"


def discover(*args, **kwargs):
    with silenced():
        return hw.causal.discover(*args, **kwargs)


def sample(n=1000, seed=0, **equations):
    return hw.causal.SEM(equations).sample(n, random_state=seed)


def having(result, *verdicts):
    return pairs_of(edge for edge in result.edges if edge.verdict in verdicts)


def verdicts(result):
    return {str(edge): edge.verdict for edge in result.edges}


def links(result):
    return {frozenset(pair) for pair in pairs_of(result.edges)}


def departures(result):
    return {check.name for check in result.checks if check.found}
