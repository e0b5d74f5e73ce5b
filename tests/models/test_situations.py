"""Small inputs on which fusion easily goes wrong, with default settings wherever the answer allows."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import forest, independent, votes
from sklearn.ensemble import RandomForestClassifier

import consilience as cs


@pytest.fixture(params=[cs.BayesFusion, cs.BeliefFusion])
def engine(request):
    return request.param


def says(car):
    return pd.DataFrame({"car": car, "bus": 1 - np.array(car)})


def car(result):
    return result["probability"].sel(label="car").values


def test_the_prior_is_counted_once(engine):
    assert_allclose(car(cs.fuse({"a": says([0.8])}, prior={"car": 0.9, "bus": 0.1}, reliability=1)), 0.8)
    fusion = engine().fit(*independent(5000, sources=1, classes=2, prior=[0.9, 0.1]))
    assert fusion.predict_proba({"s0": [[0.8, 0.2]]})[0, 0] == pytest.approx(0.8, abs=0.025)


@pytest.mark.parametrize(("second", "expected"), [(0.7, 0.903), (0.8, 0.941)])
def test_a_second_report_counts(second, expected):
    assert_allclose(car(cs.fuse({"a": says([0.8]), "b": says([second])}, reliability=1)), expected, atol=5e-4)
    fusion = cs.BayesFusion().fit(*independent(5000, sources=2, classes=2, strength=1))
    assert fusion.predict_proba({"s0": [[0.8, 0.2]], "s1": [[second, 1 - second]]})[0, 0] == pytest.approx(
        expected, abs=0.025
    )


@pytest.mark.parametrize("kind", ["scores", "votes"])
def test_copies_count_as_one_however_many_are_present(engine, kind):
    (X, y), (new, _) = (independent(3000, sources=1, strength=1, seed=seed) for seed in (0, 1))
    one, fresh = (v["s0"] if kind == "scores" else v["s0"].argmax(axis=1) for v in (X, new))
    expected = engine().fit({"a": one}, y).predict_proba({"a": fresh})
    fusion = engine().fit(dict.fromkeys("abc", one), y)
    assert_allclose(fusion.predict_proba({"b": fresh}), expected, atol=1e-12)
    for present in ("ab", "abc"):
        assert np.abs(fusion.predict_proba(dict.fromkeys(present, fresh)) - expected).mean() < (
            0.025 if engine is cs.BayesFusion else 0.06
        )


def test_one_gap_does_not_break_the_batch(engine):
    truth = np.array(["car", "bus"] * 500)
    wrong = np.where(truth == "car", "bus", "car")
    X = {"a": np.where(np.arange(1000) % 10 < 2, wrong, truth), "b": np.where(np.arange(1000) % 50 < 10, wrong, truth)}
    result = engine().fit(X, truth).infer({"a": ["car", None], "b": [np.nan, np.nan]})
    assert_allclose(car(result), [0.8, 0.5], atol=0.002)
    assert_array_equal(result["present"], [[True, False], [False, False]])
    assert_array_equal(result["conflict"], 0)


def test_no_row_need_be_complete(engine):
    y = np.arange(100) % 2
    vote = pd.Series(votes(np.random.default_rng(0), y, 2, 0.9))
    fusion = engine().fit({"a": vote[:50], "b": 1 - vote[50:]}, pd.Series(y))
    assert fusion.summary()["rows"].values.tolist() == [50, 50]
    assert (fusion.predict_proba({"a": [1, None, 1], "b": [None, 0, 0]})[:, 1] > 0.75).all()


def test_an_absent_source_is_the_same_as_nan(engine):
    X, y = independent(300)
    fusion, gaps = engine().fit(X, y), np.full((300, 3), np.nan)
    xr.testing.assert_identical(fusion.infer({"s0": X["s0"]}), fusion.infer(X | {"s1": gaps, "s2": gaps}))


def test_an_unseen_value_is_missing(engine):
    fusion = engine().fit({"radar": ["car", "bus", "bus", "bus"] * 5}, ["car", "bus"] * 10)
    with pytest.warns(UserWarning, match="'radar' reported 'van' in 2 rows") as caught:
        assert_allclose(car(fusion.infer({"radar": ["van", "van"]})), 0.5)
    assert len(caught) == 1


def test_columns_are_read_by_name():
    assert_allclose(car(cs.fuse({"a": says([0.9]), "b": pd.DataFrame({"bus": [0.9], "car": [0.1]})})), 0.5)


def test_a_class_that_a_source_does_not_know_is_not_ruled_out(engine):
    X = {"A": pd.DataFrame({"a": [0.1], "b": [0.9]}), "B": pd.DataFrame({"b": [0.02], "c": [0.98]})}
    assert cs.fuse(X)["decision"].item() == "c"
    scores, y = independent(600, sources=2)
    known = {"A": scores["s0"][:, :2], "B": scores["s1"][:, 1:]}
    training = {n: pd.DataFrame(p / p.sum(axis=1, keepdims=True), columns=X[n].columns) for n, p in known.items()}
    assert engine().fit(training, np.array(list("abc"))[y]).predict(X).item() == "c"


def test_one_zero_vetoes_nobody(engine):
    X = {f"s{i}": says([0.99 * (i < 5)])[["bus", "car"]] for i in range(6)}
    scores, y = independent(500, sources=6, classes=2)
    for result in (cs.fuse(X), engine().fit(scores, np.array(["bus", "car"])[y]).infer(X)):
        assert (result["decision"].item(), result["fault"].idxmax("source").item()) == ("car", "s5")


def test_a_flat_contradiction_marks_its_own_row():
    with pytest.warns(UserWarning, match=r"probability zero in 1 row \(first: 0\)"):
        result = cs.fuse({"a": ["car", "car"], "b": ["bus", "car"]}, reliability=1)
    assert_array_equal(result["conflict"], [1, 0])
    assert_array_equal(car(result), [0.5, 1])
    assert not any(result[name].isnull().any() for name in result)


def test_scores_from_the_training_rows_are_noticed(engine):
    X, y = forest()
    memorised = RandomForestClassifier(random_state=0).fit(X["margin"], y).predict_proba(X["margin"])
    with pytest.warns(UserWarning, match="'forest' is right on every training row.*held-out scores"):
        engine().fit({"forest": memorised, "camera": X["camera"]}, y)


def test_labels_keep_their_type_through_storage(engine):
    fusion = engine().fit(*independent(40, classes=2))
    assert_array_equal(pickle.loads(pickle.dumps(fusion)).classes_, np.array([0, 1]), strict=True)


def test_a_query_does_not_change_the_learned_model(engine):
    X, y = independent(200)
    fusion, before = engine().fit(X, y), {name: values.copy() for name, values in X.items()}
    first = fusion.infer(X)
    fusion.predict_set(X), fusion.summary(X), fusion.top(X)
    xr.testing.assert_identical(fusion.infer(X), first)
    assert all(np.array_equal(X[name], before[name]) for name in X)


def test_fuse_takes_votes_beside_scores_and_a_reliability_for_each():
    result = cs.fuse({"a": says([0.8, 0.8]), "b": ["bus", None]}, reliability={"a": 1, "b": 0.6})
    assert_allclose(car(result), [0.5, 0.8])
    assert_allclose(result["fault"], [[0, 0.2 / 0.32], [0, 0]])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ({"a": says([0.8]), "b": ["van"]}, {}, "'b' has 'van' in row 0"),
        ({"a": [0.3, 0.9]}, {}, "'a' has 0.3 in row 0.*two columns"),
        ({"a": ["car"], "b": ["car"]}, {}, "fewer than two classes"),
        ({"a": says([0.8])}, {"reliability": {"aa": 1}}, "Did you mean 'a'"),
        ({"a": says([0.8])}, {"reliability": 80}, "reliability is 80"),
        ({"a": [[0.5, 0.5]], "b": [[0.2, 0.3, 0.5]]}, {}, "'a' has 2 columns"),
    ],
)
def test_fuse_names_bad_input(X, options, message):
    with pytest.raises(ValueError, match=message):
        cs.fuse(X, **options)
