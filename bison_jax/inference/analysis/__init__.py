"""This package measures and draws where a model looks."""
