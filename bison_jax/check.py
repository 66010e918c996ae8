"""Runs `bison-jax check` as `python -m bison_jax.check`."""

from bison_jax.commands import entry_point

main = entry_point("check")

if __name__ == "__main__":
    raise SystemExit(main())
