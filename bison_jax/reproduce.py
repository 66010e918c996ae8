"""Runs `bison-jax reproduce` as `python -m bison_jax.reproduce`."""

from bison_jax.commands import entry_point

main = entry_point("reproduce")

if __name__ == "__main__":
    raise SystemExit(main())
