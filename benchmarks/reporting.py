"""Time a call, and format figures as tables of text."""

import os
import time
import tracemalloc
from unittest.mock import patch

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from consilience.core import compiling


def with_kernels(compiled=True):
    """Return a context in which every job uses the compiled kernels, or else their NumPy implementations."""
    return patch.object(compiling, "WORTH_COMPILING", 0 if compiled else np.inf)


def timed(call, *arguments):
    """Return the result of a call, and its CPU time."""
    start = time.process_time()
    return call(*arguments), time.process_time() - start


def seconds(call, repeats=7, clock=time.perf_counter):
    """Return the shortest time of several runs, after one warm-up run."""
    call()
    times = []
    for _ in range(repeats):
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def one_core_seconds(call, repeats=5):
    """Return the shortest CPU time on one thread, which other work on the machine hardly affects."""
    with patch.dict(os.environ, NUMBA_NUM_THREADS="1"), threadpool_limits(1):
        return seconds(call, repeats, time.process_time)


def in_turns(calls, repeats):
    """Return each call's shortest CPU time on one thread. The calls alternate, so that noise affects all alike."""
    times = np.empty((1 + repeats, len(calls)))
    with patch.dict(os.environ, NUMBA_NUM_THREADS="1"), threadpool_limits(1):
        for turn, at in np.ndindex(times.shape):
            times[turn, at] = timed(calls[at])[1]
    return times[1:].min(axis=0)


def against(call, rows, peers):
    """Compare a call's throughput, with compiled kernels, on all cores and on one, with the `peers`' throughputs."""
    with with_kernels():
        all_cores, one_core = beside(rows / seconds(call), peers), beside(rows / one_core_seconds(call), peers)
    return {column: f"{cell} ({one_core[column]})" for column, cell in all_cores.items()}


def working_megabytes(call):
    """Return the peak memory that a call allocates, minus the size of its result."""
    tracemalloc.start()
    answer = call()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del answer
    return (peak - kept) / 1e6


def table(rows, *headers):
    """Make a table from a mapping of each row's labels to its cells by column. `headers` name the label columns."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    index = pd.MultiIndex.from_tuples([key if isinstance(key, tuple) else (key,) for key in rows], names=headers)
    return pd.DataFrame(list(rows.values()), index, columns)


def rounded(value):
    """Keep two or three significant digits, which is the precision of a timing."""
    return f"{value:.1f}" if value < 20 else f"{float(f'{value:.3g}'):,.0f}"


def beside(rate, peers):
    return {"Rows per second": rounded(rate)} | {peer: f"{rounded(rate / own)}×" for peer, own in peers.items()}


def percent(marks):
    return f"{100 * np.mean(marks):.1f}"


def mean_and_error(trials):
    """Format each column of a list of records as its mean and standard error, in %."""
    return {f"`{name}`": f"{own.mean():.0f} ± {own.sem():.0f}" for name, own in (100 * pd.DataFrame(trials)).items()}
