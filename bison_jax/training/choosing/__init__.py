"""This package turns a config and the data into the recipe of a run. Nothing here trains.

profile = measure(rows, ...)                        profile.py
recipe = choose(config, profile, machine, parent)   choose.py
run = prepare(recipe, data)                         running/preparing.py
"""
