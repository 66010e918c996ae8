"""Runs `bison-jax serve` as `python -m bison_jax.serve`."""

from bison_jax.commands import entry_point

main = entry_point("serve")

if __name__ == "__main__":
    raise SystemExit(main())
