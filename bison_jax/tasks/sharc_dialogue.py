"""This module stays only until its importer moves to sharc/dialogue.py."""

from bison_jax.tasks.sharc.dialogue import Dialogue

__all__ = ["Dialogue"]
