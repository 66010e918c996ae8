"""Judging: scoring a model on held-out rows, picking the best, and reporting on it."""
