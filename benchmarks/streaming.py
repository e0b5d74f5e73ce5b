"""The cost of whole commands, from 300 rows to 10 million. Needs 4 GB of disk."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from reporting import table

WRITE = """
import os, numpy as np, pandas as pd, pyarrow as pa, consilience as cs
from pyarrow import csv, parquet
rng = np.random.default_rng(0)
y = rng.integers(3, size=1_000_000)
def vote():
    return np.array(list("abc"))[np.where(rng.random(len(y)) < 0.6, y, rng.integers(3, size=len(y)))]
X = pd.DataFrame({"height": rng.normal(y).round(3), "width": rng.normal(y).round(3), "vote": vote()})
cs.save(cs.BayesFusion().fit(X[:5000], y[:5000]), "model.nc")
cs.save(cs.BayesFusion().fit(X[:5000], y[:5000], times=np.arange(5000)), "timed.nc")
part = pa.Table.from_pandas(X)
for millions in (1, 10):
    csv.write_csv(pa.concat_tables([part] * millions), f"{millions}.csv")
    parquet.write_table(pa.concat_tables([part] * millions), f"{millions}.parquet")
lines = X.to_json(orient="records", lines=True)
for millions in (1, 10):
    with open(f"{millions}.jsonl", "w") as file:
        file.writelines([lines] * millions)
for rows in (250_000, 1_000_000):
    os.mkdir(str(rows))
    for name, every in {"height": 1, "width": 4, "vote": 10}.items():
        X[[name]][:rows:every].to_csv(f"{rows}/{name}.csv", index_label="time")
six = X.assign(depth=rng.normal(y).round(3), second=vote(), third=vote(), truth=np.array(list("abc"))[y])
six[:300].to_csv("small.csv", index=False)
six[:10_000].to_csv("medium.csv", index=False)
"""
COMMANDS = {
    "`fit`, 300 rows": "fit small.csv --target truth -o small.nc",
    "`predict`, 300 rows": "predict small.nc small.csv -o out.csv",
    "`evaluate`, 10,000 rows": "evaluate medium.csv --target truth -o report",
}
FORMATS = {
    "CSV to CSV": ("csv", "out.csv"),
    "JSON Lines to CSV": ("jsonl", "out.csv"),
    "JSON Lines to JSON Lines": ("jsonl", "out.jsonl"),
    "Parquet to netCDF": ("parquet", "out.nc"),
}


def cost(command, folder, **environment):
    """Return a process's CPU seconds and peak megabytes."""
    child = subprocess.Popen(command, cwd=folder, env=os.environ | environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def first_run_seconds(command, folder, repeats):
    def once():
        with TemporaryDirectory() as cache:
            return cost(command, folder, NUMBA_CACHE_DIR=cache)[0]

    return min(once() for _ in range(repeats))


def merging_costs(program, folder):
    """Predict from three files at different rates. The first run fills the cache of kernels, and is overwritten."""
    costs = {}
    for rows in (250_000, 250_000, 1_000_000):
        files = [f"{rows}/{name}.csv" for name in ("height", "width", "vote")]
        seconds, megabytes = cost([program, "predict", "timed.nc", *files, "--time", "time", "-o", "out.csv"], folder)
        costs[f"{rows:,}"] = {"Seconds": f"{seconds:.1f}", "MB": f"{megabytes:.0f}"}
    return costs


def tables(data):
    program, streaming, commands = Path(sys.executable).with_name("consilience"), {}, {}
    with TemporaryDirectory() as folder:
        # Another process writes the files, because a child's peak memory includes its parent's.
        subprocess.run([sys.executable, "-c", WRITE], cwd=folder, check=True)
        imports = first_run_seconds([sys.executable, "-c", "import pandas, sklearn.linear_model, xarray"], folder, 3)
        for label, line in COMMANDS.items():
            seconds = first_run_seconds([program, *line.split()], folder, 1 if "evaluate" in line else 3)
            commands[label] = {"Seconds": f"{seconds:.1f}", "Relative to the imports": f"{seconds / imports:.1f}×"}
        yield "commands", table(commands, "Command")
        for label, (source, output) in FORMATS.items():
            streaming[label] = {}
            for millions in (1, 10):
                seconds, megabytes = cost(
                    [program, "predict", "model.nc", f"{millions}.{source}", "-o", output], folder
                )
                streaming[label][f"{millions * 10**6:,} rows"] = f"{seconds:.0f} s, {megabytes:.0f} MB"
        yield "streaming", table(streaming, "`consilience predict`")
        yield "merging", table(merging_costs(program, folder), "Rows")
