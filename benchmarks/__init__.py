"""Benchmarks against other libraries, the *peers*. Run one with ``python -m benchmarks.NAME``.

docs/benchmarks.md and docs/application-benchmarks.md give the results.
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
SHARED_DATA = CHECKOUT.parent / "shared" / "data"
FIVE_OUTLETS = SHARED_DATA / "networks" / "five-outlets.json"

BARYE_PER_MMHG = 1333.22
