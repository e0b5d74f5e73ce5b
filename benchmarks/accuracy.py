"""Accuracy when sources are working, missing or wrong, against simple combination rules."""

import time
from collections import defaultdict
from copy import deepcopy

import numpy as np
import pandas as pd
from multiview import corrupt, read_views, rows_of
from reporting import table, timed
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

import consilience as cs
from consilience.experiments import measure

DRAWS = 3


def forest_scores(views, y, train, test):
    """Return the out-of-bag scores of the training rows, the scores of the test rows, and the seconds taken to fit."""
    start = time.process_time()
    forests = {
        n: RandomForestClassifier(100, oob_score=True, random_state=0).fit(v[train], y[train]) for n, v in views.items()
    }
    seconds = time.process_time() - start
    held_out = {name: forest.oob_decision_function_ for name, forest in forests.items()}
    return held_out, {name: forest.predict_proba(views[name][test]) for name, forest in forests.items()}, seconds


def stacked(scores):
    return np.stack(list(scores.values()), axis=1)


def mean_rule(scores):
    return np.nanmean(stacked(scores), axis=1)


def plain_rules(held_out, y):
    classes = y.max() + 1

    def side_by_side(scores):
        return np.nan_to_num(stacked(scores), nan=1 / classes).reshape(-1, len(scores) * classes)

    # A weight of 10 on every row divides the L2 penalty by 10.
    stacker = LogisticRegression(max_iter=500).fit(side_by_side(held_out), y, sample_weight=np.full(len(y), 10))
    return {
        "Mean": mean_rule,
        "Product": lambda scores: np.nansum(np.log(0.99 * stacked(scores) + 0.01 / classes), axis=1),
        "Stacking": lambda scores: stacker.predict_proba(side_by_side(scores)),
    }


def failures(rng):
    return {
        "Missing": lambda p: p * np.nan,
        "Shuffled": rng.permutation,
        "Stuck": lambda p: p[rng.integers(len(p))],
        "Random one-hot": lambda p: np.eye(p.shape[1])[rng.integers(p.shape[1], size=len(p))],
        "Noise": lambda p: rng.dirichlet(np.ones(p.shape[1]), len(p)),
    }


def few_rows(held_out, y_train, scores, y_test, rng):
    rows = rng.choice(len(y_train), 30, replace=False)
    named = {name: pd.DataFrame(values[rows]) for name, values in held_out.items()}
    return cs.BayesFusion().fit(named, y_train[rows]).score(scores, y_test)


def robustness(folder, wrong):
    """Return each method's accuracy under each failure, and further figures of the `BayesFusion`."""
    views, y = read_views(folder)
    accuracy, other = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    clean, rng = defaultdict(lambda: np.empty((len(y), y.max() + 1))), np.random.default_rng(0)
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(y, y):
        held_out, scores, forest_seconds = forest_scores(views, y, train, test)
        fusion, fusion_seconds = timed(cs.BayesFusion().fit, held_out, y[train])
        truth = y[test]
        other["Fitting time, relative to the forests'"].append(fusion_seconds / forest_seconds)
        cases = [("Clean", scores, None)]
        for kind, failure in failures(rng).items():
            cases += [(kind, *corrupt(scores, 1 if kind == "Missing" else wrong, rng, failure)) for _ in range(DRAWS)]
        methods = plain_rules(held_out, y[train])
        for model in (fusion, cs.BeliefFusion().fit(held_out, y[train])):
            name = f"`{type(model).__name__}`"
            methods[name], clean[name][test] = model.predict_proba, model.predict_proba(scores)
        for kind, given, failed in cases:
            for method, predict in methods.items():
                accuracy[method][kind].append(np.mean(predict(given).argmax(axis=1) == truth))
            if kind in ("Clean", "Missing"):
                sets = fusion.predict_set(given).to_numpy()
                other[f"Coverage of 95% sets: {kind.lower()}"].append(sets[np.arange(len(truth)), truth].mean())
            if kind == "Shuffled":
                blamed = fusion.infer(given)["fault"].to_numpy().argmax(axis=1)
                other["Rows whose highest `fault` marks a wrong source"].append(
                    failed[np.arange(len(truth)), blamed].mean()
                )
        other["Accuracy from 30 training rows"] += [
            few_rows(held_out, y[train], scores, truth, rng) for _ in range(DRAWS)
        ]
    for name, probability in clean.items():
        other[f"Calibration error of {name}"] = measure(y, probability).sel(metric="calibration_error").item()
    return accuracy, other


def drift(folder):
    views, y = read_views(folder)
    batches = pd.read_csv(folder / "groups.csv")["group"].to_numpy()
    early = batches <= 3
    held_out, scores, _ = forest_scores(views, y, early, ~early)
    truth, updated = y[~early], []
    fitted = cs.BayesFusion().fit(held_out, y[early])
    before = fitted.score(scores, truth)
    for draw in range(5):
        fusion = deepcopy(fitted)
        new = np.random.default_rng(draw).permutation(len(truth)) < 100
        updated.append(fusion.partial_fit(rows_of(scores, new), truth[new]).score(rows_of(scores, ~new), truth[~new]))
    mean = f"Mean: {np.mean(mean_rule(scores).argmax(axis=1) == truth):.1%}"
    return {
        "`gas_drift` with forests, fitted on batches 1 to 3 and tested on the rest": (mean, f"{before:.1%}"),
        "The same, after `partial_fit` on 100 later rows, over five draws": ("", f"{np.mean(updated):.1%}"),
    }


def crowd(folder):
    views, y = read_views(folder)
    majority = np.mean((mean_rule(views)[:, 0] > 0.5) == y)
    accuracy = cs.BayesFusion().fit(views).score(views, y)
    return {"`crowd_birds`, with no labels": (f"Majority: {majority:.1%}", f"{accuracy:.1%}")}


def tables(data):
    # These come first, so that no fit that is timed has to compile a kernel.
    cases = drift(data / "gas_drift") | crowd(data / "crowd_birds")
    rows, further = {}, defaultdict(dict)
    for name, wrong in [("leaves100", 1), ("mfeat", 3), ("landsat", 1)]:
        accuracy, other = robustness(data / name, wrong)
        for method, own in accuracy.items():
            rows[f"`{name}`", method] = {kind: f"{100 * np.mean(values):.1f}" for kind, values in own.items()}
        for figure, values in other.items():
            further[figure][f"`{name}`"] = f"{np.mean(values):.3f}"
    yield "accuracy", table(rows, "Top-1 %", "")
    yield "trust", table(further, "`BayesFusion`, unless named")
    yield "drift", table({case: {"Baseline": a, "`BayesFusion`": b} for case, (a, b) in cases.items()}, "Case")
