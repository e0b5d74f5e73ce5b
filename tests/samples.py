"""Simulated sources of every kind."""

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from scipy.special import softmax

import consilience as cs

TREES = np.array(["ash", "elm", "oak"])


def calibrated_scores(rng, y, classes, strength=1.5, prior=None):
    """The exact posterior of a classifier that sees the one-hot class through Gaussian noise."""
    signal = strength * np.eye(classes)[y] + rng.normal(size=(len(y), classes))
    return softmax(strength * signal + (0 if prior is None else np.log(prior)), axis=1)


def votes(rng, y, classes, accuracy):
    return np.where(rng.random(len(y)) < accuracy, y, (y + rng.integers(1, classes, len(y))) % classes)


def four_kinds():
    return {"camera": cs.Scores(), "ranger": cs.Category(), "height": cs.Measurement(), "margin": cs.Features()}


def forest(rows=300, seed=0, missing=0.0):
    """A mapping with one source of each kind, and its labels."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    X = {
        "camera": pd.DataFrame(calibrated_scores(rng, y, 3), columns=TREES),
        "ranger": pd.Series(TREES[votes(rng, y, 3, 0.7)], dtype=object),
        "height": pd.Series(20 + 4 * y + rng.normal(scale=3, size=rows)),
        "margin": pd.DataFrame(np.eye(3)[y] + rng.normal(size=(rows, 3)), columns=["teeth", "lobes", "waves"]),
    }
    for values in X.values():
        values[rng.random(rows) < missing] = np.nan
    return X, TREES[y]


def independent(rows, sources=3, classes=3, strength=1.5, prior=None, seed=0):
    """Calibrated classifiers whose errors are independent, so that the product rule is the best possible."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, rows, p=prior) if prior else rng.permutation(rows) % classes
    return {f"s{i}": calibrated_scores(rng, y, classes, strength, prior) for i in range(sources)}, y


def faulty(rng, values, rate):
    """Give the share `rate` of rows another row's values."""
    rows = np.arange(len(values))
    return values[np.where(rng.random(len(rows)) < rate, rng.permutation(rows), rows)]


def machines(rows, seed=0):
    """A machine fails when its power is too high or too low, which neither speed nor torque shows by itself."""
    rng = np.random.default_rng(seed)
    speed, share = rng.uniform(1000, 3000, rows), rng.uniform(0.6, 1.4, rows)
    y = (abs(share - 1) > 0.22).astype(int)
    return pd.DataFrame({"speed": speed, "torque": 80_000 * share / speed, "vote": votes(rng, y, 2, 0.65)}), y


def crowd_answers(items, raters, each, classes, skills=(0.6, 0.95), clarity=None, seed=0):
    """Answers in the long form, and the truth. `skills` is a range or an array. Low `clarity` makes items hard."""
    rng = np.random.default_rng(seed)
    y, item = rng.integers(classes, size=items), np.repeat(np.arange(items), each)
    rater = np.concatenate([rng.choice(raters, each, replace=False) for _ in range(items)])
    skills, seen = rng.uniform(*skills, raters) if isinstance(skills, tuple) else skills, y[item]
    if clarity:
        looks = rng.gamma(clarity * (0.8 * np.eye(classes)[y] + 0.2 / classes))
        seen = (rng.random((len(item), 1)) > (looks.cumsum(axis=1) / looks.sum(axis=1)[:, None])[item, :-1]).sum(axis=1)
    wrong = (seen + rng.integers(1, classes, len(item))) % classes
    answer = np.where(rng.random(len(item)) < skills[rater], seen, wrong)
    return pd.DataFrame({"item": item, "rater": rater, "answer": answer}), pd.Series(y)


def judges(rows, count, share, lenient=0.0, shared=1.0, seed=0):
    """Columns of votes from judges who all get the same misleading impression of a row, and the truth."""
    rng = np.random.default_rng(seed)
    y = rng.binomial(1, share, rows)
    impression = rng.normal(np.where(y, 1, -1) + lenient, shared)
    return pd.DataFrame(1 * (rng.normal(impression[:, None], 1, (rows, count)) > 0)).add_prefix("judge"), y


def only(y, rows):
    """Keep the labels of some rows."""
    kept = np.zeros(len(y), bool)
    kept[rows] = True
    return pd.Series(y).where(kept)


def long_form(X):
    return X.rename_axis("item").reset_index().melt("item", var_name="rater", value_name="answer").dropna()


def majority_accuracy(answers, y):
    """Ties are shared."""
    votes = pd.crosstab(answers["item"], answers["answer"])
    leaders = votes.eq(votes.max(axis=1), axis=0).to_numpy()
    return np.mean((leaders * (votes.columns.to_numpy() == y[votes.index].to_numpy()[:, None])).sum(1) / leaders.sum(1))


class Thermostat(cs.Source):
    """Says whether the second of two temperatures is below, near or above the first."""

    def fit(self, readings, training):
        self.states_ = ["below", "near", "above"]
        return self

    def report_array(self, values):
        xp, gap = array_namespace(values), values[:, 1] - values[:, 0]
        return xp.where(xp.isnan(gap), -1, xp.astype(gap > -1, xp.int64) + xp.astype(gap > 1, xp.int64))

    def description(self, name, classes):
        return {"fields": ["inside", "outside"], "example": [0, 0]}
