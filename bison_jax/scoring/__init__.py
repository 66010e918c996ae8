"""Scores of predictions against references. No JAX here."""
