"""Runs `bison-jax plan` as `python -m bison_jax.plan`."""

from bison_jax.commands import entry_point

main = entry_point("plan")

if __name__ == "__main__":
    raise SystemExit(main())
