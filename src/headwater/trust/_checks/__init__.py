"""Measurements of a fitted model's own sources. None of them refits it, or gives a verdict."""
