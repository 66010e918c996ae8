"""Runs `bison-jax chat` as `python -m bison_jax.chat`."""

from bison_jax.commands import entry_point

main = entry_point("chat")

if __name__ == "__main__":
    raise SystemExit(main())
