"""Frog calls: two classifiers name the species, and a third only the family."""

import numpy as np
import pandas as pd
from reporting import one_core_seconds, table

import consilience as cs

SEEDS = 5


def by_hand(X, families):
    """Share each family's score equally among its species."""
    sizes = families["family"].value_counts()
    spread = {f"high.{label}": X[f"high.{family}"] / sizes[family] for family, label in families.to_numpy()}
    return X.loc[:, ~X.columns.str.startswith("high.")].assign(**spread)


def measures(fusion, X, y):
    probability = fusion.predict_proba(X)
    true = probability[y.to_numpy()[:, None] == fusion.classes_]
    seconds = one_core_seconds(lambda: fusion.predict_proba(X))
    return 100 * fusion.score(X, y), -np.log(true).mean(), seconds


def tables(data):
    calls = pd.read_csv(data / "frogs" / "scores.csv.gz")
    families = calls[["family", "label"]].drop_duplicates()
    X, y, fit = calls.iloc[:, 3:], calls["label"], calls["part"] == "fit"
    half = y.where(np.arange(len(y)) % 2 == 0, calls["family"])
    ways = {
        "Family scores split equally among species": (cs.BayesFusion, by_hand(X, families), y, None),
        "`classes=` the hierarchy": (cs.BayesFusion, X, y, families),
        "Every second label is only a family": (cs.BayesFusion, X, half, families),
        "Every label is only a family": (cs.BayesFusion, X, calls["family"], families),
        "`BeliefFusion` with the hierarchy": (cs.BeliefFusion, X, y, families),
    }
    found = {}
    for way, (engine, rows, labels, classes) in ways.items():
        fusions = [engine(random_state=seed).fit(rows[fit], labels[fit], classes=classes) for seed in range(SEEDS)]
        found[way] = np.array([measures(fusion, rows[~fit], y[~fit]) for fusion in fusions])
    plain = next(iter(found.values()))[:, 2].min()
    rows = {
        way: {
            "Accuracy, %": f"{own[:, 0].mean():.1f} ± {own[:, 0].std():.1f}",
            "Log loss": f"{own[:, 1].mean():.3f}",
            "Time to predict": f"{own[:, 2].min() / plain:.1f}×",
        }
        for way, own in found.items()
    }
    yield "hierarchies", table(rows, "Frog calls")
