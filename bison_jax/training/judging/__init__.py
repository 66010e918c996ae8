"""This package scores a model on held-out rows, picks the best one, and reports on it."""
