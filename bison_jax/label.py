"""Runs `bison-jax label` as `python -m bison_jax.label`."""

from bison_jax.commands import entry_point

main = entry_point("label")

if __name__ == "__main__":
    raise SystemExit(main())
