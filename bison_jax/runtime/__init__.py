"""This package deals with devices, hosts, storage and the log."""

VERSION = "0.3.0"
# A run or a report records the versions of these libraries.
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
