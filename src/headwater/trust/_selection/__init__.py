"""Choosing a model by its audit."""
