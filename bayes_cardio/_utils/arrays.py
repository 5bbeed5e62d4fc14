"""The array type, and the helpers that bound the memory of array computations."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from bayes_cardio.errors import require

type Array = NDArray[Any]

BLOCK_VALUES = 2**20  # values per block of rows: 8 MB of float64
MIN_CHECKED_BYTES = 2**27  # smaller requests are not worth the system calls
CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def iterate_row_blocks(row_count: int, column_count: int, min_rows: int = 1) -> Iterator[slice]:
    """Split rows into blocks of about 8 MB, so that peak memory does not grow with `row_count`.

    Args:
        row_count: The total number of rows.
        column_count: The number of float64 values that processing one row requires.
        min_rows: The minimum size of every block but the last.

    Returns:
        Consecutive slices that cover ``range(row_count)``.
    """
    block_size = max(min_rows, BLOCK_VALUES // max(column_count, 1))
    starts = range(0, row_count, block_size)
    return (slice(start, min(start + block_size, row_count)) for start in starts)


def check_memory_limit(byte_count: float, request: str, remedy: str) -> None:
    """Reject a request that exceeds the available memory, before any of it is allocated.

    Args:
        byte_count: The estimated peak memory, in bytes.
        request: The subject of the error message, such as "A design of 10 rows".
        remedy: The last sentence of the error message.
    """
    if byte_count < MIN_CHECKED_BYTES:
        return
    available_bytes = _get_available_bytes()
    require(
        byte_count <= available_bytes,
        f"{request} needs about {byte_count / 1e9:,.1f} GB of memory, and "
        f"{available_bytes / 1e9:,.1f} GB is available. {remedy}",
    )


def _get_available_bytes() -> int:
    """Return the minimum headroom under physical memory, the cgroup limit and ``ulimit -v``."""
    import psutil

    usage = psutil.Process().memory_info()
    headrooms = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # no cgroup, or the text "max"
        headrooms.append(int(CGROUP_LIMIT_PATH.read_text()) - usage.rss)
    if os.name == "posix":
        import resource

        address_space_limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if address_space_limit != resource.RLIM_INFINITY:
            headrooms.append(address_space_limit - usage.vms)
    return max(min(headrooms), 0)
