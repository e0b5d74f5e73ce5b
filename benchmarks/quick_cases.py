"""Small cases that between them use every part of learning. Each returns log losses and error rates."""

import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from league import log_loss, one_wrong, read_table
from multiview import read_views, rows_of
from scipy.special import softmax

import consilience as cs

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from samples import calibrated_scores, crowd_answers, faulty, forest, independent, machines, votes

# Every second table of the league. The others are left to test what is chosen here.
TABLES = ["ai4i", "imdb", "mammography", "rafdb", "thyroid", "waimai"]
FIT_ROWS, TEST_ROWS = 2000, 3000


def losses(fusion, X, y, **options):
    probability, y = fusion.predict_proba(X, **options), np.asarray(y)
    return [log_loss(y, fusion.classes_, probability), np.mean(fusion.classes_[probability.argmax(axis=1)] != y)]


def sound_and_wrong(fusion, X, y):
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
    return sound_and_wrong(engine().fit(X[:rows], y[:rows]), new, truth)


def interactions():
    fusion, (X, y) = cs.BayesFusion().fit(*machines(1000)), machines(3000, seed=1)
    return sound_and_wrong(fusion, X, y) + losses(fusion, X.drop(columns="vote"), y)


def four_kinds(rows, engine=cs.BayesFusion):
    fusion, (X, y) = engine().fit(*forest(rows, missing=0.1)), forest(2000, seed=1, missing=0.1)
    suspects = fusion.suspect(fusion.infer(X)).notnull().mean().item()
    far_out = fusion.infer({"height": np.linspace(30, 130, 100)})["unfamiliar"].mean().item()
    return [*sound_and_wrong(fusion, X, y), suspects, far_out]


def poor_classifiers():
    """One is too sure, one swaps two classes, one has faults and zeros, and two are near copies."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=2400)
    scores = [calibrated_scores(rng, y, 4) for _ in range(4)]
    X = {
        "sure": softmax(6 * np.log(scores[0]), axis=1),
        "swapped": scores[1][:, [1, 0, 2, 3]],
        "faulty": faulty(rng, scores[2].round(1) + 1e-9, 0.2).round(1),
        "first": scores[3],
        "second": softmax(np.log(scores[3]) + rng.normal(scale=0.3, size=(2400, 4)), axis=1),
    }
    fusion, new = cs.BayesFusion(dict.fromkeys(X, cs.Scores())).fit(rows_of(X, slice(400)), y[:400]), slice(400, None)
    return sound_and_wrong(fusion, rows_of(X, new), y[new]) + losses(fusion, {"sure": X["sure"][new]}, y[new])


def rare_class():
    X, y = independent(6000, classes=2, strength=2, prior=[0.98, 0.02])
    fusion = cs.BayesFusion().fit(rows_of(X, slice(1500)), y[:1500])
    rare = np.flatnonzero(y[1500:]) + 1500
    return (
        sound_and_wrong(fusion, rows_of(X, slice(1500, None)), y[1500:]) + losses(fusion, rows_of(X, rare), y[rare])[1:]
    )


def one_strong_source():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    X = {"strong": calibrated_scores(rng, y, 3, 4), **{name: calibrated_scores(rng, y, 3, 0.3) for name in "ab"}}
    return sound_and_wrong(
        cs.BayesFusion().fit(rows_of(X, slice(1000)), y[:1000]), rows_of(X, slice(1000, None)), y[1000:]
    )


def repeated_rows():
    X, y = forest(150)
    rows = np.random.default_rng(0).integers(150, size=400)
    return losses(cs.BayesFusion().fit(cs.table(X).iloc[rows].reset_index(drop=True), y[rows]), *forest(2000, seed=1))


def voters(labels):
    """Twenty voters share their mistakes, one abstains with -1, and one is a rule that knows two classes."""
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
    for rate, rows in [(0, 30), (0.2, 100), (0.6, 30), (1, 100)]:
        fusion, later = cs.BayesFusion().fit(X, y), new.assign(height=faulty(rng, new["height"].to_numpy(), rate))
        found.append(fusion.summary(later)["failing"].mean().item())
        found += losses(fusion.partial_fit(later[:rows], truth[:rows]), later, truth)
    return found


@cache
def recorded_rows(data, name):
    frame = pd.read_csv(data / "sequences" / f"{name}.csv.gz")
    parts = [frame[frame["part"] == part].reset_index(drop=True)[:3000] for part in ("fit", "test")]
    return [(part.drop(columns=["label", "part", "sequence"]), part["label"], part["sequence"]) for part in parts]


def over_time(rows):
    """In each run of 100 rows the first source is sound, then frozen, then sound, and then on another time."""
    (X, y, recording), (new, truth, sequences) = rows
    fusion, position = cs.BayesFusion(joint=False).fit(X, y, sequences=recording), np.arange(len(truth))
    phase = position // 100 % 4
    taken = np.select([phase == 1, phase == 3], [position // 100 * 100, (position + 777) % len(truth)], position)
    spoilt = new.assign(**{column: new[column].to_numpy()[taken] for column in new.columns[:2]})
    return [loss for given in (new, spoilt) for loss in losses(fusion, given, truth, sequences=sequences)]


def simulated_recordings(rows, length):
    from recordings import recorded

    return over_time([recorded(rows, seed=0, length=length), recorded(2000, seed=1)])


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
        "office": lambda: over_time(recorded_rows(data, "office")),
        "sleep": lambda: over_time(recorded_rows(data, "sleep_dodh")),
    }
