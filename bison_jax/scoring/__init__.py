"""This package scores predictions against references. It needs no JAX."""
