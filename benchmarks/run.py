"""Rerun the benchmarks, and write their tables into docs/reference/benchmarks.md."""

import argparse
import os
import platform
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "benchmarks.md"
SECTIONS = [
    "league",
    "prices",
    "exports",
    "accuracy",
    "shift",
    "conflicting",
    "credible",
    "hierarchies",
    "crowds",
    "labels",
    "classifiers",
    "number_fusion",
    "sequences",
    "documents",
    "leaf_images",
    "photographs",
    "phone",
    "peers",
    "calls",
    "speed",
    "networks",
    "belief_speed",
    "scaling",
    "streaming",
    "constants",
]
PEERS = ["numpy", "scikit-learn", "pgmpy", "pyagrum", "pybelief", "evidencelib", "onnxruntime", "crowd-kit", "lightgbm"]


def markdown(table):
    """Write a DataFrame of text. A label in the first level of its index stands only in its first row."""
    rows = table.fillna("").reset_index(allow_duplicates=True)
    cells = rows.to_numpy(dtype=object)
    cells[1:, 0][cells[1:, 0] == cells[:-1, 0]] = ""
    lines = [list(rows.columns), ["---"] * rows.shape[1], *cells]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def hardware():
    listed = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listed.read_text()) if listed.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in PEERS)
    processor = named[1] if named else platform.processor()
    return f"{os.cpu_count()} cores of {processor}; Python {platform.python_version()}, {versions}."


def measure(section, data):
    warnings.filterwarnings("ignore", category=FutureWarning)
    # Several benchmarks spoil their rows on purpose.
    warnings.filterwarnings("ignore", "These rows are unlike those of training")
    return {name: markdown(table) for name, table in import_module(section).tables(data).items()}


def write(parts):
    text = PAGE.read_text(encoding="utf-8")
    for name, part in parts.items():
        before, start, rest = text.partition(f"<!-- {name} -->")
        text = f"{before}{start}\n\n{part}\n\n{rest[rest.index('<!-- end -->') :]}"
        print(part, end="\n\n", flush=True)
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds one folder for each data set")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    for section in arguments.only:
        # A new process for each, so that none inherits another's memory or threads.
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            write(pool.submit(measure, section, arguments.data.resolve()).result() | {"hardware": hardware()})
