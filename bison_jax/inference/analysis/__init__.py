"""Where a model looks while it writes (the paper's section 5)."""
