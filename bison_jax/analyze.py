"""Runs `bison-jax analyze` as `python -m bison_jax.analyze`."""

from bison_jax.commands import entry_point

main = entry_point("analyze")

if __name__ == "__main__":
    raise SystemExit(main())
