"""Small cases that together exercise learning, for the sensitivity analysis. Each returns losses and error rates."""

from copy import deepcopy
from functools import cache, partial

import numpy as np
import pandas as pd
from multiview import read_views, rows_of
from recordings import recorded
from samples import calibrated_scores, crowd_answers, faulty, forest, independent, judges, machines, only, votes
from scipy.special import softmax
from tabular import log_loss, one_wrong, read_recordings, read_table

import consilience as cs

# Half of the twelve-table benchmark. The other half is left to test the values that are chosen here.
TABLES = ["ai4i", "imdb", "mammography", "rafdb", "thyroid", "waimai"]
FIT_ROWS, TEST_ROWS = 2000, 3000


def losses(fusion, X, y, **options):
    probability, y = fusion.predict_proba(X, **options), np.asarray(y)
    return [log_loss(y, fusion.classes_, probability), np.mean(fusion.classes_[probability.argmax(axis=1)] != y)]


def clean_and_wrong(fusion, X, y):
    X = cs.table(X)
    return losses(fusion, X, y) + losses(fusion, one_wrong(X, np.random.default_rng(0)), y)


@cache
def league_rows(data, name):
    (X, y), (new, truth) = read_table(data / "league" / f"{name}.csv.gz")
    rows = np.random.default_rng(0).permutation(len(y))[:FIT_ROWS]
    tested = np.random.default_rng(0).permutation(len(truth))[:TEST_ROWS]
    return X.iloc[rows].reset_index(drop=True), y[rows], new.iloc[tested].reset_index(drop=True), truth[tested]


def league(data, name, rows=None, engine=cs.BayesFusion):
    X, y, new, truth = league_rows(data, name)
    return clean_and_wrong(engine().fit(X[:rows], y[:rows]), new, truth)


def interactions():
    fusion, (X, y) = cs.BayesFusion().fit(*machines(1000)), machines(3000, seed=1)
    return clean_and_wrong(fusion, X, y) + losses(fusion, X.drop(columns="vote"), y)


def four_kinds(rows, engine=cs.BayesFusion):
    fusion, (X, y) = engine().fit(*forest(rows, missing=0.1)), forest(2000, seed=1, missing=0.1)
    suspects = fusion.suspect(fusion.infer(X)).notnull().mean().item()
    far_out = fusion.infer({"height": np.linspace(30, 130, 100)})["unfamiliar"].mean().item()
    return [*clean_and_wrong(fusion, X, y), suspects, far_out]


def poor_classifiers():
    """One is overconfident, one swaps two classes, one has faults and zeros, and two are near copies."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=2400)
    scores = [calibrated_scores(rng, y, 4) for _ in range(4)]
    X = {
        "overconfident": softmax(6 * np.log(scores[0]), axis=1),
        "swapped": scores[1][:, [1, 0, 2, 3]],
        "faulty": faulty(rng, scores[2].round(1) + 1e-9, 0.2).round(1),
        "first": scores[3],
        "second": softmax(np.log(scores[3]) + rng.normal(scale=0.3, size=(2400, 4)), axis=1),
    }
    fusion, new = cs.BayesFusion(dict.fromkeys(X, cs.Scores())).fit(rows_of(X, slice(400)), y[:400]), slice(400, None)
    return clean_and_wrong(fusion, rows_of(X, new), y[new]) + losses(
        fusion, {"overconfident": X["overconfident"][new]}, y[new]
    )


def rare_class():
    X, y = independent(6000, classes=2, strength=2, prior=[0.98, 0.02])
    fusion = cs.BayesFusion().fit(rows_of(X, slice(1500)), y[:1500])
    rare = np.flatnonzero(y[1500:]) + 1500
    return (
        clean_and_wrong(fusion, rows_of(X, slice(1500, None)), y[1500:]) + losses(fusion, rows_of(X, rare), y[rare])[1:]
    )


def one_strong_source():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    X = {"strong": calibrated_scores(rng, y, 3, 4), **{name: calibrated_scores(rng, y, 3, 0.3) for name in "ab"}}
    return clean_and_wrong(
        cs.BayesFusion().fit(rows_of(X, slice(1000)), y[:1000]), rows_of(X, slice(1000, None)), y[1000:]
    )


def repeated_rows():
    X, y = forest(150)
    rows = np.random.default_rng(0).integers(150, size=400)
    return losses(cs.BayesFusion().fit(cs.table(X).iloc[rows].reset_index(drop=True), y[rows]), *forest(2000, seed=1))


def voters(labels):
    """Twenty voters have correlated errors, one abstains with -1, and one is a rule that knows two classes."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1500)
    seen = votes(rng, y, 3, 0.85)
    X = pd.DataFrame({f"v{i}": votes(rng, seen if i % 2 else y, 3, 0.5 + i / 80) for i in range(20)})
    X["shy"] = np.where(rng.random(1500) < 0.3, -1, votes(rng, y, 3, 0.8))
    X["rule"] = np.where((seen < 2) & (rng.random(1500) < 0.3), seen, np.nan)
    X[["scores.0", "scores.1", "scores.2"]] = faulty(rng, calibrated_scores(rng, y, 3), 0.1)
    fusion = cs.BayesFusion().fit(X, np.where(np.arange(1500) < labels, y, np.nan))
    return [*losses(fusion, X[labels:], y[labels:]), fusion.fault_rate_.mean()]


def crowd():
    answers, y = crowd_answers(600, 40, 5, 3, clarity=5)
    return losses(cs.BayesFusion().fit(answers), answers, y)


@cache
def gas_rows(data):
    return read_views(data / "gas_drift")


def drifting_sensors(data):
    views, y = gas_rows(data)
    views, old, new = dict(list(views.items())[:5]), np.arange(0, 3600, 8), np.arange(3600, len(y), 5)
    fusion = cs.BayesFusion().fit(rows_of(views, old), y[old])
    before = losses(fusion, rows_of(views, new), y[new])
    return before + losses(fusion.partial_fit(rows_of(views, new[::7]), y[new[::7]]), rows_of(views, new), y[new])


def failing_source():
    rng, (X, y), (new, truth) = np.random.default_rng(0), forest(600), forest(2000, seed=1)
    X, new, found = cs.table(X).iloc[:, :5], cs.table(new).iloc[:, :5], []
    fitted = cs.BayesFusion().fit(X, y)
    for rate, rows in [(0, 30), (0.2, 100), (0.6, 30), (1, 100)]:
        fusion, later = deepcopy(fitted), new.assign(height=faulty(rng, new["height"].to_numpy(), rate))
        found.append(fusion.summary(later)["failing"].mean().item())
        found += losses(fusion.partial_fit(later[:rows], truth[:rows]), later, truth)
    return found


def over_time(rows):
    """In successive blocks of 100 rows, the first source works, freezes, works, and replays another time."""
    (X, y, recording), (new, truth, sequences) = rows
    fusion, position = cs.BayesFusion(joint=False).fit(X, y, sequences=recording), np.arange(len(truth))
    phase = position // 100 % 4
    taken = np.select([phase == 1, phase == 3], [position // 100 * 100, (position + 777) % len(truth)], position)
    corrupted = new.assign(**{column: new[column].to_numpy()[taken] for column in new.columns[:2]})
    return [loss for given in (new, corrupted) for loss in losses(fusion, given, truth, sequences=sequences)]


def simulated_recordings(rows, length):
    return over_time([recorded(rows, seed=0, length=length), recorded(2000, seed=1)])


def first_rows(recordings):
    return [[column[:3000] for column in part] for part in recordings]


def selected_labels():
    """Only rows on which the majority of the judges vote for the positive class are labelled."""
    X, y = judges(1000, 7, 0.3)
    flagged = np.flatnonzero(X.mean(axis=1) > 0.5)[:100]
    return losses(cs.BayesFusion().fit(X, only(y, flagged)), X, y)


def drifting_features(rows, drift, seed):
    """Return four sources of three features each, whose class means move with `drift`, and the labels."""
    means, moves = np.random.default_rng(0).normal(size=(2, 4, 3, 3))
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    return {f"s{at}": rng.normal(own[y], 0.8) for at, own in enumerate(means + drift * moves)}, y


def adaptation():
    fusion, (X, y) = cs.BayesFusion().fit(*drifting_features(200, 0, seed=1)), drifting_features(300, 0.7, seed=2)
    labels = only(y, fusion.to_label(X, 10))
    return losses(fusion.adapt(X), X, y) + losses(fusion.adapt(X, labels), X, y)


def numbers(labels):
    """Four sensors have correlated noise and faults, and one is nonlinear. The loss is the mean absolute error."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=1000)
    readings = y + rng.normal(scale=0.2, size=1000) + rng.normal(scale=[[0.2], [0.3], [0.5], [0.2]], size=(4, 1000))
    readings[3] = 2 * np.expm1(readings[3] / 2)
    X = pd.DataFrame({f"s{at}": faulty(rng, own, 0.03) for at, own in enumerate(readings)})
    fusion = cs.NumberFusion().fit(X[:labels], y[:labels]) if labels else cs.NumberFusion().fit(X[:500])
    new, truth = X[500:].reset_index(drop=True), y[500:]
    lower, upper = fusion.quantiles(new, [0.05, 0.95]).to_numpy().T
    errors = [np.abs(fusion.predict(given) - truth).mean() for given in (new, one_wrong(new, rng))]
    return [*errors, np.mean((truth < lower) | (upper < truth))]


def cases(data):
    return {
        **{name: partial(league, data, name) for name in TABLES},
        **{f"{name}, 100 rows": partial(league, data, name, 100) for name in ("imdb", "rafdb", "thyroid")},
        "belief functions": partial(four_kinds, 300, cs.BeliefFusion),
        "interactions": interactions,
        "four kinds": partial(four_kinds, 300),
        "four kinds, 25 rows": partial(four_kinds, 25),
        "poor classifiers": poor_classifiers,
        "rare class": rare_class,
        "one strong source": one_strong_source,
        "repeated rows": repeated_rows,
        "voters, no labels": partial(voters, 0),
        "voters, 30 labels": partial(voters, 30),
        "crowd": crowd,
        "drifting sensors": partial(drifting_sensors, data),
        "failing source": failing_source,
        "recordings": partial(simulated_recordings, 1200, 200),
        "a short recording": partial(simulated_recordings, 36, 36),
        "office": partial(over_time, first_rows(read_recordings(data, "office"))),
        "sleep": partial(over_time, first_rows(read_recordings(data, "sleep_dodh"))),
        "selected labels": selected_labels,
        "adaptation": adaptation,
        "numbers": partial(numbers, 500),
        "numbers, 20 labels": partial(numbers, 20),
        "numbers, no labels": partial(numbers, 0),
    }
