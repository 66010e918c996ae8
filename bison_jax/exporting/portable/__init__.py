"""These are the files that an export copies. `bundling.py` makes bison.py stand alone."""
