"""Rerun the benchmarks, and write their tables into docs/reference/benchmarks.md. Needs Linux.

Each section is a module whose `tables(data)` yields pairs of a block's name on that page and its table.
"""

import argparse
import fcntl
import multiprocessing
import os
import platform
import re
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "reference" / "benchmarks.md"
# These measure accuracy, or time on one core, so they can run side by side. The longest come first.
ONE_CORE = [
    "constants",
    "leaf_images",
    "photographs",
    "crowd_intervals",
    "streaming",
    "documents",
    "labels",
    "sequences",
    "credible",
    "accuracy",
    "classifiers",
    "large_networks",
    "league",
    "number_fusion",
    "conflicting",
    "calls",
    "shift",
    "exports",
    "prices",
    "peers",
    "crowds",
    "hierarchies",
]
# These measure wall-clock time on all cores, so each must have the machine to itself.
ALL_CORES = ["speed", "networks", "belief_speed", "scaling"]
PEERS = ["numpy", "scikit-learn", "pgmpy", "pyagrum", "pybelief", "evidencelib", "onnxruntime", "crowd-kit", "lightgbm"]


def markdown(table):
    """Format a DataFrame of text. A repeated label in the first level of the index is shown only once."""
    rows = table.fillna("").reset_index(allow_duplicates=True)
    cells = rows.to_numpy(dtype=object)
    cells[1:, 0][cells[1:, 0] == cells[:-1, 0]] = ""
    lines = [list(rows.columns), ["---"] * rows.shape[1], *cells]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware():
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {version(name)}" for name in PEERS)
    processor = named[1] if named else platform.processor()
    return f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}."


def write(block, content):
    """Replace one block of the page. The lock keeps two processes from overwriting each other's blocks."""
    with PAGE.open("r+", encoding="utf-8") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        before, start, rest = page.read().partition(f"<!-- {block} -->")
        text = f"{before}{start}\n\n{content}\n\n{rest[rest.index('<!-- end -->') :]}"
        page.seek(0)
        page.write(text)
        page.truncate()


def measure(section, data):
    """Write each table as soon as it is ready, so that a later failure does not lose it."""
    if section in ONE_CORE:
        # Idle OpenMP and BLAS threads spin, which inflates CPU times and slows the other sections.
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # Many benchmarks corrupt their rows on purpose, and the library warns about such rows.
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("ignore", FutureWarning)
    # The benchmarks share simulated data and reference implementations with the tests.
    sys.path.append(str(ROOT / "tests"))
    for block, table in import_module(section).tables(data):
        content = markdown(table)
        print(f"{block}\n{content}\n", flush=True)
        write(block, content)


def run(section, data):
    """Run a section in a new process, so that it inherits no memory or threads. Return whether it succeeded."""
    start = time.perf_counter()
    process = multiprocessing.get_context("spawn").Process(target=measure, args=(section, data))
    process.start()
    process.join()
    outcome = "finished in" if process.exitcode == 0 else "FAILED after"
    print(f"Section {section} {outcome} {time.perf_counter() - start:.0f} s.\n", flush=True)
    return process.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds one folder for each data set")
    parser.add_argument("--only", nargs="+", choices=ONE_CORE + ALL_CORES, default=ONE_CORE + ALL_CORES)
    parser.add_argument("--jobs", type=int, default=1, help="how many one-core sections run at a time")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    write("hardware", hardware())
    failed = []
    for group, jobs in [(ALL_CORES, 1), (ONE_CORE, arguments.jobs)]:
        sections = [section for section in arguments.only if section in group]
        with ThreadPoolExecutor(jobs) as pool:
            outcomes = pool.map(partial(run, data=arguments.data.resolve()), sections)
        failed += [section for section, succeeded in zip(sections, outcomes, strict=True) if not succeeded]
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}.")
