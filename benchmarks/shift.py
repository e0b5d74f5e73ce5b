"""Distribution shift on ten tables: without adaptation, and with `adapt` on no labels or a few."""

import numpy as np
import pandas as pd
from multiview import read_views
from reporting import table, timed
from tabular import boosting, features, log_loss, read_table, tables_in

import consilience as cs

LABELLED = ["gas_drift", "myo_people", "myo_sessions", "keystroke", "heart", "electricity"]


def read_shifted(data, name):
    """Return the training rows and the test rows, each as sources, labels and groups."""
    if name == "gas_drift":
        views, y = read_views(data / name)
        X, groups = cs.table(views), pd.read_csv(data / name / "groups.csv")["group"].to_numpy()
        fit = groups <= 3
    else:
        rows = pd.read_csv(data / "shift" / f"{name}.csv.gz", low_memory=False)
        X, y, groups = rows.drop(columns=["label", "part", "group"]), rows["label"].to_numpy(), rows["group"].to_numpy()
        fit = (rows["part"] == "fit").to_numpy()
    return [(X[part].reset_index(drop=True), y[part], groups[part]) for part in (fit, ~fit)]


def scored(classes, probability, y):
    """Return the accuracy in %, the mean confidence minus the accuracy, and the log loss."""
    accuracy = 100 * np.mean(classes[probability.argmax(axis=1)] == y)
    return np.array([accuracy, 100 * probability.max(axis=1).mean() - accuracy, log_loss(y, classes, probability)])


def batch_by_batch(fusion, X, y, groups, labels=0):
    """Adapt to each group in turn. With labels, half of a group is offered for them, and the other half is scored."""
    answers, truths = [], []
    for group in pd.unique(groups):
        rows, truth = X[groups == group], y[groups == group]
        offered = (np.random.default_rng(0).permutation(len(truth)) % 2 == 1) & (labels > 0)
        given = np.full(len(truth), None)
        if labels:
            chosen = np.flatnonzero(offered)[fusion.to_label(rows[offered], labels)]
            given[chosen] = truth[chosen]
        fusion = fusion.adapt(rows, given)
        answers.append(fusion.predict_proba(rows[~offered]))
        truths.append(truth[~offered])
    return scored(fusion.classes_, np.vstack(answers), np.concatenate(truths))


def measured(data, name):
    (X, y, _), (test, truth, groups) = read_shifted(data, name)
    fusion, fitting = timed(cs.BayesFusion().fit, X, y)
    _, adapting = timed(fusion.adapt, test.sample(2000, replace=True, random_state=0, ignore_index=True))
    answers = {
        "Mean of the sources": fusion.source_probabilities(test).mean("source").fillna(0).to_numpy(),
        "Boosting": boosting().fit(features(X, X), y).predict_proba(features(test, X)),
        "Row by row": fusion.predict_proba(test),
    }
    scores = {method: scored(fusion.classes_, probability, truth) for method, probability in answers.items()}
    scores["`adapt`"] = batch_by_batch(fusion, test, truth, groups)
    for labels in (10, 30) if name in LABELLED else ():
        scores[f"{labels} labels"] = batch_by_batch(fusion, test, truth, groups, labels)
    return scores, adapting / fitting


def unshifted(data):
    """Return the points of test accuracy that `adapt` gains on each table of the twelve-table benchmark."""
    gains = []
    for path in tables_in(data / "league").values():
        (X, y), (test, truth) = read_table(path)
        fusion = cs.BayesFusion().fit(X, y)
        gains.append(100 * (fusion.adapt(test).score(test, truth) - fusion.score(test, truth)))
    return gains


def tables(data):
    names = ["gas_drift", *tables_in(data / "shift")]
    results = {name: measured(data, name) for name in names}
    rows = {
        f"`{name}`": {method: f"{own[0]:.1f} ({own[1]:+.0f})" for method, own in scores.items()}
        | {"Time of `adapt`": f"{cost:.2f}"}
        for name, (scores, cost) in results.items()
    }
    by_method = {
        method: np.array([scores[method] for scores, _ in results.values() if method in scores])
        for method in results["gas_drift"][0]
    }
    rows["Mean"] = {
        method: f"{own[:, 0].mean():.1f} ({abs(own[:, 1]).mean():.1f})" for method, own in by_method.items()
    }
    rows["Mean log loss"] = {method: f"{own[:, 2].mean():.2f}" for method, own in by_method.items()}
    (X, y, batches), (test, truth, _) = read_shifted(data, "gas_drift")
    fusion = cs.BayesFusion().fit(X, y, groups=batches)
    accuracy, gap, _ = scored(fusion.classes_, fusion.predict_proba(test), truth)
    rows["`gas_drift`, fitted with `groups`"] = {"Row by row": f"{accuracy:.1f} ({gap:+.0f})"}
    gains = unshifted(data)
    rows["Twelve tables without shift: mean and worst gain"] = {"`adapt`": f"{np.mean(gains):+.2f}, {min(gains):+.2f}"}
    yield "shift", table(rows, "Table")
