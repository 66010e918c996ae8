"""Spares a process most garbage collections, which take a tenth of importing and tracing.

conftest.py runs this, and puts its folder on PYTHONPATH, so that every subprocess runs it too.
"""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000  # Python's own number is 700, or 2,000 from 3.13 on.

gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, 20, 20)
atexit.register(gc.freeze)  # A process that ends need not look for cycles.
