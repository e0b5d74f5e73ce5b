"""The defaults on other people's tables: rare classes, votes, odd readings, repeats and updates."""

import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import calibrated_scores, independent, votes
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import consilience as cs

ENGINES = pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
DATA = Path(__file__).parents[3] / "shared" / "data"


def rare(rows, share, seed):
    rng = np.random.default_rng(seed)
    return rng, (rng.permutation(rows) < share * rows).astype(int)


def sensors(rows, seed, spread=1.2):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    return pd.DataFrame({name: rng.normal(2.0 * y, spread) for name in "abc"}), y


@ENGINES
@pytest.mark.parametrize("modes", [[0], [0, 16]], ids=["in a tail", "in a gap"])
def test_a_rare_class_far_from_the_rest_is_caught(engine, modes):
    def draw(seed):
        rng, y = rare(20_000, 0.01, seed)
        return {"level": np.where(y, 8, rng.choice(modes, len(y))) + rng.normal(size=len(y))}, y

    (X, y), (new, truth) = draw(0), draw(1)
    decided = engine().fit(X, y).predict(new)
    assert decided[truth == 1].mean() > 0.97
    assert decided[truth == 0].mean() < 0.001


@ENGINES
@pytest.mark.parametrize("kind", ["logit", "balanced"])
def test_good_detectors_of_a_rare_class_keep_their_ranking(engine, kind):
    def draw(seed):
        rng, y = rare(10_000, 0.01, seed)
        scores = {name: rng.normal(2.5 * y) for name in "abc"}
        return {n: s if kind == "logit" else expit(2.5 * s - 3.125) for n, s in scores.items()}, y

    (X, y), (new, truth) = draw(0), draw(1)
    fusion = engine({name: cs.Scores("logit" if kind == "logit" else "probability", positive=1) for name in X}).fit(
        X, y
    )
    assert roc_auc_score(truth, fusion.predict_proba(new)[:, 1]) > 0.99
    assert fusion.predict(new)[truth == 1].mean() > 0.65
    assert (fusion.summary()["auc"] > 0.94).all()
    if engine is cs.BayesFusion:
        rising = {"a": np.sort(new["a"]), "b": np.full(10_000, np.median(new["b"]))}
        assert (np.diff(fusion.set_params(joint=False).fit(X, y).predict_proba(rising)[:, 1]) > -1e-9).all()


def test_sets_by_class_cover_the_rare_one():
    def draw(seed):
        rng, y = rare(8000, 0.03, seed)
        return {name: rng.normal(1.5 * y) for name in "ab"}, y

    (X, y), (new, truth) = draw(0), draw(1)
    fusion = cs.BayesFusion().fit(X, y)
    overall, by_class = (fusion.predict_set(new, by_class=flag).to_numpy() for flag in (False, True))
    assert overall[truth == 1, 1].mean() < 0.7
    assert 0.91 < by_class[truth == 1, 1].mean() < 0.99
    assert by_class[truth == 0, 0].mean() > 0.93


@ENGINES
def test_a_rule_that_names_one_class_counts_and_its_silence_is_missing(engine):
    rng = np.random.default_rng(0)
    y = rng.choice(["ham", "spam"], 2000)
    X = {
        f"{c}{i}": np.where(rng.random(2000) < np.where(y == c, 0.4, 0.03), c, None)
        for c in ("ham", "spam")
        for i in "12"
    }
    fusion = engine().fit(X, y)
    result = fusion.infer({"spam1": ["spam", None, None], "ham2": [None, "ham", None]})
    assert result["probability"][0, 1] > 0.85 < result["probability"][1, 0]
    assert_allclose(result["probability"][2], fusion.prior_)
    assert fusion.summary()["rows"].values.tolist() == [pd.notna(values).sum() for values in X.values()]


def test_a_rule_may_name_two_classes_of_which_one_seldom():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    rule = np.where(rng.random(3000) < np.array([0.5, 0.02, 0])[y], y, np.where(rng.random(3000) < 0.02, 0, np.nan))
    assert cs.BayesFusion().fit({"rule": rule, "a": rng.normal(y)}, y).sources_["rule"].silent_


def test_codes_that_only_look_like_classes_are_no_rule_and_their_presence_is_no_evidence():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    X = {"flag": np.where(rng.random(3000) < 0.8 * (y == 2), np.nan, rng.integers(2, size=3000)), "a": rng.normal(y)}
    assert_allclose(cs.BayesFusion().fit(X, y).predict_proba({"flag": [0, 1]}), 1 / 3, atol=0.04)


@pytest.mark.parametrize("labelled", [0, 10, 600])
def test_minus_one_is_an_abstention(labelled):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=600)
    X = {name: np.where(rng.random(600) < 0.4, -1, votes(rng, y, 2, 0.9)) for name in "abcd"}
    if labelled:
        fusion = cs.BayesFusion().fit(X, np.where(np.arange(600) < labelled, y, np.nan))
    else:
        with pytest.warns(UserWarning, match="abstention.*classes="):
            fusion = cs.BayesFusion().fit(X)
    assert fusion.classes_.tolist() == [0, 1]
    assert fusion.score(X, y) > 0.88
    assert cs.BayesFusion().fit(X, classes=[1, -1, 0]).classes_.tolist() == [1, -1, 0]


@ENGINES
def test_given_classes_keep_their_order(engine):
    X, y = independent(300, classes=2)
    names = np.array(["car", "bus"])
    fusion = engine().fit(X, names[y], classes=["car", "bus"])
    assert fusion.classes_.tolist() == ["car", "bus"]
    assert fusion.predict({"s0": [[0.9, 0.1]]}).tolist() == ["car"]
    with pytest.raises(ValueError, match=r"order of the prior.*DataFrame"):
        cs.fuse({"camera": [[0.9, 0.1]]}, prior={"car": 1, "bus": 1})


@ENGINES
def test_an_answer_counts_as_much_as_its_confidence_is_worth(engine, tmp_path):
    rng = np.random.default_rng(0)
    y, X = rng.integers(4, size=3000), pd.DataFrame()
    for name in "ab":
        X[f"{name}.confidence"] = rng.uniform(30, 100, 3000)
        X[f"{name}.answer"] = votes(rng, y, 4, X[f"{name}.confidence"] / 100)
    fusion = engine().fit(X, y)
    assert fusion.summary()["kind"].values.tolist() == ["Answer"] * 2
    new = pd.DataFrame({"a.answer": [2, 2, 2, None], "a.confidence": [35, 95, None, 90]})
    assert_allclose(fusion.predict_proba(new)[:, 2], [0.35, 0.95, 0.65, 0.25], atol=0.08)
    assert fusion.predict(new.assign(**{"b.answer": 1, "b.confidence": 65})[:2]).tolist() == [1, 2]
    cs.save(fusion, tmp_path / "model.nc")
    assert_array_equal(cs.load(tmp_path / "model.nc").predict_proba(new), fusion.predict_proba(new))
    assert engine is cs.BeliefFusion or cs.cross_check(fusion, X[:5])["max_error"] < 1e-10


@ENGINES
@pytest.mark.parametrize("odd", [-999, 279.0])
def test_a_reading_unlike_any_in_training_is_left_out(engine, odd):
    X, y = sensors(1000, 0)
    fusion = engine().fit(X.rename(columns={"b": "v.b", "c": "v.c"}), y)
    new = pd.DataFrame({"a": [odd, 4, X["a"].max() + 1], "v.b": [4, 4, np.nan], "v.c": [4, odd, np.nan]})
    with pytest.warns(UserWarning, match="unlike anything.* 1 row") as caught:
        result = fusion.infer(new)
    assert len(caught) == 2
    assert result["unfamiliar"].values.tolist() == [[True, False], [False, True], [False, False]]
    assert not (result["unfamiliar"] & result["present"]).any()
    assert result["decision"].values.tolist() == [2, 2, 2]
    assert fusion.suspect(result).values.tolist() == [None] * 3


@pytest.fixture(scope="module")
def three_sensors():
    return cs.BayesFusion().fit(*sensors(5000, 0))


@pytest.mark.parametrize("batch", ["one source", "ten mistakes", "many mistakes", "one class"])
def test_an_update_with_nothing_new_in_it_loses_nothing(three_sensors, batch):
    (X, y), (new, truth) = sensors(2000, 1), sensors(4000, 2)
    wrong = np.flatnonzero(three_sensors.predict(X) != y)
    rows = {"one source": np.arange(200), "ten mistakes": wrong[:10], "many mistakes": wrong[:80]}
    rows = rows.get(batch, np.flatnonzero(y == 1)[:200])
    updated = deepcopy(three_sensors).partial_fit(X.iloc[rows, : 1 if batch == "one source" else 3], y[rows])
    assert updated.score(new, truth) > three_sensors.score(new, truth) - 0.005
    assert_allclose(updated.prior_, 1 / 3, atol=0.04)


def test_an_update_forgets_only_the_source_that_changed(three_sensors):
    (X, y), (new, truth) = sensors(150, 1), sensors(4000, 2)
    updated = deepcopy(three_sensors).partial_fit(X.assign(b=4 - X["b"]), y)
    assert updated.score(new.assign(b=4 - new["b"]), truth) > three_sensors.score(new, truth) - 0.02
    assert_allclose(updated.predict_proba(new[["a"]]), three_sensors.predict_proba(new[["a"]]), atol=0.06)


@ENGINES
def test_an_update_learns_a_new_category(engine):
    y = np.arange(200) % 2
    colours = np.array(["red", "blue"])[votes(np.random.default_rng(0), y, 2, 0.8)]
    fusion = engine().fit({"colour": colours}, y).partial_fit({"colour": ["green"] * 30}, [1] * 30)
    assert (fusion.predict_proba({"colour": ["green", "red"]})[:, 1] > [0.8, 0.7]).tolist() == [True, False]


@pytest.mark.parametrize("repeat", ["twice", "bootstrap"])
def test_repeated_rows_do_not_make_noise_look_good(repeat):
    def draw(rows, seed):
        rng = np.random.default_rng(seed)
        y = rng.integers(2, size=rows)
        return {"good": rng.normal(1.6 * y), "noise": rng.normal(size=(rows, 8))}, y

    (X, y), (new, truth) = draw(400, 0), draw(3000, 1)
    rows = np.tile(np.arange(400), 2) if repeat == "twice" else np.random.default_rng(0).integers(400, size=400)
    fusion = cs.BayesFusion().fit({name: values[rows] for name, values in X.items()}, y[rows])
    once = cs.BayesFusion().fit(X, y)
    assert fusion.score(new, truth) > once.score(new, truth) - 0.02
    assert fusion.predict_set(new).to_numpy()[np.arange(3000), truth].mean() > 0.91
    assert repeat != "twice" or np.abs(fusion.predict_proba(new) - once.predict_proba(new)).mean() < 0.02


def test_rows_that_agree_by_chance_are_not_copies():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    X = {"vote": votes(rng, y, 2, 0.97), "number": np.where(y, rng.normal(size=200), np.nan)}
    assert cs.BayesFusion().fit(X, y).summary()["rows"][0] == 200


@ENGINES
def test_a_class_that_no_label_shows_wins_where_the_sources_are_certain_of_it(engine):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1000)
    X = {name: pd.DataFrame(calibrated_scores(rng, y, 3, 2.0), columns=list("xyz")) for name in "ab"}
    fusion, certain = (
        engine().fit(X, np.array(list("xyz"))[y]),
        pd.DataFrame([[0.001, 0.001, 0.998]], columns=list("xyz")),
    )
    assert fusion.predict({"a": certain, "b": certain}).tolist() == ["z"]
    assert (fusion.predict(X) == "z").mean() < 0.01


def test_belief_is_as_good_as_bayes_on_many_classes_and_calibrated():
    for sources, classes in [(5, 30), (3, 5)]:
        (X, y), (new, truth) = (independent(1500, sources, classes, 1.4, seed=seed) for seed in (0, 1))
        result = cs.BeliefFusion().fit(X, y).infer(new)
        accuracy = (result["decision"] == truth).mean()
        assert accuracy > cs.BayesFusion().fit(X, y).score(new, truth) - 0.02
        assert abs(result["probability"].max("label").mean() - accuracy) < 0.03
        assert (
            (result["belief"] <= result["pignistic"] + 1e-9) & (result["pignistic"] <= result["plausibility"] + 1e-9)
        ).all()
    published = cs.BeliefFusion.published().fit(X, y).infer(new)
    assert_array_equal(published["probability"], published["pignistic"])


def test_a_copy_of_the_label_draws_a_warning_and_honest_scores_do_not():
    X, y = sensors(300, 0)
    for leak in (y, np.array(["x", "y", "z"])[y]):
        with pytest.warns(UserWarning, match="'leak' is right on every training row"):
            cs.BayesFusion().fit(X.assign(leak=leak), y)
    rng, y = rare(20_000, 0.001, 0)
    scores = rng.normal(3.0 * y)[:, None]
    honest = LogisticRegression().fit(scores, y).predict_proba(scores)
    assert cs.BayesFusion().fit({"s": honest}, y).summary()["accuracy"] > 0.998


def test_sources_that_say_nothing_draw_a_warning():
    X, y = sensors(300, 0)
    with pytest.warns(UserWarning, match="no better than the class prior"):
        cs.BayesFusion().fit(X, y[::-1])


def test_suspects_are_rare_on_real_rows_like_the_training_rows():
    if not (path := DATA / "sequences" / "office.csv.gz").exists():
        pytest.skip("needs the office recordings")
    rows = pd.read_csv(path).sample(frac=1, random_state=0)
    X = rows.drop(columns=["label", "part", "sequence", "time"], errors="ignore")
    fusion = cs.BayesFusion().fit(X[:8000], rows["label"][:8000])
    assert fusion.suspect(fusion.infer(X[8000:])).notnull().mean() <= 0.05


@pytest.mark.parametrize("seed", range(12))
def test_the_fusion_is_never_clearly_worse_than_its_best_source(seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(8000) < rng.choice([0.01, 0.1, 0.5])).astype(int)
    shared, X = rng.normal(size=8000), pd.DataFrame()
    for name in "abcd"[: rng.integers(2, 5)]:
        redundancy = rng.choice([0, 0.7, 1])
        signal = (
            rng.choice([0.3, 1.5, 4]) * y + redundancy * shared + np.sqrt(1 - redundancy**2) * rng.normal(size=8000)
        )
        X[name] = np.where(
            rng.random(8000) < rng.choice([0, 0.3]), np.nan, signal * 10 ** rng.uniform(-3, 3) + rng.normal(0, 100)
        )

    def loss(columns):
        return log_loss(y[3000:], cs.BayesFusion().fit(X[columns][:3000], y[:3000]).predict_proba(X[columns][3000:]))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "On held-out rows the fusion does no better")
        assert loss(list(X)) < 1.1 * min(loss([name]) for name in X) + 0.004
