"""Runs `bison-jax generate` as `python -m bison_jax.generate`."""

from bison_jax.commands import entry_point

main = entry_point("generate")

if __name__ == "__main__":
    raise SystemExit(main())
