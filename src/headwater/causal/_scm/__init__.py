"""Structural equation models: their language, their interventions and their solutions."""
