"""Structural causal models: their language, arithmetic, interventions and files."""
