"""Running: from a recipe to batches, and the compiled step that trains on them."""
