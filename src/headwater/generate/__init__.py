"""Generative models, small enough to train in a minute. They are there to be measured."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"_estimators": ["Autoregressive", "GAN"]}
)
