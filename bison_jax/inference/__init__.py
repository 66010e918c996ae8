"""This package opens a trained model, generates with it, and looks into it."""
