"""The default fusion on data frames of six real tables, against LightGBM and logistic regression."""

from functools import partial

from lightgbm import LGBMClassifier
from reporting import in_turns, rounded, table, with_kernels
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tabular import read_table

import consilience as cs

TABLES = ["league/imdb", "league/rafdb", "league/thyroid", "league/ai4i", "league/mmlu_pro", "sequences/hapt"]
ROWS, PEER_ROWS = 100_000, 10_000
_IN_A_ROW = 10


def drawn(data, name):
    """Return the training rows, their labels, and many rows drawn from the test part."""
    (X, y), (test, _) = read_table(data / f"{name}.csv.gz")
    rows = ROWS // 5 if name.endswith("hapt") else ROWS
    return X, y, test.sample(rows, replace=True, random_state=0, ignore_index=True)


def fitted_peers(X, y):
    """Return both peers, and the types that LightGBM's categorical columns must have."""
    coded = [column for column in X if X[column].dtype.kind not in "fi" or X[column].nunique() <= 20]
    types = X[coded].astype("category").dtypes.to_dict()
    columns = ColumnTransformer(
        [("coded", OneHotEncoder(handle_unknown="ignore"), coded)] if coded else [],
        remainder=make_pipeline(
            *[SimpleImputer()] * X.drop(columns=coded).isna().any(axis=None).item(), StandardScaler()
        ),
    )
    logistic = make_pipeline(columns, LogisticRegression(max_iter=30)).fit(X, y)
    return LGBMClassifier(n_jobs=1, verbose=-1).fit(X.astype(types), y), logistic, types


def repeated(call):
    for _ in range(_IN_A_ROW):
        call()


def measure(fusion, rows, boosting, logistic, types):
    """LightGBM is given its categorical columns already converted, and the conversion is not timed."""
    few, one = rows[:PEER_ROWS], rows[:1].copy()
    batch = [partial(fusion.predict_proba, rows), partial(fusion.infer, rows)]
    batch += [partial(boosting.predict_proba, few.astype(types)), partial(logistic.predict_proba, rows)]
    single = [partial(fusion.predict_proba, one), partial(boosting.predict_proba, one.astype(types))]
    single += [partial(logistic.predict_proba, one)]
    with with_kernels():
        ours, infer, boosted, linear = in_turns(batch, 3) / [len(rows), len(rows), len(few), len(rows)]
    # A program that predicts one row at a time has compiled nothing at first.
    with with_kernels(False):
        latency, *theirs = in_turns([partial(repeated, call) for call in single], 8) / _IN_A_ROW
    return {
        "Interaction term": "yes" if fusion.joint_ else "no",
        "`predict_proba`, µs per row": f"{ours * 1e6:.2f}",
        "Speed-up over LightGBM": f"{rounded(boosted / ours)}×",
        "Speed-up over logistic regression": f"{linear / ours:.2f}×",
        "Speed-up of `infer` over LightGBM": f"{rounded(boosted / infer)}×",
        "One row, ms": f"{latency * 1e3:.2f}",
        "Speed-up over the faster peer": f"{rounded(min(theirs) / latency)}×",
    }


def tables(data):
    cells = {}
    for name in TABLES:
        X, y, rows = drawn(data, name)
        cells[f"`{name.partition('/')[2]}`"] = measure(cs.BayesFusion().fit(X, y), rows, *fitted_peers(X, y))
    yield "peers", table(cells, "Table")
