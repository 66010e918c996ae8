"""The paper's tables: which runs they need, running those, and printing the result."""
