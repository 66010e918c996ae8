"""This package turns files into examples, and token ids into batches. It needs no JAX."""
