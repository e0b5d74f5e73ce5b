"""Process a long batch in chunks, so that memory use is bounded and every core is busy."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from consilience.core.compiling import followed_by

# These two bound the working memory: a thread holds a few arrays of CHUNK_VALUES numbers.
CHUNK_VALUES = 2**19
MAX_THREADS = 8

# glibc keeps freed memory for reuse only up to twice the largest block that it has seen freed. Until it has seen a
# large one, each chunk gets its arrays from the system afresh, and the page faults take as long as the arithmetic.
np.empty(6 * CHUNK_VALUES)


def for_chunks(work: Callable[[slice], None], rows: int, width: int, *, threaded: bool = True) -> None:
    """Call `work` on consecutive slices of `rows` rows, each of which needs about `width` numbers a row.

    Plain threads run the kernels: unlike Numba's own pools, they survive a fork and concurrent callers.
    If several chunks fail, the error of the earliest is raised.
    """
    size = max(1, CHUNK_VALUES // max(width, 1))
    if 0 < rows <= size:
        return work(slice(0, rows))
    chunks = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    threads = min(thread_count(), len(chunks)) if threaded and len(chunks) > 1 else 1

    def run(position: int) -> None:
        with followed_by(len(chunks) - position - 1):
            work(chunks[position])

    if threads <= 1:
        for position in range(len(chunks)):
            run(position)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, range(len(chunks))))
    return None


def thread_count() -> int:
    """Count the cores that this process may use. `NUMBA_NUM_THREADS` overrides that, as joblib's workers expect."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(os.environ.get("NUMBA_NUM_THREADS") or cores), MAX_THREADS)
