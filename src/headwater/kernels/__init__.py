"""The hot loops, compiled by Numba: arrays in, arrays out, no validation.

Here are the compiler settings that they share.
"""

from collections.abc import Callable
from functools import partial

import numba
from numba.core.dispatcher import Dispatcher


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Compile without the GIL, and cache the machine code if any cache folder is writable."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


# Compiles a small function that is inlined into its callers, so that vectors stay in registers.
helper = partial(numba.njit, error_model="numpy", forceinline=True, no_cpython_wrapper=True)
# A `helper` that makes no array. It counts no references, which can outweigh short loops.
borrower = partial(helper, _nrt=False)
