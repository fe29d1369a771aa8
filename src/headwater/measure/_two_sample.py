"""How far apart two samples are: MMD, a classifier's bound, and the Wasserstein distance."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist, pdist

from headwater.core.arrays import Array, ArrayFunction, row_blocks
from headwater.core.errors import InputError, counted, listing, silenced, warn
from headwater.core.progress import progress
from headwater.core.pytorch import evaluating, seeded
from headwater.core.result import Result
from headwater.core.validation import (
    Data,
    RandomState,
    as_real,
    as_table,
    check_count,
    check_positive,
    generator,
)
from headwater.measure._divergence import divergence
from headwater.measure._estimate import Estimate, rounded, with_warnings
from headwater.measure._generators import Divergence, Generator, make_generator
from headwater.measure._mixture import Posteriors, as_mixture
from headwater.measure._mixture.monte_carlo import Z
from headwater.measure._tables import as_frame, column_names, outlying_cells, outlying_rows

_MOST_MMD_ROWS = 50_000  # its time grows as their square
_MOST_PERMUTATION_CELLS = 200_000_000  # 1.6 GB of marks
_MOST_TRANSPORTED_ROWS = 20_000  # 3.2 GB of costs
_LEAST_MASS = 1e-12  # what a transport plan moves below this is rounding
_FAR = 1e5  # squared bandwidths from the centre, beyond which an expanded square loses digits


def in_order_of(x: Data, y: Data, names: tuple[str, str], insist: bool = False) -> Data:
    """`y` with its columns as in `x`, if both name theirs.

    Tables with no name in common stay in their order, unless you `insist`.
    """
    first = column_names(x)
    second = column_names(y)
    if first is None or second is None or first == second:
        return y
    odd = sorted(set(first) ^ set(second))
    if not insist and set(first).isdisjoint(second):
        return y
    if odd:
        raise InputError(
            f"Only one of {names[0]} and {names[1]} has {listing(map(repr, odd))}. Columns are "
            "paired by name, so name them alike, or choose those that both have."
        )
    if len(set(first)) < max(len(first), len(second)):
        raise InputError(
            f"A column name is repeated, and {names[0]} and {names[1]} have their columns in "
            "different orders, so they cannot be paired. Give each a name of its own."
        )
    return as_frame(y).iloc[:, [second.index(name) for name in first]]


def _flat(name: str, sample: Data, fewest: int) -> Array:
    values = as_real(name, sample)
    return as_table(name, values.reshape(len(values), -1) if values.ndim > 2 else values, fewest)


def two_samples(
    x: Data, y: Data, fewest: int, names: tuple[str, str] = ("x", "y")
) -> tuple[Array, Array]:
    y = in_order_of(x, y, names)
    x = _flat(names[0], x, fewest)
    y = _flat(names[1], y, fewest)
    if x.shape[1] != y.shape[1]:
        raise InputError(
            f"{names[0]} has {x.shape[1]} columns and {names[1]} has {y.shape[1]}; they must match."
        )
    return x, y


def _clipper(points: Array) -> ArrayFunction:
    """Pull each column's outliers in to the range of the rest, and centre it."""
    outliers = outlying_cells(points)
    centre = np.median(points, axis=0)
    rest = np.where(outliers, centre, points)
    low = np.where((outliers & (points < centre)).any(axis=0), rest.min(axis=0), -np.inf)
    high = np.where((outliers & (points > centre)).any(axis=0), rest.max(axis=0), np.inf)
    return lambda z: np.clip(z, low, high) - centre


@dataclass(frozen=True)
class MMDTest(Result):
    """The result of `mmd`.

    Attributes
    ----------
    value, stderr : float
        The unbiased squared MMD, which can fall below 0, and its standard error.
    p_value : float
        Of the permutation test that the two distributions are equal.
    bandwidth : float
        The kernel's, in the units of the samples.
    """

    value: float
    stderr: float
    p_value: float
    bandwidth: float

    @property
    def summary(self) -> str:
        """The statistic and its p-value."""
        value, error = (rounded(x, self.stderr) for x in (self.value, self.stderr))
        return f"squared MMD: {value} ± {error}, p = {self.p_value:.3f}"


def mmd(
    x: Data,
    y: Data,
    *,
    bandwidth: float | None = None,
    n_permutations: int = 499,
    random_state: RandomState = None,
) -> MMDTest:
    """The maximum mean discrepancy between two samples, with a permutation test.

    Parameters
    ----------
    x, y : (rows, d) arrays
        Independent rows, at most 50,000 in all. The columns should share a unit.
    bandwidth : float, optional
        Of the kernel exp(-|a - b|² / 2 bandwidth²); by default the median distance between points.
    n_permutations : int
        The smallest possible p-value is 1 / (n_permutations + 1).
    random_state : int or Generator, optional

    Returns
    -------
    MMDTest
    """
    x, y = two_samples(x, y, fewest=4)
    m = len(x)
    n = len(y)
    total = m + n
    rng = generator(random_state)
    if total > _MOST_MMD_ROWS:
        raise InputError(
            f"There are {total:,} rows and the limit is {_MOST_MMD_ROWS:,}. Subsample."
        )
    check_count("n_permutations", n_permutations, most=_MOST_PERMUTATION_CELLS // total)
    pooled = np.vstack([x, y])
    if bandwidth is None:
        distances = pdist(pooled[rng.permutation(total)[:2000]])
        bandwidth = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        spans = np.ptp(_clipper(pooled)(pooled), axis=0)
        unseen = np.flatnonzero((spans > 0) & (spans < bandwidth / 100))
        if len(unseen):
            warn(
                f"The columns {listing(unseen)} span less than 1% of the bandwidth, so the test is "
                "blind to them. If they have other units, standardise the columns first."
            )
    pooled = (pooled - np.median(pooled, axis=0)) / check_positive("bandwidth", bandwidth)

    # Column 0 marks the rows of x, and each other column a permutation of that.
    in_x = np.arange(total) < m
    marks = rng.permuted(np.tile(in_x, (n_permutations + 1, 1)), axis=1).T
    marks[:, 0] = in_x
    marks = marks.astype(np.float64)
    halves = (pooled**2).sum(axis=1) / 2
    inside = np.zeros(n_permutations + 1)
    to_all = np.empty(total)
    to_x = np.empty(total)
    blocks = list(row_blocks(total, total // 8))
    with progress("Comparing", len(blocks)) as advance:
        for rows in blocks:
            exponent = pooled[rows] @ pooled.T - halves[rows, None] - halves
            far = halves[rows] > _FAR
            exponent[far] = -cdist(pooled[rows][far], pooled, "sqeuclidean") / 2
            kernel = np.exp(exponent, out=exponent)
            np.fill_diagonal(kernel[:, rows], 0.0)
            sums = kernel @ marks
            inside += (marks[rows] * sums).sum(axis=0)
            to_all[rows] = kernel.sum(axis=1)
            to_x[rows] = sums[:, 0]
            advance()
    across = to_all @ marks - inside
    outside = to_all.sum() - inside - 2 * across
    values = inside / (m * (m - 1)) + outside / (n * (n - 1)) - 2 * across / (m * n)
    witness = to_x / (m - in_x) - (to_all - to_x) / (n - 1 + in_x)
    variance = 4 * (witness[:m].var() / m + witness[m:].var() / n)
    p_value = float(np.mean(values >= values[0] - 1e-9 * np.abs(values).max()))
    return MMDTest(float(values[0]), math.sqrt(max(variance, values[1:].var())), p_value, bandwidth)


@dataclass(frozen=True, kw_only=True)
class ClassifierBound(Estimate):
    """An `Estimate` that is a lower bound on a divergence.

    Attributes
    ----------
    log_ratio : callable
        From (m, d) points to the fitted log q/p, (m,).
    """

    log_ratio: Callable[[Data], Array] = field(repr=False, compare=False)


def _fit_ratio(x: Array, y: Array, rng: np.random.Generator) -> ArrayFunction:
    """log q/p from whichever classifier has the best loss on rows that it was not fitted on."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures, SplineTransformer, StandardScaler

    points = np.vstack([x, y])
    labels = np.repeat([1, 0], [len(x), len(y)])
    held = np.concatenate([np.arange(len(x)), np.arange(len(y))]) % 4 == 0
    features = [[], [SplineTransformer(knots="quantile", extrapolation="constant")]]
    if x.shape[1] <= 32:
        features.append([PolynomialFeatures(2, include_bias=False)])
    models = [
        make_pipeline(StandardScaler(), *steps, LogisticRegression(max_iter=2000))
        for steps in features
    ]
    seed = int(rng.integers(2**31))
    models.append(
        HistGradientBoostingClassifier(early_stopping=len(x) > 50 < len(y), random_state=seed)
    )

    def loss(model: Any) -> float:
        logits = model.fit(points[~held], labels[~held]).decision_function(points[held])
        return float(np.logaddexp(0, np.where(labels[held], -logits, logits)).mean())

    best = min(models, key=loss).fit(points, labels)
    return lambda z: best.decision_function(z) - math.log(len(x) / len(y))


def _trusted_range(f: Generator, x_rows: int, y_rows: int) -> tuple[float, float]:
    """The log-ratios whose terms are small enough for so few rows to average."""
    steps = np.linspace(0, 30, 601)
    low = steps[np.abs(f.slope(-steps)) <= math.sqrt(x_rows)].max()
    high = steps[f.conjugate(steps) <= math.sqrt(y_rows)].max()
    return -float(low), float(high)


class Classified:
    """Each row's log q/p, from a classifier that has not seen it."""

    def __init__(self, x: Array, y: Array, rng: np.random.Generator) -> None:
        pooled = np.vstack([x, y])
        self.clipped = _clipper(pooled)  # no map of both can raise their divergence
        self.like = x[:1]
        self.ratios = []
        points = self.clipped(pooled)
        scores = np.empty(len(points))
        of_x = rng.permutation(len(x))
        of_y = len(x) + rng.permutation(len(y))
        for held, seen in ((0, 1), (1, 0)):
            ratio = _fit_ratio(points[of_x[seen::2]], points[of_y[seen::2]], rng)
            rows = np.r_[of_x[held::2], of_y[held::2]]
            scores[rows] = ratio(points[rows])
            self.ratios.append(ratio)
        self.at_x, self.at_y = np.split(scores, [len(x)])

    def log_ratio(self, points: Data) -> Array:
        points = self.clipped(two_samples(points, self.like, fewest=1)[0])
        return np.mean([ratio(points) for ratio in self.ratios], axis=0)

    def bound(self, f: Generator) -> ClassifierBound:
        m = len(self.at_x)
        n = len(self.at_y)
        low, high = _trusted_range(f, m, n)
        capped = float((self.at_x > high).mean()) if f.ceiling == math.inf else 0.0
        at_x = np.clip(self.at_x, low, high)
        at_y = np.clip(self.at_y, low, high)
        gain = f.slope(at_x)
        cost = f.conjugate(at_y)
        value = float(gain.mean() - cost.mean())
        stderr = math.sqrt(gain.var() / m + cost.var() / n)
        # Either sample may by chance have no row where the other shows that the terms are extreme.
        unseen = f.conjugate(at_x).max() / n - f.slope(at_y).min() / m
        note = (
            f"The density ratio was capped at {math.exp(high):.3g} for {capped:.0%} of x, since "
            f"{n:,} rows of y cannot vouch for more. The divergence may be far larger."
        )

        return ClassifierBound(
            f"lower bound on {f.name}",
            value,
            (max(value - Z * stderr - 3 * max(float(unseen), 0.0), 0.0), f.ceiling),
            data_stderr=stderr,
            notes=(note,) if capped > 0.1 else (),
            log_ratio=self.log_ratio,
        )


def classifier_divergence(
    x: Data,
    y: Data,
    f: Divergence = "kl",
    *,
    alpha: float | None = None,
    beta: float | None = None,
    random_state: RandomState = None,
) -> ClassifierBound:
    """A lower bound on the f-divergence of q from p, from samples `x` of q and `y` of p.

    A classifier estimates ρ = q/p on half of the rows, and E_q f'(ρ) - E_p f*(f'(ρ)) is averaged
    on the others (Nguyen, Wainwright and Jordan, 2010). Samples give no upper bound, so the
    interval ends at the most that the divergence can be.

    Parameters
    ----------
    x, y : (rows, d) arrays
        At least 40 independent rows each.
    f, alpha, beta
        As for `divergence`.
    random_state : int or Generator, optional

    Returns
    -------
    ClassifierBound
    """
    x, y = two_samples(x, y, fewest=40)
    chosen = make_generator(f, alpha, beta)
    rng = generator(random_state)
    return with_warnings(Classified(x, y, rng).bound(chosen))


@dataclass(frozen=True, kw_only=True)
class Wasserstein(Estimate):
    """An `Estimate` of a Wasserstein distance.

    Attributes
    ----------
    floor : float
        About what two samples of this size from one distribution would show: the bias of `value`
        where the distributions are equal. It falls only as rows^(-1/d).
    """

    floor: float


def _transport(
    x: Array, y: Array, p: float, masses: tuple[Array, Array] | None = None
) -> tuple[float, float]:
    """The distance between the samples, and its standard error from the dual potentials.

    The solver resolves costs only relative to the largest, so one far row would hide all the
    others. But no optimal plan has a move that costs more than a chain of any plan's moves through
    all the rows. So longer ones are cut to that, and the problem is solved again.
    """
    try:
        import ot
    except ImportError:
        raise InputError(
            'The Wasserstein distance needs POT. Run pip install pot, or pip install ".[ot]" in '
            "Headwater's checkout."
        ) from None
    distances = cdist(x, y)
    ceiling = distances.max()
    unit = np.inf
    while 0 < ceiling < unit / 2:
        unit = ceiling
        cost = np.minimum(distances / unit, 1) ** p
        plan, log = ot.emd(*(masses or ([], [])), cost, numItermax=2**31 - 1, log=True)
        used = plan > _LEAST_MASS
        ceiling = distances[used].max() * (len(x) + len(y)) ** (1 / p)
    if not ceiling:
        return 0.0, 0.0
    total = plan[used] @ cost[used]
    error = np.sqrt(log["u"].var() / len(x) + log["v"].var() / len(y))
    distance = total ** (1 / p)
    return float(unit * distance), float(unit * ((total + error) ** (1 / p) - distance))


def _thinned(sample: Array, far: Array, most: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """At most `most` shuffled rows, and their masses. The `far` ones keep their exact share."""
    order = rng.permutation(len(sample))
    is_far = far[order]
    place = np.where(is_far, is_far.cumsum(), (~is_far).cumsum())
    room = min(far.sum(), max(most // 2, most - (~far).sum()))
    rows = order[place <= np.where(is_far, room, most - room)]
    kind = far[rows].astype(int)
    return sample[rows], np.bincount(far)[kind] / np.bincount(kind)[kind] / len(sample)


def _shift(x: Array, y: Array) -> float:
    """A lower limit for the distance between the means, which no transport can beat."""
    direction = x[::2].mean(axis=0) - y[::2].mean(axis=0)
    a, b = (z[1::2] @ direction / max(np.linalg.norm(direction), 1e-300) for z in (x, y))
    return float(a.mean() - b.mean() - 2.5 * math.sqrt(a.var() / len(a) + b.var() / len(b)))


def wasserstein(
    x: Data, y: Data, *, p: float = 2, max_rows: int = 3000, random_state: RandomState = None
) -> Wasserstein:
    """The p-Wasserstein distance between two samples, by exact optimal transport. It needs POT.

    The value is too high for the distributions behind the samples, by up to about `floor`, and
    in more than a few dimensions that may be most of it. The interval allows for this.

    Parameters
    ----------
    x, y : (rows, d) arrays
        Independent rows, whose columns share a unit.
    p : float
        The order, from 1.
    max_rows : int
        A larger sample is cut to this many random rows, with a note. At most 20,000.
    random_state : int or Generator, optional

    Returns
    -------
    Wasserstein
        In the units of the samples.
    """
    x, y = two_samples(x, y, fewest=4)
    rng = generator(random_state)
    check_count("max_rows", max_rows, 4, _MOST_TRANSPORTED_ROWS)
    if check_positive("p", p) < 1:
        raise InputError(f"p is {p}; it must be at least 1.")
    notes = []
    longest = max(len(x), len(y))
    shift = _shift(rng.permutation(x), rng.permutation(y))
    far_x, far_y = np.split(outlying_rows(np.vstack([x, y])), [len(x)])
    x, x_masses = _thinned(x, far_x, max_rows, rng)
    y, y_masses = _thinned(y, far_y, max_rows, rng)
    if longest > max_rows:
        notes.append(f"It uses {max_rows:,} random rows of {longest:,}. Raise max_rows for more.")
    value, stderr = _transport(x, y, p, (x_masses, y_masses))
    # On average, two halves of a sample are further apart than the whole is from its source.
    halves = [_transport(z[::2], z[1::2], p)[0] for z in (x, y)]
    low = max(value - sum(halves) - Z * stderr, shift, 0.0)
    floor = sum(halves) / 2
    if far_x.any() or far_y.any():
        notes.append(
            f"{counted(far_x.sum(), 'row')} of the first sample and {far_y.sum():,} of the second "
            "lie far beyond the rest. They count in the value, and may decide it and the "
            "interval. Check for codes of missing values, such as -9999."
        )
    elif floor > value / 2 > 0:
        notes.append(
            f"Samples of one distribution would be about {floor:.3g} apart, so the value "
            f"{value:.3g} may be largely bias. Rely on the interval."
        )
    interval = (min(low, value), value + (Z + 1) * stderr)
    name = f"{p:g}-Wasserstein distance"
    return with_warnings(
        Wasserstein(name, value, interval, data_stderr=stderr, notes=tuple(notes), floor=floor)
    )


@dataclass(frozen=True, kw_only=True)
class WassersteinBound(Estimate):
    """An `Estimate` that is an upper bound: `reconstruction + lipschitz * latent`.

    Attributes
    ----------
    reconstruction : float
        The root mean square distance from a row to its decoded draw.
    latent : float
        √(2 KL), which bounds the 2-Wasserstein distance of the aggregate posterior from N(0, I).
    lipschitz : float
        The decoder's constant, as given or as seen.
    """

    reconstruction: float
    latent: float
    lipschitz: float


def _steepest(decode: ArrayFunction, points: Array) -> float:
    """The largest singular value of the decoder's Jacobian at these points."""
    steps = 1e-2 * np.eye(points.shape[1])
    slopes = (np.subtract(*np.split(decode(np.vstack([z + steps, z - steps])), 2)) for z in points)
    return max(math.sqrt(np.linalg.eigvalsh(j @ j.T)[-1]) for j in slopes) / 2e-2


def wasserstein_bound(
    x: Data,
    q: Posteriors,
    decoder: Callable[..., ArrayLike],
    *,
    lipschitz: float | None = None,
    random_state: RandomState = None,
) -> WassersteinBound:
    """An upper bound on the 2-Wasserstein distance from the data to decoded draws of N(0, I).

    By the triangle inequality it is at most the reconstruction error, plus the decoder's Lipschitz
    constant times the latent distance, which Talagrand's inequality bounds by √(2 KL).

    Parameters
    ----------
    x : (rows, ...) array
        Rows that the model was not trained on.
    q : Mixture
        Their posteriors, in the same order.
    decoder : callable
        From (m, d) NumPy points to m rows like those of `x`; or a PyTorch module, which runs in
        evaluation mode and is left as it was.
    lipschitz : float, optional
        By default the steepest slope at 500 points, which may be too low, as a note then says.
    random_state : int or Generator, optional

    Returns
    -------
    WassersteinBound
        Its interval runs from 0 to the bound with its sampling error.
    """
    x = as_real("x", x)
    q = as_mixture(q)
    rng = generator(random_state)
    if x.shape[:1] != (len(q),) or q._parts.space != "real":
        raise InputError(
            f"x has shape {x.shape}, and q has {len(q):,} {q._parts.space} posteriors. There "
            "must be one for each row, over the real numbers."
        )
    x = x.reshape(len(x), -1)
    network = getattr(decoder, "__self__", decoder)  # the owner of a method such as `decode`
    like = next(iter(getattr(network, "parameters", tuple)()), None)

    def decode(z: Array) -> Array:
        decoded = as_real(
            "the decoder's output", decoder(z if like is None else like.new_tensor(z))
        )
        if decoded.size != len(z) * x.shape[1]:
            raise InputError(
                f"For {len(z):,} points the decoder gave shape {decoded.shape}, and a row of x has "
                f"{x.shape[1]:,} values. They must match."
            )
        return decoded.reshape(len(z), -1)

    codes = q._parts.draw(np.arange(len(q)), rng)[0]
    notes = []
    blocks = (slice(at, at + 512) for at in range(0, len(x), 512))
    with evaluating(decoder), seeded(rng):
        errors = np.concatenate([((decode(codes[b]) - x[b]) ** 2).sum(axis=1) for b in blocks])
        if lipschitz is None:
            seen = np.vstack([rng.permutation(codes)[:250], rng.normal(size=(250, q.dim))])
            lipschitz = _steepest(decode, seen)
            notes.append(
                f"The decoder's steepest slope seen is {lipschitz:.3g}, and it may be steeper "
                "elsewhere. For a guarantee, pass its Lipschitz constant as lipschitz."
            )
    squared = float(q.weights @ errors)
    stderr = math.sqrt(q.weights**2 @ (errors - squared) ** 2)
    lipschitz = check_positive("lipschitz", lipschitz, or_zero=True)
    with silenced():  # KL errs high, which a bound may
        kl = divergence(q, random_state=rng)
    reconstruction = math.sqrt(squared)
    latent = math.sqrt(2 * max(kl.value, 0.0))
    value = reconstruction + lipschitz * latent
    high = math.sqrt(squared + Z * stderr) + lipschitz * math.sqrt(2 * kl.interval[1])
    bound = WassersteinBound(
        "upper bound on the 2-Wasserstein distance",
        value,
        (0.0, high),
        data_stderr=(high - value) / Z if high < math.inf else 0.0,
        notes=tuple(notes),
        reconstruction=reconstruction,
        latent=latent,
        lipschitz=lipschitz,
    )
    return with_warnings(bound)
