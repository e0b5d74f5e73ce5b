"""Work through a long batch in chunks, so that memory stays flat and every core is busy."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba

# These two bound the working memory: a thread holds a few arrays of CHUNK_VALUES numbers.
CHUNK_VALUES = 2**19
MAX_THREADS = 8


def for_chunks(work: Callable[[slice], None], rows: int, width: int, *, threaded: bool = True) -> None:
    """Call `work` on consecutive slices of `rows` rows, each of which needs about `width` numbers a row.

    Plain threads run the kernels: unlike Numba's own pools, they survive a fork and concurrent callers.
    If several chunks fail, the error of the earliest is raised.
    """
    size = max(1, CHUNK_VALUES // max(width, 1))
    chunks = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
    threads = min(numba.config.NUMBA_NUM_THREADS, MAX_THREADS, len(chunks)) if threaded else 1
    if threads <= 1:
        for chunk in chunks:
            work(chunk)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, chunks))
