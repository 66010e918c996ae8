"""This package turns text into token ids and back. It needs no JAX."""
