"""Devices, hosts, storage and the log."""

VERSION = "0.1.0"
# Those whose versions a run or a report records.
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
