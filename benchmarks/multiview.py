"""Read a multi-view data set: one `<view>.csv.gz` per source, with the columns id, label and the features."""

import numpy as np
import pandas as pd
from tabular import tables_in


def read_views(folder):
    """Return each view's features, and the position of each row's class."""
    tables = {name: pd.read_csv(path) for name, path in tables_in(folder).items()}
    if not tables:
        raise SystemExit(f"{folder} holds no <view>.csv.gz files.")
    labels = np.unique(next(iter(tables.values()))["label"], return_inverse=True)[1]
    return {name: table.iloc[:, 2:].to_numpy(float) for name, table in tables.items()}, labels


def rows_of(views, rows):
    return {name: values[rows] for name, values in views.items()}


def corrupt(views, count, rng, failure):
    """Replace `count` random views of each row by `failure(values)`. Return the views, and which were replaced."""
    rows = len(next(iter(views.values())))
    failed = rng.random((len(views), rows)).argsort(axis=0) < count
    return {
        n: np.where(bad[:, None], failure(v), v) for (n, v), bad in zip(views.items(), failed, strict=True)
    }, failed.T
