"""The tests of a machine that `bison-jax check` runs. None needs a download."""
