"""Times bison_jax beside PyTorch.

Run `python -m benchmarks`. docs/performance.md gives the method.
"""
