"""`hw.VAE` and `hw.WAE`. Only `fitting`, `objectives` and `running` import JAX."""
