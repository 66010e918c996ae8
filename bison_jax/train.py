"""Runs `bison-jax train` as `python -m bison_jax.train`."""

from bison_jax.commands import entry_point

main = entry_point("train")

if __name__ == "__main__":
    raise SystemExit(main())
