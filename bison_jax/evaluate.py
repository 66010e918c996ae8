"""Runs `bison-jax evaluate` as `python -m bison_jax.evaluate`."""

from bison_jax.commands import entry_point

main = entry_point("evaluate")

if __name__ == "__main__":
    raise SystemExit(main())
