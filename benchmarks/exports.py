"""Exported files against the fusion in Python: agreement, size and speed."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from exported import inputs_of, opened
from reporting import seconds, table
from tabular import read_table, source_of, tables_in

import consilience as cs

TRIED_ROWS = 2000
FROM_ONNX = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {given.name: numpy.zeros((1, given.shape[1]), "float32") for given in session.get_inputs()})
"""
FROM_PYTHON = """
import sys, consilience
fusion = consilience.load(sys.argv[1])
fusion.predict_proba(dict.fromkeys(fusion.sources_))
"""


def first_answer(script, path):
    return seconds(partial(subprocess.run, [sys.executable, "-c", script, path], check=True), 1)


def measure(fit, X, folder):
    fusion, names = cs.BayesFusion().fit(*fit), source_of(X)
    X = X[:TRIED_ROWS]
    missing = pd.DataFrame(np.random.default_rng(0).random((len(X), names.nunique())) < 0.1, columns=names.unique())
    X = X.mask(missing[names].to_numpy())
    cs.export(fusion, folder / "model.onnx")
    cs.save(fusion, folder / "model.nc")
    session, about = opened(folder / "model.onnx")
    inputs = inputs_of(about, X)
    errors = np.abs(session.run(["probability"], inputs)[0] - fusion.predict_proba(X)).max(axis=1)
    row = {name: values[:1] for name, values in inputs.items()}
    # Plain arrays are Python's quickest form of input.
    arrays = {
        name: X.loc[:0, names == name].to_numpy().squeeze(axis=1 if sum(names == name) == 1 else ()) for name in row
    }
    latency = seconds(partial(fusion.predict_proba, arrays), 200) / seconds(partial(session.run, None, row), 200)
    start = first_answer(FROM_PYTHON, folder / "model.nc") / first_answer(FROM_ONNX, folder / "model.onnx")
    return {
        "Rows within 0.001": f"{np.mean(errors <= 1e-3):.2%}",
        "NaN": str(np.isnan(errors).sum()),
        "Size, kB": f"{(folder / 'model.onnx').stat().st_size / 1000:,.0f}",
        "Speed-up, first prediction": f"{start:.1f}×",
        "Speed-up, one row": f"{latency:.1f}×",
    }


def tables(data):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, path in (tables_in(data / "league") | {"hapt": data / "sequences" / "hapt.csv.gz"}).items():
            fit, (test, _) = read_table(path)
            rows[f"`{name}`"] = measure(fit, test, Path(folder))
    yield "exports", table(rows, "Table")
