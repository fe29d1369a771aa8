"""Whether a neural network implements a causal model."""
