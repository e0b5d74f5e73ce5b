"""Dask's conversion of objects to text changes no answer."""

from datetime import date

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import consilience as cs
from consilience.experiments import infer_lazily

rng = np.random.default_rng(0)
y = rng.integers(2, size=150)


def column(no, yes):
    """A vote that is mostly right, and sometimes missing."""
    codes = np.where(rng.random(len(y)) < 0.8, y, rng.integers(3, size=len(y)))
    return pd.Series(np.array([no, yes, None], dtype=object)[codes], dtype=object)


ENCODING = cs.Features(make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()))


@pytest.mark.filterwarnings("ignore:Source 's' has")
@pytest.mark.parametrize(
    ("source", "columns"),
    [
        (cs.Category(), {"s": column(False, True)}),
        (cs.Category(), {"s": column("False", "True")}),
        (cs.Category(), {"s": column(3, "007")}),
        (cs.Category(), {"s": column(date(2020, 1, 1), 2.5)}),
        (cs.Measurement(), {"s": column(False, True)}),
        (cs.Answer(), {"s.answer": column(False, True), "s.confidence": column(0.25, 0.75)}),
        (ENCODING, {"s.flag": column(False, True), "s.code": column("1", "2")}),
    ],
)
def test_a_column_of_objects_is_read_as_without_dask(source, columns):
    X = pd.DataFrame(columns)
    fusion = cs.BayesFusion.naive({"s": source}).fit(X, y)
    lazy = infer_lazily(fusion, dd.from_pandas(X, npartitions=3)).compute()
    assert_allclose(lazy.filter(like="probability."), fusion.predict_proba(X))
    assert (lazy["decision"] == y).mean() > 0.7


def test_values_that_look_alike_as_text_are_refused():
    X = pd.DataFrame({"s": column(1, "1")})
    with pytest.raises(ValueError, match=r"'s' as text.*convert-string"):
        infer_lazily(cs.BayesFusion.naive({"s": cs.Category()}).fit(X, y), dd.from_pandas(X, npartitions=3))


def test_a_crowd_is_refused_with_the_cause():
    answers = pd.concat(pd.DataFrame({"item": range(len(y)), "rater": name, "answer": y}) for name in "abc")
    fusion = cs.BayesFusion().fit(answers, pd.Series(y))
    with pytest.raises(ValueError, match="is a Crowd, whose answers on one item may lie in several"):
        infer_lazily(fusion, dd.from_pandas(answers, npartitions=3))
