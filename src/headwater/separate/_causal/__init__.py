"""Causal representation learning: variables that cause each other, behind a mixing."""
