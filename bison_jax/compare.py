"""Runs `bison-jax compare` as `python -m bison_jax.compare`."""

from bison_jax.commands import entry_point

main = entry_point("compare")

if __name__ == "__main__":
    raise SystemExit(main())
