"""Runs `bison-jax export` as `python -m bison_jax.export`."""

from bison_jax.commands import entry_point

main = entry_point("export")

if __name__ == "__main__":
    raise SystemExit(main())
