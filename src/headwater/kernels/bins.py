"""Complex linear algebra for every frequency bin of a short-time Fourier transform.

Spectra are float32 planes of shape (bins, channels, 2, frames), real and then imaginary, so that
each operation runs along time in whole vectors. The frames are a multiple of `FRAMES`. Small
matrices are complex128. With `lags`, the rows are the channels as they were each of those numbers
of frames earlier. Threads share out the bins, so any number of them gives the same bits.
"""

from collections.abc import Callable

import numpy as np

from headwater.core.arrays import Array
from headwater.core.parallel import run_ranges
from headwater.kernels import borrower, kernel
from headwater.kernels import hermitian as h
from headwater.kernels.simd import fma, lane_sum, lanes, load, maximum, minimum, splat, sqrt, store

FRAMES = 16
NOW = (0,)
# Shares of a matrix's mean diagonal, which are added to that before it is factored.
_LOADING = 1e-5
_CLASS_LOADING = 1e-4
_WIENER_LOADING = 1e-6


def _by_bin(work: Callable[..., None], x: Array, *others: Array | float) -> None:
    """Call `work(first, last, x, *others)` on ranges of the frequency bins, one a thread."""
    run_ranges(lambda first, last: work(first, last, x, *others), len(x))


@kernel
def _lagged(x: Array, lags: Array, rows: Array) -> Array:
    """One bin's channels at each lag. `rows` was made as zeros, and its margins stay so."""
    if len(lags) == 1 and lags[0] == 0:
        return x
    channels, _, frames = x.shape
    for k, lag in enumerate(lags):
        for m in range(2 * channels):
            source = x[m // 2, m % 2, max(-lag, 0) :]
            target = rows[k * channels + m // 2, m % 2, max(lag, 0) :]
            for t in range(frames - abs(lag)):
                target[t] = source[t]
    return rows


@borrower
def _inner(a: Array, i: int, b: Array, j: int) -> complex:
    """The sum over frames of a[i] conj(b[j])."""
    frames = a.shape[2]
    i = 2 * frames * i
    j = 2 * frames * j
    rr = ii = ir = ri = splat(a, 0.0)
    for t in range(0, frames, lanes(a)):
        ar = load(a, i + t)
        ai = load(a, i + frames + t)
        br = load(b, j + t)
        bi = load(b, j + frames + t)
        rr = fma(ar, br, rr)
        ii = fma(ai, bi, ii)
        ir = fma(ai, br, ir)
        ri = fma(ar, bi, ri)
    return complex(lane_sum(rr + ii), lane_sum(ir - ri))


@borrower
def _weighted(x: Array, i: int, weights: Array, scratch: Array) -> None:
    frames = x.shape[2]
    for t in range(0, frames, lanes(x)):
        weight = load(weights, t)
        store(scratch, t, load(x, 2 * frames * i + t) * weight)
        store(scratch, frames + t, load(x, (2 * i + 1) * frames + t) * weight)


@borrower
def _covariance(x: Array, weights: Array, scratch: Array, c: Array, lane: int) -> None:
    """Its lower triangle, into one lane of the buffer c."""
    for i in range(len(x)):
        _weighted(x, i, weights, scratch)
        for j in range(i + 1):
            h.put_lane(c, i * len(x) + j, lane, _inner(scratch, 0, x, j))


@borrower
def _combined(w: Array, count: int, x: Array, t: int) -> h.Complex:
    """One vector of frames of the sum of w[j] x[j], where w holds float32 pairs."""
    frames = x.shape[2]
    rr = ii = ir = ri = splat(x, 0.0)
    for j in range(count):
        wr = w[2 * j]
        wi = w[2 * j + 1]
        xr = load(x, 2 * j * frames + t)
        xi = load(x, (2 * j + 1) * frames + t)
        rr = fma(xr, wr, rr)
        ii = fma(xi, wi, ii)
        ir = fma(xr, wi, ir)
        ri = fma(xi, wr, ri)
    return rr - ii, ir + ri


@borrower
def _narrow(w: Array, pairs: Array) -> None:
    for j in range(len(w)):
        pairs[2 * j] = w[j].real
        pairs[2 * j + 1] = w[j].imag


@borrower
def _apply(w: Array, x: Array, pairs: Array, y: Array) -> None:
    frames = x.shape[2]
    for k in range(len(w)):
        _narrow(w[k], pairs)
        for t in range(0, frames, lanes(x)):
            real, imaginary = _combined(pairs, len(x), x, t)
            store(y, 2 * k * frames + t, real)
            store(y, (2 * k + 1) * frames + t, imaginary)


@kernel
def _filtered(first: int, last: int, x: Array, lags: Array, w: Array, y: Array) -> None:
    rows = np.zeros((w.shape[2], 2, x.shape[3]), np.float32)
    pairs = np.empty(2 * len(rows), np.float32)
    for f in range(first, last):
        _apply(w[f], _lagged(x[f], lags, rows), pairs, y[f])


def filtered(w: Array, x: Array, lags: tuple[int, ...] = NOW) -> Array:
    """The spectra w x, for w of shape (bins, outputs, rows)."""
    y = np.empty((*w.shape[:2], *x.shape[2:]), np.float32)
    _by_bin(_filtered, x, np.array(lags), np.ascontiguousarray(w, complex), y)
    return y


@borrower
def _each_covariance(x: Array, weights: Array, scratch: Array, out: Array) -> None:
    for k in range(len(out)):
        for i in range(len(x)):
            _weighted(x, i, weights[k], scratch)
            for j in range(i + 1):
                total = _inner(scratch, 0, x, j)
                out[k, j, i] = total.conjugate()
                out[k, i, j] = total if j < i else total.real


@kernel
def _covariances(first: int, last: int, x: Array, weights: Array, out: Array) -> None:
    scratch = np.empty((1, 2, x.shape[3]), np.float32)
    for f in range(first, last):
        _each_covariance(x[f], weights[f % len(weights)], scratch, out[f])


def covariances(x: Array, weights: Array | None = None) -> Array:
    """(bins, k, channels, channels) sums of x xᴴ, under weights of shape (bins or 1, k, frames)."""
    weights = np.ones((1, 1, x.shape[3])) if weights is None else weights
    out = np.empty((len(x), weights.shape[1], x.shape[1], x.shape[1]), complex)
    _by_bin(_covariances, x, np.ascontiguousarray(weights, np.float32), out)
    return out


@kernel
def _regression(
    first: int, last: int, x: Array, lags: Array, y: Array, weights: Array, w: Array
) -> None:
    count, d = w.shape[1:]
    frames = x.shape[3]
    rows = np.zeros((d, 2, frames), np.float32)
    scratch = np.empty((1, 2, frames), np.float32)
    c = h.buffer(d * d)
    v = h.buffer(count * d)
    for start in range(first, last, lanes(c)):
        group = range(start, min(start + lanes(c), last))
        for f in group:
            lagged = _lagged(x[f], lags, rows)
            weight = weights[f % len(weights)]
            _covariance(lagged, weight, scratch, c, f - start)
            for k in range(count):
                _weighted(y[f], k, weight, scratch)
                for j in range(d):
                    h.put_lane(v, k * d + j, f - start, _inner(lagged, j, scratch, 0))
        h.factor(c, d, _LOADING)
        for k in range(count):
            h.solve(c, d, v[k * d :])
            for f in group:
                for j in range(d):
                    w[f, k, j] = h.get_lane(v, k * d + j, f - start).conjugate()


def regression(
    x: Array,
    y: Array,
    lags: tuple[int, ...] = NOW,
    weights: Array | None = None,
) -> Array:
    """The w for which w x is nearest to y, in squares under weights of shape (bins, frames)."""
    weights = np.ones((1, x.shape[3]), np.float32) if weights is None else weights
    w = np.empty((len(x), y.shape[1], len(lags) * x.shape[1]), complex)
    x, y, weights = (np.ascontiguousarray(a, np.float32) for a in (x, y, weights))
    _by_bin(_regression, x, np.array(lags), y, weights, w)
    return w


@borrower
def _new_row(w: Array, k: int, count: int, c: Array, gram: Array, a: Array, v: Array) -> None:
    """Replace row k of the buffer w by (c⁻¹ a)ᴴ at unit power, for a of w's pseudo-inverse."""
    d = len(a)
    for i in range(count):
        h.put(v, i, h.constant(v, i == k), 1.0)
        for j in range(i + 1):
            total = h.constant(v, 0.0)
            for m in range(d):
                total = h.plus(total, h.get(w, i * d + m), h.conjugate(h.get(w, j * d + m)))
            h.put(gram, i * count + j, total, 1.0)
    h.factor(gram, count, 1e-12)
    h.solve(gram, count, v)
    for m in range(d):
        total = h.constant(v, 0.0)
        for i in range(count):
            total = h.plus(total, h.conjugate(h.get(w, i * d + m)), h.get(v, i))
        h.put(a, m, total, 1.0)
    for m in range(d):
        h.put(v, m, h.get(a, m), 1.0)
    h.solve(c, d, v)
    total = h.constant(v, h.TINY)
    for m in range(d):
        total = h.plus(total, h.conjugate(h.get(v, m)), h.get(a, m))
    scale = 1.0 / sqrt(total[0])
    for m in range(d):
        h.put(w, k * d + m, h.conjugate(h.get(v, m)), scale)


@borrower
def _powers(w: Array, x: Array, pairs: Array, out: Array) -> None:
    frames = x.shape[2]
    for k in range(len(w)):
        _narrow(w[k], pairs)
        for t in range(0, frames, lanes(x)):
            real, imaginary = _combined(pairs, len(x), x, t)
            store(out, k * frames + t, fma(real, real, imaginary * imaginary))


@kernel
def _project(first: int, last: int, x: Array, weights: Array, w: Array, power: Array) -> None:
    count, d = w.shape[1:]
    scratch = np.empty((1, 2, x.shape[3]), np.float32)
    rows = h.buffer(count * d)
    c = h.buffer(d * d)
    gram = h.buffer(count * count)
    a = h.buffer(d)
    v = h.buffer(d)
    size = np.sqrt(x.shape[3])
    pairs = np.empty(2 * d, np.float32)
    for start in range(first, last, lanes(c)):
        group = range(start, min(start + lanes(c), last))
        for f in group:
            for n in range(count * d):
                h.put_lane(rows, n, f - start, w[f, n // d, n % d])
        for k in range(count):
            for f in group:
                _covariance(x[f], weights[f % len(weights), k], scratch, c, f - start)
            h.factor(c, d, _LOADING)
            _new_row(rows, k, count, c, gram, a, v)
        for f in group:
            for n in range(count * d):
                w[f, n // d, n % d] = size * h.get_lane(rows, n, f - start)
            _powers(w[f], x[f], pairs, power[f])


def project(w: Array, x: Array, weights: Array) -> Array:
    """One sweep of iterative projection (Ono, 2011) over the rows of w, in place.

    `x` is white, and `weights` is one over each source's variance. With fewer sources than
    channels the rest is a Gaussian background that is uncorrelated with them (Scheibler and Ono,
    2019). It returns the sources' powers, of shape (bins, sources, frames).
    """
    power = np.empty((*w.shape[:2], x.shape[3]), np.float32)
    _by_bin(_project, x, np.ascontiguousarray(weights, np.float32), w, power)
    return power


@borrower
def _inverse_root(c: Array, d: int, out: Array) -> None:
    """The columns of the inverse of the factor c, one after another."""
    for j in range(d):
        for i in range(d):
            h.put(out, j * d + i, h.constant(c, i == j), 1.0)
        h.forward(c, d, out[j * d :])


@borrower
def _distances(x: Array, inverse: Array, lane: int, pairs: Array, out: Array) -> None:
    """xᴴ B⁻¹ x for each frame, where B is scaled to a determinant of 1."""
    d = len(x)
    volume = 1.0
    for i in range(d):
        volume *= inverse[i * d + i, 0, lane]
    scale = volume ** (-1 / d)
    for i in range(d):
        for j in range(i + 1):
            for part in range(2):
                pairs[i, 2 * j + part] = scale * inverse[j * d + i, part, lane]
    for t in range(0, x.shape[2], lanes(x)):
        total = splat(x, 1e-12)
        for i in range(d):
            real, imaginary = _combined(pairs[i], i + 1, x, t)
            total = fma(real, real, fma(imaginary, imaginary, total))
        store(out, t, total)


@borrower
def _posterior(q: Array, d: int, prior: Array, mask: Array) -> None:
    count, frames = q.shape
    for t in range(0, frames, lanes(q)):
        least = load(q, t)
        total = splat(q, h.TINY)
        for k in range(1, count):
            least = minimum(least, load(q, k * frames + t))
        for k in range(count):
            ratio = maximum(least / load(q, k * frames + t), 1e-3)  # short of underflow
            odds = load(prior, k * frames + t)
            for _ in range(d):
                odds = odds * ratio
            store(mask, k * frames + t, odds)
            total = total + odds
        for k in range(count):
            store(mask, k * frames + t, maximum(load(mask, k * frames + t) / total, 1e-7))


@kernel
def _assign(
    first: int,
    last: int,
    x: Array,
    shapes: Array,
    prior: Array,
    masks: Array,
    distances: Array,
) -> None:
    count, d = shapes.shape[1:3]
    c = h.buffer(d * d)
    inverse = h.buffer(d * d)
    pairs = np.empty((d, 2 * d), np.float32)
    for start in range(first, last, lanes(c)):
        group = range(start, min(start + lanes(c), last))
        for k in range(count):
            for f in group:
                for i in range(d):
                    for j in range(i + 1):
                        h.put_lane(c, i * d + j, f - start, shapes[f, k, i, j])
            h.factor(c, d, _CLASS_LOADING)
            _inverse_root(c, d, inverse)
            for f in group:
                _distances(x[f], inverse, f - start, pairs, distances[f, k])
        for f in group:
            _posterior(distances[f], d, prior[f % len(prior)], masks[f])


def assign(x: Array, shapes: Array, prior: Array) -> tuple[Array, Array]:
    """The posterior of each point under a mixture of complex angular central Gaussians.

    `shapes` are the classes' matrices, and `prior` is (bins or 1, classes, frames). With the
    posteriors come the squared distances xᴴ B⁻¹ x, by which the next estimate divides.
    """
    masks, distances = np.empty((2, *shapes.shape[:2], x.shape[3]), np.float32)
    prior = np.ascontiguousarray(prior, np.float32)
    _by_bin(_assign, x, np.ascontiguousarray(shapes), prior, masks, distances)
    return masks, distances


@borrower
def _copy(source: Array, start: int, step: int, target: Array, at: int, stride: int) -> None:
    """One vector from each plane, between spectra and a buffer."""
    for plane in range(2 * len(target)):
        store(target, at + plane * stride, load(source, start + plane * step))


@borrower
def _inverted(x: Array, total: Array, room: tuple[Array, ...], y: Array, outer: Array) -> None:
    """For one bin: y = Σ⁻¹ x and y yᴴ, and Σ⁻¹ in the place of `total`, which holds Σ."""
    d, _, frames = x.shape
    c, solved, column, product = room
    width = lanes(x)
    for t in range(0, frames, width):
        _copy(total, t, frames, c, 0, width)
        h.factor(c, d, _WIENER_LOADING)
        _copy(x, t, frames, solved, 0, width)
        h.solve(c, d, solved)
        _copy(solved, 0, width, y, t, frames)
        for j in range(d):
            for i in range(d):
                h.put(column, i, h.constant(c, i == j), 1.0)
            h.solve(c, d, column)
            for i in range(d):
                h.put(column, i, h.conjugate(h.get(column, i)), 1.0)  # which makes it row j
                both = h.plus(h.constant(c, 0.0), h.get(solved, j), h.conjugate(h.get(solved, i)))
                h.put(product, i, both, 1.0)
            _copy(column, 0, width, total[j * d : (j + 1) * d], t, frames)
            _copy(product, 0, width, outer[j * d : (j + 1) * d], t, frames)


@kernel
def _wiener(
    first: int, last: int, x: Array, shapes: Array, v: Array, y: Array, ratio: Array, slope: Array
) -> None:
    _, d, _, frames = x.shape
    c = np.empty((d * d, 2, lanes(x)), np.float32)
    outer = np.empty((2 * d * d, frames), np.float32)
    room = (c, c[:d].copy(), c[:d].copy(), c[:d].copy())
    planes = (d * d, 2, frames)
    for f in range(first, last):
        total = shapes[f].T @ v[f]
        _inverted(x[f], total.reshape(planes), room, y[f], outer.reshape(planes))
        ratio[f] = (shapes[f] @ outer) / (shapes[f] @ total)
        slope[f] = v[f] @ (outer - total).T


def wiener(x: Array, shapes: Array, variances: Array) -> tuple[Array, Array, Array]:
    """What is needed of Gaussian points whose covariance Σ is a sum over sources of v R.

    `shapes` are the sources' matrices R, and `variances` is (bins, sources, frames). It returns
    the spectra y = Σ⁻¹ x; the ratios yᴴ R y / tr(Σ⁻¹ R), which are 1 where v is at its best; and
    the log-likelihood's slope in each R, the sum of v (y yᴴ - Σ⁻¹) over the frames.
    """
    variances = np.ascontiguousarray(variances, np.float32)
    pairs = shapes.astype(np.complex64, order="C").view(np.float32).reshape(*shapes.shape[:2], -1)
    y = np.empty_like(x)
    ratio = np.empty_like(variances)
    slope = np.empty_like(pairs)
    _by_bin(_wiener, x, pairs, variances, y, ratio, slope)
    return y, ratio, slope.view(np.complex64).reshape(shapes.shape)
