"""Helpers that several test modules share."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

DATA = Path(os.environ.get("HEADWATER_DATA", Path(__file__).parents[2] / "shared" / "data"))


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs the public data file {name}; see docs/architecture.md")
    return DATA / name


def matched(found, truth):
    """Each found column's absolute correlation with the true source it is matched to."""
    d = found.shape[1]
    correlation = np.abs(np.corrcoef(found.T, truth.T)[:d, d:])
    return correlation[linear_sum_assignment(-correlation)]
