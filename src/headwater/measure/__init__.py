"""Measure latent spaces: divergences, information, and how far two representations agree."""

from headwater.measure._comparison import Comparison, Pair, compare
from headwater.measure._divergence import Curve, curve, divergence
from headwater.measure._estimate import Estimate
from headwater.measure._generated import SampleComparison, Share, compare_samples
from headwater.measure._generators import Rates, gaussian_divergence, rates
from headwater.measure._ima import Contrast, ElboGap, elbo_gap, igci, ima_contrast
from headwater.measure._information import (
    KLSplit,
    LatentSpace,
    active_units,
    dimension_wise_kl,
    entropy,
    kl_split,
    latent_space,
    mutual_information,
    total_correlation,
)
from headwater.measure._mixture import Mixture
from headwater.measure._scores import (
    DCI,
    amari_distance,
    cca,
    cka,
    dci,
    linear_r2,
    mcc,
    mutual_information_gap,
)
from headwater.measure._two_sample import (
    ClassifierBound,
    MMDTest,
    Wasserstein,
    WassersteinBound,
    classifier_divergence,
    mmd,
    wasserstein,
    wasserstein_bound,
)
from headwater.measure._views import DistinctViews, distinct_views
from headwater.measure.terms import divergence_loss, total_correlation_loss

__all__ = [
    "DCI",
    "ClassifierBound",
    "Comparison",
    "Contrast",
    "Curve",
    "DistinctViews",
    "ElboGap",
    "Estimate",
    "KLSplit",
    "LatentSpace",
    "MMDTest",
    "Mixture",
    "Pair",
    "Rates",
    "SampleComparison",
    "Share",
    "Wasserstein",
    "WassersteinBound",
    "active_units",
    "amari_distance",
    "cca",
    "cka",
    "classifier_divergence",
    "compare",
    "compare_samples",
    "curve",
    "dci",
    "dimension_wise_kl",
    "distinct_views",
    "divergence",
    "divergence_loss",
    "elbo_gap",
    "entropy",
    "gaussian_divergence",
    "igci",
    "ima_contrast",
    "kl_split",
    "latent_space",
    "linear_r2",
    "mcc",
    "mmd",
    "mutual_information",
    "mutual_information_gap",
    "rates",
    "total_correlation",
    "total_correlation_loss",
    "wasserstein",
    "wasserstein_bound",
]
