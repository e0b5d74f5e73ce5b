"""Time a call, and lay figures out as tables of text."""

import time
import tracemalloc

import pandas as pd


def seconds(call, repeats=7):
    """The best of several runs, after one that warms up."""
    call()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def working_megabytes(call):
    """The peak of the memory allocated during a call, less what its answer holds."""
    tracemalloc.start()
    answer = call()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del answer
    return (peak - kept) / 1e6


def table(rows, *headers):
    """Make a table from a mapping of each row's labels to its cells by column. `headers` stand over the labels."""
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    index = pd.MultiIndex.from_tuples([key if isinstance(key, tuple) else (key,) for key in rows], names=headers)
    return pd.DataFrame(list(rows.values()), index, columns)


def rounded(value):
    """Keep two or three digits, which is as many as a timing has."""
    return f"{value:.1f}" if value < 20 else f"{float(f'{value:.3g}'):,.0f}"


def beside(rate, peers):
    return {"Rows a second": rounded(rate)} | {peer: f"{rounded(rate / own)}×" for peer, own in peers.items()}
