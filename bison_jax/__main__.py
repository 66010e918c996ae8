"""Runs `bison-jax` as `python -m bison_jax`."""

from bison_jax.commands import main

raise SystemExit(main())
