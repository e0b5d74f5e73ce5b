"""Every form of X gives the same answer, and bad input gets an error that names the source, the row and the mend."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from samples import TREES, forest, four_kinds
from sklearn.exceptions import NotFittedError

import consilience as cs

X, y = forest(missing=0.2)


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion(four_kinds()).fit(X, y)


def as_dataset(X):
    variables = {name: (("sample", f"{name}_field")[: values.ndim], values.to_numpy()) for name, values in X.items()}
    return xr.Dataset(variables, {"camera_field": TREES})


FORMS = {
    "arrays": lambda X: {name: values.to_numpy() for name, values in X.items()},
    "lists": lambda X: {name: values.to_numpy().tolist() for name, values in X.items()},
    "table": cs.table,
    "table of arrays": lambda X: cs.table({name: values.to_numpy() for name, values in X.items()}),
    "nullable table": lambda X: cs.table(X).convert_dtypes(),
    "two header rows": lambda X: pd.concat({n: v if v.ndim == 2 else v.to_frame("") for n, v in X.items()}, axis=1),
    "dataset": as_dataset,
    "masked": lambda X: X | {"height": np.ma.array(X["height"].fillna(-99), mask=X["height"].isna())},
    "categorical": lambda X: X | {"ranger": X["ranger"].astype("category")},
    "one column": lambda X: X | {"height": X["height"].to_frame("metres")},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_answer(fusion, form):
    expected = fusion.predict_proba(X)
    assert_allclose(fusion.predict_proba(form(X)), expected, atol=1e-12)
    assert_allclose(cs.BayesFusion().fit(form(X), y).predict_proba(X), expected, atol=1e-5)


def test_columns_are_matched_by_name(fusion):
    table = cs.table(X)
    assert_allclose(fusion.predict_proba(table[table.columns[::-1]]), fusion.predict_proba(X), atol=1e-12)


def test_rows_are_matched_by_index_and_absent_ones_are_missing(fusion, small_chunks):
    long, _ = forest(2000, missing=0.2)
    ragged = {name: values.dropna().sample(frac=1, random_state=i) for i, (name, values) in enumerate(long.items())}
    result = fusion.infer(ragged)
    xr.testing.assert_allclose(result, fusion.infer(long).sel(sample=result["sample"]))


def test_labels_are_matched_by_index(fusion):
    shuffled = pd.Series(y).sample(frac=1, random_state=0)
    assert_allclose(cs.BayesFusion(four_kinds()).fit(X, shuffled).predict_proba(X), fusion.predict_proba(X))
    assert fusion.score(X, shuffled) == fusion.score(X, y)


def test_an_absent_source_is_missing(fusion):
    absent = fusion.predict_proba({"camera": X["camera"]})
    assert_allclose(
        fusion.predict_proba(X | {"ranger": [None] * 300, "height": None, "margin": [np.nan] * 300}), absent
    )


def test_a_source_never_heard_in_fit_changes_nothing():
    for name in four_kinds():
        rest = {other: values for other, values in X.items() if other != name}
        with pytest.warns(UserWarning, match=f"Nothing can be learned of '{name}'"):
            fusion = cs.BayesFusion.naive(four_kinds()).fit(rest, y)
        assert_allclose(fusion.predict_proba(rest), cs.BayesFusion.naive().fit(rest, y).predict_proba(rest))


def test_a_declared_name_may_hold_dots():
    table = pd.DataFrame({"tree.height": X["height"], "tree.ranger": X["ranger"]})
    fusion = cs.BayesFusion({"tree.height": cs.Measurement(), "tree.ranger": cs.Category()}).fit(table, y)
    assert fusion.infer(table)["present"].sum() == table.count().sum()


def test_an_array_has_one_source_a_column():
    array = np.column_stack([X["ranger"], X["height"]])
    fusion = cs.BayesFusion({"ranger": cs.Category(), "height": cs.Measurement()}).fit(array, y)
    assert_allclose(fusion.predict_proba(array), fusion.predict_proba({"height": X["height"], "ranger": X["ranger"]}))


@pytest.mark.parametrize("labels", [[10, 2, 33], [True, False, True], [1.0, 0.0, 2.0], ["b", "a", "None"]])
def test_labels_keep_their_type(labels):
    truth = np.array(labels)[np.searchsorted(TREES, y)]
    fusion = cs.BayesFusion().fit({"height": X["height"]}, truth)
    assert_array_equal(fusion.classes_, np.unique(truth), strict=True)
    assert fusion.infer({"height": [20.0]})["decision"].dtype == truth.dtype


def test_no_rows_give_no_answers(fusion):
    assert fusion.infer(cs.table(X).iloc[:0])["probability"].shape == (0, 3)


def changed(name, value, row=7):
    values = X[name].astype(object if isinstance(value, str) else float)
    values.iloc[row] = value
    return X | {name: values}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (X | {"height": np.zeros(5)}, "'height' has 5 rows, but 'camera' has 300. Write NaN"),
        (changed("camera", [-0.1, 0.6, 0.5]), "'camera' has -0.1 in row 7.*kind='logit'"),
        (changed("camera", [np.inf, 0, 0]), "'camera' has inf in row 7.*Clip"),
        (changed("camera", [20, 30, 50]), "'camera' has 20.0 in row 7.*percentages"),
        (changed("height", np.inf), "'height' has inf in row 7.*Write NaN"),
        (changed("height", "tall"), "'height' has 'tall' in row 7.*number"),
        (changed("margin", [0, -np.inf, 0]), "'margin' has -inf in row 7"),
        (X | {"height": X["height"].rename({8: 7})}, "'height' has the duplicate index 7.*reset_index"),
        (cs.table(X).rename({8: 7}), "'camera'.*duplicate index 7.*reset_index"),
        (X | {"heigth": X["height"]}, "'heigth', which is not a source.*Did you mean 'height'"),
        (cs.table(X).rename(columns={"camera.oak": "camera.Oak"}), "'camera' has scores for 'Oak'"),
        (X | {"camera": np.full((300, 2), 0.5)}, "'camera' has 2 columns without names, but 3"),
        (X | {"camera": np.full(300, 0.5)}, "'camera' has one value a row.*positive="),
        (X | {"height": np.zeros((300, 2))}, "'height' has 2 columns"),
        (X | {"margin": [[1, 2, 3]] * 299 + [[1, 2]]}, "'margin' has 2 values in row 299"),
        (X | {"ranger": X["ranger"][::-1], "height": np.zeros(300)}, "'height' is a plain array.*index"),
        (pd.concat([X["height"].rename("height")] * 2, axis=1), "more than one column for 'height'"),
        ({}, "no source"),
    ],
)
def test_bad_input_is_named_in_fit_and_after(fusion, bad, message):
    with pytest.raises(ValueError, match=message):
        fusion.predict_proba(bad)
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion(four_kinds()).fit(bad, y)


def test_scores_with_a_gap_are_missing_with_a_warning(fusion):
    with pytest.warns(UserWarning, match=r"'camera' lacks some of its scores in 1 row \(first: 7\)"):
        answer = fusion.predict_proba(changed("camera", [0.5, 0.5, np.nan]))
    assert_allclose(answer, fusion.predict_proba(changed("camera", np.nan)))


def test_columns_may_not_change_after_fit(fusion):
    with pytest.raises(ValueError, match=r"'margin' differs from fit in the columns 'teeth'"):
        fusion.predict(X | {"margin": X["margin"].drop(columns="teeth")})
    with pytest.raises(ValueError, match=r"'camera' has scores for 'elm', 'oak', but had"):
        fusion.predict(X | {"camera": X["camera"].drop(columns="ash")})


def test_the_first_bad_row_of_a_long_batch_is_named(fusion, small_chunks):
    height = pd.Series(20.0, [f"tree {i}" for i in range(9000)])
    height.iloc[[4321, 8000]] = np.inf
    with pytest.raises(ValueError, match="row 'tree 4321'"):
        fusion.predict({"height": height})


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["oak"] * 300, {}, "one class only"),
        (np.linspace(0, 1, 300), {}, "row 1.*continuous"),
        (y[:-1], {}, "y has 299 rows"),
        (pd.Series(y, np.arange(300) + 5), {}, "y has no entry for row 0"),
        (["a", 1] * 150, {}, "mixes labels"),
        (y, {"sample_weight": -np.ones(300)}, "'sample_weight' has -1.0 in row 0"),
        (y, {"groups": np.zeros(300)}, "one group only"),
    ],
)
def test_bad_labels_are_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion(four_kinds()).fit(X, labels, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": {"camera": cs.Scores}}, "'camera' is declared as"),
        ({"nu": {"camra": 1}}, "Did you mean 'camera'"),
        ({"nu": -1}, "nu is -1"),
        ({"fault_rate": {"height": 2}}, "fault_rate is 2 for source 'height'"),
        ({"prior": {"oak": 1}}, "no share for 'ash', 'elm'"),
        ({"height__levels": 0}, "'height' has levels=0"),
        ({"height__smoothing": 2}, "'height'.*smoothing"),
        ({"camera__kind": "odds"}, "'camera' has kind='odds'"),
        ({"margin__estimator": "forest"}, "'margin' has the estimator 'forest'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion(four_kinds()).set_params(**settings).fit(X, y)


@pytest.mark.parametrize("method", ["predict", "predict_proba", "infer", "top", "impute", "context", "evidence"])
def test_use_before_fit_says_to_fit(method):
    with pytest.raises(NotFittedError, match="Call fit"):
        getattr(cs.BayesFusion(), method)(X)


def test_a_failed_fit_leaves_the_model_whole():
    fusion = cs.BayesFusion(four_kinds()).fit(X, y)
    before = fusion.predict_proba(X)
    with pytest.raises(ValueError, match="nu is -1"):
        fusion.set_params(nu=-1).fit(*forest(seed=1))
    assert_array_equal(fusion.predict_proba(X), before)
