"""The separators: thin scikit-learn classes over pure functions, listed in `registry`."""

import lazy_loader

from headwater.separate.registry import METHODS

_CLASSES = {
    method.module: list({other.class_name for other in METHODS if other.module == method.module})
    for method in METHODS
}

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_CLASSES)
