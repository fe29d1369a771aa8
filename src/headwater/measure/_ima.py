"""How independent a mixing's mechanisms are: the IMA contrast and the IGCI criterion."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headwater.core.arrays import Array, extremes
from headwater.core.errors import InputError
from headwater.core.pytorch import evaluating
from headwater.core.validation import RandomState, as_real, as_table, generator
from headwater.measure._estimate import Estimate, with_warnings
from headwater.measure._tables import outlying_rows, without_outliers

_BLOCK = 4096  # rows whose Jacobians are computed at once


@dataclass(frozen=True)
class Contrast(Estimate):
    """An `Estimate` that is a mean over rows.

    Attributes
    ----------
    pointwise : (rows,) array
        Each row's own value, even that of an outlier which `notes` says the mean leaves out.
    """

    pointwise: Array = field(default_factory=lambda: np.empty(0), repr=False, compare=False)


def _log_volume(jacobians: Array) -> Array:
    """½ log det(JᵀJ), which for a square J is log |det J|."""
    with np.errstate(divide="ignore"):
        sides = np.linalg.diagonal(np.linalg.qr(jacobians, mode="r"))
        return np.log(np.abs(sides)).sum(axis=1)


def pointwise_contrast(jacobians: Array) -> Array:
    """For mixing Jacobians of shape (rows, outputs, sources)."""
    if not jacobians.shape[2]:
        return np.zeros(len(jacobians))
    lengths = np.linalg.norm(jacobians, axis=1, keepdims=True)
    return np.maximum(-_log_volume(jacobians / np.where(lengths > 0, lengths, 1.0)), 0.0)


def over_rows(f: Callable[..., Any], jacobian: bool = False) -> Callable[[Array], Array]:
    """A JAX function of one sample, or its Jacobian, compiled for many samples in float64."""
    import jax

    def flat(sample: jax.Array) -> jax.Array:
        return jax.numpy.asarray(f(sample)).ravel()

    compiled = jax.jit(jax.vmap(jax.jacfwd(flat) if jacobian else flat))

    def evaluate(samples: Array) -> Array:
        with jax.enable_x64(True):
            return np.asarray(compiled(samples))

    return evaluate


def differentiated(f: Callable[..., Any], sources: Array) -> Array:
    import jax

    blocks = np.split(sources, range(_BLOCK, len(sources), _BLOCK))
    with evaluating(f):
        try:
            return np.concatenate(list(map(over_rows(f, jacobian=True), blocks)))
        except (AttributeError, TypeError, jax.errors.TracerIntegerConversionError) as error:
            raise InputError(
                f"f cannot be differentiated at a sample of shape ({sources.shape[1]},): "
                f"{str(error).splitlines()[0]} Write it with jax.numpy, for one sample."
            ) from error


def _jacobians(f: Any, sources: Array) -> Array:
    model = getattr(f, "best_estimator_", f)
    if hasattr(model, "_mixing_jacobian"):
        jacobians = model._mixing_jacobian(sources)
    elif hasattr(model, "mixing_"):
        matrix = as_table("mixing_", model.mixing_, 1)
        jacobians = np.broadcast_to(matrix, (len(sources), *matrix.shape))
    elif callable(f):
        jacobians = differentiated(f, sources)
    else:
        raise InputError(
            f"f is a {type(f).__name__}. It must be a JAX function from one sample of the sources "
            "to the observed, or a fitted model of one view."
        )
    _, outputs, inputs = jacobians.shape
    if inputs != sources.shape[1] or outputs < inputs:
        raise InputError(
            f"f makes {outputs} outputs of {inputs} sources, and `sources` has {sources.shape[1]} "
            "columns. Pass the mixing, which has no fewer outputs than sources, and its sources."
        )
    finite = np.isfinite(jacobians).all(axis=(1, 2))
    if not finite.all():
        raise InputError(
            f"The Jacobian of f is not finite at {sources[finite.argmin()]}. Use only points where "
            "f is smooth."
        )
    return np.asarray(jacobians)


def mean_of_rows(
    quantity: str, pointwise: Array, rows: Array, extra_error: float = 0.0
) -> Contrast:
    values = pointwise[rows]
    mean = float(values.mean())
    contrast = Contrast(quantity, mean, (mean, mean), n_samples=len(values), pointwise=pointwise)
    if not np.isfinite(mean):
        note = "The Jacobian is singular at some points, so f is not invertible."
        return replace(contrast, notes=(note,))
    error = float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.inf
    reach = 1.96 * math.hypot(error, extra_error)
    interval = (mean - reach, mean + reach)
    return replace(contrast, interval=interval, monte_carlo_stderr=extra_error, data_stderr=error)


def _robustly(estimate: Callable[[Array], Contrast], points: Array) -> Contrast:
    contrast, notes = without_outliers(estimate, outlying_rows(points), float)
    with_warnings(replace(contrast, notes=notes))  # a singular Jacobian already shows as inf
    return replace(contrast, notes=(*contrast.notes, *notes))


def ima_contrast(f: Any, sources: ArrayLike) -> Contrast:
    """The mean of Σ log |∂f/∂s_i| - ½ log det(JᵀJ), where J is the Jacobian of the mixing f.

    It is 0 exactly when J has orthogonal columns (Gresele et al., 2021). Permuting the sources or
    mapping each on its own leaves it alone; scaling channels separately does not.

    Parameters
    ----------
    f : callable or fitted model
        A JAX function of one sample, with at least as many outputs as inputs. Of an autoencoder,
        the collapsed units are left out.
    sources : (rows, d) array
        For a model, what its `transform` returns. The error bar takes the rows to be independent.
        Outlying rows that would move the mean are left out, with a warning.

    Returns
    -------
    Contrast

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> import headwater as hw
    >>> shear = lambda s: jnp.array([s[0] + s[1], s[1]])
    >>> round(hw.measure.ima_contrast(shear, [[0.0, 0.0], [1.0, 2.0]]).value, 4)  # ½ log 2
    0.3466
    """
    points = as_table("sources", sources, 1)
    if hasattr(f, "_pointwise_contrast"):
        values = f._pointwise_contrast(points)
    else:
        values = pointwise_contrast(_jacobians(f, points))
    return _robustly(lambda rows: mean_of_rows("IMA contrast", values, rows), points)


def igci(
    f: Any, sources: ArrayLike, *, bounds: ArrayLike | None = None, random_state: RandomState = 0
) -> Contrast:
    """The mean of log |det J| over the sources, less its mean over a uniform box.

    It is 0 when the mixing f is not tuned to the sources' density (Janzing et al., 2012). It is
    also 0 for any f of uniform sources, so unlike `ima_contrast` it cannot expose a Darmois
    solution.

    Parameters
    ----------
    f : callable or fitted model
    sources : (rows, d) array
        Both as for `ima_contrast`.
    bounds : (low, high), optional
        The box: each a number, or one a source. By default the sources' range.
    random_state : int or Generator

    Returns
    -------
    Contrast
    """
    points = as_table("sources", sources, 2)
    uniform = generator(random_state).random((max(len(points), _BLOCK), points.shape[1]))
    log_volumes = _log_volume(_jacobians(f, points))

    def estimate(rows: Array) -> Contrast:
        box = as_real("bounds", extremes(points[rows]) if bounds is None else bounds)
        if box.shape not in ((2,), (2, points.shape[1])) or (box[0] >= box[1]).any():
            raise InputError(
                f"The bounds are {box.tolist()}. They must be (low, high) with low below high, "
                "each a number or one for every source."
            )
        reference = _log_volume(_jacobians(f, box[0] + (box[1] - box[0]) * uniform))
        with np.errstate(invalid="ignore"):
            error = float(reference.std() / np.sqrt(len(reference)))
            return mean_of_rows("IGCI criterion", log_volumes - reference.mean(), rows, error)

    return _robustly(estimate, points)
