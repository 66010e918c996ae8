"""This module stays only until its importers move to privacy.py."""

from bison_jax.text.privacy import MIN_ROWS_TO_SAVE

FEWEST_ROWS = MIN_ROWS_TO_SAVE
