"""Training: the pure step, the loop around it, and what a run keeps on disk."""
