"""The estimators: thin scikit-learn classes over pure functions."""

from headwater.separate._autoencoders.vae import VAE
from headwater.separate._autoencoders.wae import WAE
from headwater.separate._auxiliary import AuxiliaryICA
from headwater.separate._ica import ICA
from headwater.separate._ima import IMA
from headwater.separate._multi_view import MultiViewICA
from headwater.separate._post_nonlinear import PostNonlinearICA
from headwater.separate._temporal import TemporalICA

__all__ = [
    "ICA",
    "IMA",
    "VAE",
    "WAE",
    "AuxiliaryICA",
    "MultiViewICA",
    "PostNonlinearICA",
    "TemporalICA",
]
