"""`hw.VAE` and `hw.WAE`. Only `fitting` and `objectives` import JAX."""
