"""Choosing: from a config and the data to the recipe of a run. Nothing here trains."""
