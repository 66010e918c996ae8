"""Turns a recipe into batches, and trains on them with the compiled step."""
