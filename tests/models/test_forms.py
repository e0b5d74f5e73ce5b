"""Tables of any make, single records, and estimators that want their columns as they came."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import torch
from numpy.testing import assert_allclose
from samples import TREES, forest
from scipy.sparse import csr_array
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import consilience as cs

(X, y), (X_new, y_new) = forest(), forest(200, seed=1)
table = cs.table(forest(20, seed=2, missing=0.2)[0])


@pytest.fixture(scope="module")
def fusion():
    return cs.BayesFusion().fit(X, y)


@pytest.mark.parametrize("make", [pl.from_pandas, lambda rows: pl.from_pandas(rows).lazy(), pa.Table.from_pandas])
def test_a_table_of_any_make_is_read_by_name(fusion, make):
    expected = fusion.predict_proba(table)
    assert_allclose(fusion.predict_proba(make(table.iloc[:, ::-1])), expected)
    assert_allclose(
        fusion.predict_proba({"camera": make(X["camera"].iloc[:, ::-1])}), fusion.predict_proba({"camera": X["camera"]})
    )
    assert_allclose(cs.BayesFusion().fit(make(cs.table(X)), pl.Series(y)).predict_proba(table), expected)


def test_records_are_read(fusion):
    records, expected = table.to_dict("records"), fusion.predict_proba(table)
    assert_allclose(fusion.predict_proba(records), expected)
    assert_allclose(fusion.predict_proba(records[3]), expected[3:4])
    assert_allclose(fusion.predict_proba(table.iloc[3]), expected[3:4])
    nested = [{"camera": {"oak": 0.8, "elm": 0.1, "ash": 0.1}, "margin": [0, 0, 1], "height": 27}, {"camera": None}]
    expected = fusion.predict_proba(
        {"camera": [[0.1, 0.1, 0.8], None], "margin": [[0, 0, 1], None], "height": [27, None]}
    )
    assert_allclose(fusion.predict_proba(nested), expected)


@pytest.mark.parametrize(
    "make",
    [lambda v: torch.tensor(v, requires_grad=True), lambda v: torch.tensor(v).bfloat16(), lambda v: v.astype(">f8")],
)
def test_tensors_and_big_endian_arrays_are_read(fusion, make):
    rows = {"camera": np.array([[0.25, 0.25, 0.5]]), "height": np.array([24.0])}
    assert_allclose(
        fusion.predict_proba({name: make(values) for name, values in rows.items()}), fusion.predict_proba(rows)
    )


def test_scores_that_are_all_zero_are_missing(fusion):
    with pytest.warns(UserWarning, match="'camera' rules out every class in 1 row"):
        result = fusion.infer({"camera": [[0, 0, 0], [0, 0, 1]]})
    assert result["present"][:, 0].values.tolist() == [False, True]


def words(rows):
    return pd.Series([f"a tall {name} by the road" for name in rows["ranger"]])


def mixed(rows):
    return rows["margin"].assign(seen=pd.Categorical(rows["ranger"]), note=words(rows))


def gaps(rows):
    return rows["margin"].mask(np.eye(len(rows["margin"]), 3, dtype=bool))


by_type = make_column_transformer((OneHotEncoder(), ["seen"]), (TfidfVectorizer(), "note"), remainder="passthrough")


@pytest.mark.parametrize(
    ("estimator", "read"),
    [
        (make_pipeline(TfidfVectorizer(), LogisticRegression()), words),
        (make_pipeline(by_type, LogisticRegression()), mixed),
        (make_pipeline(SimpleImputer(add_indicator=True), LogisticRegression()), gaps),
        (LogisticRegression(), lambda rows: csr_array(rows["margin"])),
        (None, lambda rows: csr_array(rows["margin"])),
        (SVC(decision_function_shape="ovo"), lambda rows: rows["margin"]),
    ],
)
def test_an_estimator_gets_its_columns_as_they_came(estimator, read, tmp_path):
    fusion = cs.BayesFusion({"s": cs.Features(estimator)}).fit({"s": read(X)}, y)
    assert fusion.score({"s": read(X_new)}, y_new) > 0.55
    cs.save(fusion, tmp_path / "model.nc")
    loaded = cs.load(
        tmp_path / "model.nc", trusted=["numpy.dtype", "sklearn.compose._column_transformer._RemainderColsList"]
    )
    assert_allclose(loaded.predict_proba({"s": read(X_new)}), fusion.predict_proba({"s": read(X_new)}))
    assert loaded.partial_fit({"s": read(X_new)}, y_new).score({"s": read(X_new)}, y_new) > 0.55


def test_weights_reach_a_pipeline_under_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        steps = (
            StandardScaler().set_fit_request(sample_weight=False),
            LogisticRegression().set_fit_request(sample_weight=True),
        )
        fusion = cs.BayesFusion({"s": cs.Features(make_pipeline(*steps))})
        fusion.fit({"s": X["margin"]}, y, sample_weight=np.where(y == "oak", 20, 1))
    assert fusion.sources_["s"].estimator_[-1].intercept_[2] > 1


@pytest.mark.parametrize(
    "wrap", [FrozenEstimator, lambda model: make_pipeline(FunctionTransformer(), FrozenEstimator(model))]
)
def test_a_frozen_model_is_used_as_it_is(wrap):
    def fitted(model, labels=y):
        return cs.BayesFusion({"s": cs.Features(wrap(model))}).fit({"s": X["margin"]}, labels)

    model = LogisticRegression().fit(X_new["margin"], y_new)
    assert_allclose(fitted(model).source_probabilities({"s": X["margin"]})[:, 0], model.predict_proba(X["margin"]))
    with pytest.warns(UserWarning, match="right on every training row"):
        fitted(KNeighborsClassifier(1).fit(X["margin"], y))
    with pytest.raises(ValueError, match=r"a model of the classes 'ash'.*Spell them alike"):
        fitted(model, np.searchsorted(TREES, y))
