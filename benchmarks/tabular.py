"""Read, corrupt, encode and score the tables that have the columns `label`, `part` and their sources."""

import numpy as np
import pandas as pd
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingClassifier

BOOKKEEPING = ["label", "part", "sequence"]


def read_parts(path):
    rows = pd.read_csv(path, low_memory=False)
    return [rows[rows["part"] == part].reset_index(drop=True) for part in ("fit", "test")]


def read_table(path):
    """Return the training rows and the test rows, each as sources and labels."""
    return [(part.drop(columns=BOOKKEEPING, errors="ignore"), part["label"].to_numpy()) for part in read_parts(path)]


def read_recordings(data, name):
    """Return the training rows and the test rows, each as sources, labels and recordings."""
    parts = read_parts(data / "sequences" / f"{name}.csv.gz")
    return [(part.drop(columns=BOOKKEEPING), part["label"], part["sequence"]) for part in parts]


def tables_in(folder):
    """Return the path of each table in a folder, by its name."""
    return {path.name.removesuffix(".csv.gz"): path for path in sorted(folder.glob("*.csv.gz"))}


def source_of(X):
    return X.columns.str.split(".").str[0]


def of_sources(X, names):
    return X.loc[:, source_of(X).isin(list(names))]


def one_wrong(X, rng):
    """Give one random source in each row the reading of another row."""
    names, corrupted = source_of(X), X.copy()
    unlucky, others = rng.choice(names.unique(), len(X)), X.iloc[rng.permutation(len(X))].set_axis(X.index)
    for column, name in zip(X, names, strict=True):
        corrupted[column] = X[column].where(unlucky != name, others[column])
    return corrupted


def quantile_of(values, seen):
    seen = np.sort(seen.dropna())
    ranks = (np.searchsorted(seen, values) + np.searchsorted(seen, values, side="right") + 1) / 2 / (len(seen) + 1)
    return np.where(values.isna(), 0.5, ranks)


def encode(X, fit):
    """Return each source's features for the baselines: one-hot categories, and two transforms of each number."""
    parts = {name: [] for name in source_of(X)}
    for column, name in zip(X, source_of(X), strict=True):
        values, seen = X[column], fit[column]
        if column.endswith(".confidence"):
            parts[name].append(parts[name][0] * quantile_of(values, seen)[:, None])
        elif column.endswith(".answer") or seen.dtype.kind not in "fi" or seen.nunique() <= 20:
            parts[name].append((values.to_numpy()[:, None] == seen.dropna().unique().astype(object)).astype(float))
        elif column != name:
            parts[name].append(np.nan_to_num(np.column_stack([values, np.log(values + 1e-3) / 3])))
        else:
            standard = ((values - seen.mean()) / seen.std()).fillna(0)
            parts[name].append(np.column_stack([standard, ndtri(quantile_of(values, seen))]))
    return {name: np.hstack(columns) for name, columns in parts.items()}


def features(X, fit):
    return np.hstack(list(encode(X, fit).values()))


def log_loss(y, classes, probability):
    return -np.log(np.maximum((probability * (y[:, None] == classes)).sum(axis=1), 1e-15)).mean()


def tied_accuracy(probability, is_true):
    """Return the accuracy in %. Classes that tie for the highest probability share the credit."""
    leaders = probability >= probability.max(axis=1, keepdims=True) - 1e-12
    return 100 * np.mean((leaders & is_true).sum(axis=1) / leaders.sum(axis=1))


def boosting():
    return HistGradientBoostingClassifier(
        max_iter=150, learning_rate=0.06, max_depth=4, l2_regularization=5, early_stopping=False
    )
