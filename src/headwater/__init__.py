"""Headwater finds the hidden sources behind data, and says how far to trust them.

The names in `__all__` are the whole public interface. Each is imported on first use, so that
`import headwater` and `headwater --help` stay instant.
"""

from typing import TYPE_CHECKING

import lazy_loader

from headwater import separate as _separate

if TYPE_CHECKING:  # editors and the API pages cannot run what follows
    from headwater import causal as causal
    from headwater import datasets as datasets
    from headwater import measure as measure
    from headwater import plot as plot
    from headwater.core.criteria import Criteria as Criteria
    from headwater.core.errors import HeadwaterWarning as HeadwaterWarning
    from headwater.core.errors import InputError as InputError
    from headwater.core.storage.archive import checkpoints as checkpoints
    from headwater.core.version import __version__ as __version__
    from headwater.eeg import Cleaning as Cleaning
    from headwater.eeg import Labels as Labels
    from headwater.eeg import clean as clean
    from headwater.eeg import clean_together as clean_together
    from headwater.eeg import label as label
    from headwater.generate._estimators import GAN as GAN
    from headwater.generate._estimators import Autoregressive as Autoregressive
    from headwater.io import load as load
    from headwater.io import save as save
    from headwater.separate._autoencoders.estimators import VAE as VAE
    from headwater.separate._autoencoders.estimators import WAE as WAE
    from headwater.separate._causal.estimator import CausalICA as CausalICA
    from headwater.separate._convolutive.estimator import ConvolutiveICA as ConvolutiveICA
    from headwater.separate._flows.conditional import AuxiliaryICA as AuxiliaryICA
    from headwater.separate._flows.conditional import TemporalICA as TemporalICA
    from headwater.separate._flows.ima import IMA as IMA
    from headwater.separate._flows.post_nonlinear import PostNonlinearICA as PostNonlinearICA
    from headwater.separate._linear.adaptive import AdaptiveICA as AdaptiveICA
    from headwater.separate._linear.ica import ICA as ICA
    from headwater.separate._linear.sobi import SOBI as SOBI
    from headwater.separate._multiview.estimator import MultiViewICA as MultiViewICA
    from headwater.trust import Audit as Audit
    from headwater.trust import AutoICA as AutoICA
    from headwater.trust import Axes as Axes
    from headwater.trust import audit as audit
    from headwater.trust import find_axes as find_axes

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=["causal", "datasets", "measure", "plot"],
    submod_attrs={
        "eeg": ["Cleaning", "Labels", "clean", "clean_together", "label"],
        "core.errors": ["HeadwaterWarning", "InputError"],
        "core.criteria": ["Criteria"],
        "core.storage.archive": ["checkpoints"],
        "core.version": ["__version__"],
        "trust": ["Audit", "AutoICA", "Axes", "audit", "find_axes"],
        "io": ["load", "save"],
        "generate": ["GAN", "Autoregressive"],
        "separate": _separate.__all__,
    },
)
