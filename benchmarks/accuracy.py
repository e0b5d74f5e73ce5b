"""Accuracy when sources are sound, missing or wrong, beside the plain rules. docs/benchmarks.md has the method."""

import time
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd
from multiview import data_folder, read_views, rows_of, spoil
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

import consilience as cs

DRAWS = 3


def forest_scores(views, y, train, test):
    """Return the out-of-bag scores of the training rows, the scores of the test rows, and the seconds taken to fit."""
    start = time.perf_counter()
    forests = {
        n: RandomForestClassifier(100, oob_score=True, random_state=0).fit(v[train], y[train]) for n, v in views.items()
    }
    seconds = time.perf_counter() - start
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

    stacker = LogisticRegression(C=10, max_iter=500).fit(side_by_side(held_out), y)
    return {
        "mean": mean_rule,
        "product": lambda scores: np.nansum(np.log(0.99 * stacked(scores) + 0.01 / classes), axis=1),
        "stacking": lambda scores: stacker.predict_proba(side_by_side(scores)),
    }


def failures(rng):
    return {
        "missing": lambda p: p * np.nan,
        "wrong": rng.permutation,
        "stuck": lambda p: p[rng.integers(len(p))],
        "one-hot": lambda p: np.eye(p.shape[1])[rng.integers(p.shape[1], size=len(p))],
        "noisy": lambda p: rng.dirichlet(np.ones(p.shape[1]), len(p)),
    }


def calibration_error(probability, y):
    confidence, right = probability.max(axis=1), probability.argmax(axis=1) == y
    return np.abs(np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - right)).sum() / len(y)


def few_rows(held_out, y_train, scores, y_test, rng):
    rows = rng.choice(len(y_train), 30, replace=False)
    named = {name: pd.DataFrame(values[rows]) for name, values in held_out.items()}
    return cs.BayesFusion().fit(named, y_train[rows]).score(scores, y_test)


def robustness(folder, wrong):
    views, y = read_views(folder)
    accuracy, other, clean = defaultdict(lambda: defaultdict(list)), defaultdict(list), np.empty((len(y), y.max() + 1))
    beliefs, rng = np.empty_like(clean), np.random.default_rng(0)
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(y, y):
        held_out, scores, forest_seconds = forest_scores(views, y, train, test)
        start = time.perf_counter()
        fusion = cs.BayesFusion().fit(held_out, y[train])
        other["fit time / forests' fit time"].append((time.perf_counter() - start) / forest_seconds)
        clean[test], truth = fusion.predict_proba(scores), y[test]
        cases = [("clean", scores, None)]
        for kind, failure in failures(rng).items():
            cases += [(kind, *spoil(scores, 1 if kind == "missing" else wrong, rng, failure)) for _ in range(DRAWS)]
        methods = plain_rules(held_out, y[train]) | {"BayesFusion": fusion.predict_proba}
        methods["BeliefFusion"] = cs.BeliefFusion().fit(held_out, y[train]).predict_proba
        beliefs[test] = methods["BeliefFusion"](scores)
        for kind, given, failed in cases:
            for method, predict in methods.items():
                accuracy[kind][method].append(np.mean(predict(given).argmax(axis=1) == truth))
            if kind in ("clean", "missing"):
                sets = fusion.predict_set(given).to_numpy()
                other[f"95% sets, {kind}: coverage"].append(sets[np.arange(len(truth)), truth].mean())
                other[f"95% sets, {kind}: size"].append(sets.sum(axis=1).mean())
            if kind == "wrong":
                blamed = fusion.infer(given)["fault"].to_numpy().argmax(axis=1)
                other["highest fault is a wrong source"].append(failed[np.arange(len(truth)), blamed].mean())
        other["accuracy from 30 training rows"] += [
            few_rows(held_out, y[train], scores, truth, rng) for _ in range(DRAWS)
        ]
    print(f"\n{folder.name}: top-1 %, with {wrong} of {len(views)} sources failing")
    print((pd.DataFrame(accuracy).map(np.mean) * 100).round(2).to_string())
    other["calibration error, clean"] = calibration_error(clean, y)
    other["calibration error, clean, BeliefFusion"] = calibration_error(beliefs, y)
    for name, values in other.items():
        print(f"  {name}: {np.mean(values):.4f}")


def drift(folder):
    views, y = read_views(folder)
    early = pd.read_csv(folder / "groups.csv")["group"].to_numpy() <= 3
    held_out, scores, _ = forest_scores(views, y, early, ~early)
    truth, updated = y[~early], []
    for draw in range(5):
        fusion = cs.BayesFusion().fit(held_out, y[early])
        before = fusion.score(scores, truth)
        new = np.random.default_rng(draw).permutation(len(truth)) < 100
        updated.append(fusion.partial_fit(rows_of(scores, new), truth[new]).score(rows_of(scores, ~new), truth[~new]))
    print(f"\n{folder.name}: mean {np.mean(mean_rule(scores).argmax(axis=1) == truth):.1%}, BayesFusion {before:.1%},")
    print(
        f"  after partial_fit on 100 later rows {np.mean(updated):.1%} (from {min(updated):.1%} to {max(updated):.1%})"
    )


def crowd(folder):
    views, y = read_views(folder)
    majority = np.mean((mean_rule(views)[:, 0] > 0.5) == y)
    accuracy = cs.BayesFusion().fit(views).score(views, y)
    print(f"\n{folder.name}, no labels: majority {majority:.1%}, BayesFusion {accuracy:.1%}")


if __name__ == "__main__":
    data = data_folder(__doc__)
    warnings.filterwarnings("ignore", category=FutureWarning)
    crowd(data / "crowd_birds")
    drift(data / "gas_drift")
    for name, wrong in [("leaves100", 1), ("mfeat", 3), ("landsat", 1)]:
        robustness(data / name, wrong)
