"""Time and working memory as a batch grows, and the time that `import consilience` takes."""

import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
from speed import categorical_rows, seconds

import consilience as cs


def working_megabytes(call):
    """The peak of the memory allocated during a call, less what its answer holds."""
    tracemalloc.start()
    answer = call()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del answer
    return (peak - kept) / 1e6


if __name__ == "__main__":
    timer = "import time; start = time.perf_counter(); import consilience; print(time.perf_counter() - start)"
    print(f"import consilience: {float(subprocess.check_output([sys.executable, '-c', timer])) * 1e3:.1f} ms")
    rng = np.random.default_rng(0)
    fusion = cs.BayesFusion().fit(*categorical_rows(4, 6, 20_000, rng))
    X, _ = categorical_rows(4, 6, 10_000_000, rng)
    for method in (fusion.predict_proba, fusion.infer):
        for rows in (1_000_000, 3_000_000, 10_000_000):
            call = partial(method, X[:rows])
            time, memory = seconds(call, repeats=3), working_megabytes(call)
            print(f"{method.__name__:<14}{rows:>11,} rows {time / rows * 1e9:>6.1f} ns a row {memory:>6.1f} MB working")
