"""The peak memory of `consilience predict` on 1 and on 10 million rows. Needs Linux, and 3 GB of disk."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from reporting import table

WRITE = """
import numpy as np, pandas as pd, pyarrow as pa, consilience as cs
from pyarrow import csv, parquet
rng = np.random.default_rng(0)
y = rng.integers(3, size=1_000_000)
X = pd.DataFrame({"height": rng.normal(y).round(3), "width": rng.normal(y).round(3), "vote": np.array(list("abc"))[y]})
cs.save(cs.BayesFusion().fit(X[:5000], y[:5000]), "model.nc")
part = pa.Table.from_pandas(X)
for millions in (1, 10):
    csv.write_csv(pa.concat_tables([part] * millions), f"{millions}.csv")
    parquet.write_table(pa.concat_tables([part] * millions), f"{millions}.parquet")
"""


def tables(data):
    rows = {}
    with TemporaryDirectory() as folder:
        # Another process writes the files, because a child's peak counts what its parent held.
        subprocess.run([sys.executable, "-c", WRITE], cwd=folder, check=True)
        for label, source, output in [("CSV to CSV", "csv", "out.csv"), ("Parquet to netCDF", "parquet", "out.nc")]:
            rows[label] = {}
            for millions in (1, 10):
                command = [Path(sys.executable).with_name("consilience"), "predict", "model.nc", f"{millions}.{source}"]
                start, child = time.perf_counter(), subprocess.Popen([*command, "-o", output], cwd=folder)
                _, status, usage = os.wait4(child.pid, 0)
                if status:
                    raise subprocess.CalledProcessError(status, command)
                cost = f"{time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1e3:.0f} MB"
                rows[label][f"{millions * 10**6:,} rows"] = cost
    return {"streaming": table(rows, "`consilience predict`")}
