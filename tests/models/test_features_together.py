"""Every question, put to every kind of model, is answered consistently with its predictions or is refused clearly."""

from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from exported import inputs_of, opened
from numpy.testing import assert_allclose, assert_array_equal
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from recordings import lasting
from samples import judges, long_form, only

import consilience as cs

ROWS = 400
# These cases have missing labels on purpose, for which `prevalence` gives no bounds.
pytestmark = pytest.mark.filterwarnings("ignore:.*no bounds")


class Case(NamedTuple):
    """A fitted model, new rows with their truth, and the options with which it predicts them."""

    model: Any
    X: pd.DataFrame
    y: np.ndarray
    options: dict = {}  # noqa: RUF012 (a default of a named tuple)


def sensors(seed, drift=0.0, y=None):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=ROWS) if y is None else y
    X = pd.DataFrame({name: rng.normal(3.0 * y + drift) for name in ("light", "sound", "heat")})
    X["guess"] = np.where(rng.random(ROWS) < 0.7, y, rng.integers(3, size=ROWS))
    return X.mask(rng.random(X.shape) < 0.03), y


def declared():
    network = DiscreteBayesianNetwork([("label", "size"), ("size", "light"), ("label", "sound")])
    states = {"size": ["small", "large"], "label": [0, 1, 2]}
    network.add_cpds(TabularCPD("size", 2, [[0.9, 0.5, 0.1], [0.1, 0.5, 0.9]], ["label"], [3], state_names=states))
    return Case(cs.BayesFusion(structure=network).fit(*sensors(0)), *sensors(1))


def partly_labelled(model):
    X, y = judges(2 * ROWS, 6, 0.4, shared=0.6)
    return Case(model.fit(X[:ROWS], only(y[:ROWS], slice(40))), X[ROWS:].reset_index(drop=True), y[ROWS:])


def adapted():
    fusion = cs.BayesFusion().fit(*sensors(0)).adapt(sensors(2, drift=1.5)[0])
    assert fusion.shift_ == "sources"
    return Case(fusion, *sensors(1, drift=1.5))


def over_time():
    options = {"sequences": np.arange(ROWS) // 100}
    earlier, later = (sensors(seed, y=lasting(ROWS, np.random.default_rng(seed), stay=0.9)) for seed in (0, 1))
    return Case(cs.BayesFusion().fit(*earlier, **options), *later, options)


def crowd():
    X, y = judges(ROWS, 6, 0.4, shared=0.6)
    table = cs.table({"crowd": long_form(X)})
    return Case(cs.BayesFusion({"crowd": cs.Crowd()}).fit(table, only(y, slice(100))), table, y)


def numeric():
    rng = np.random.default_rng(0)
    y = rng.normal(20, 5, 2 * ROWS)
    X = pd.DataFrame({name: rng.normal(y + offset) for offset, name in enumerate(("light", "sound", "heat"))})
    return Case(cs.NumberFusion().fit(X[:ROWS], y[:ROWS]), X[ROWS:].reset_index(drop=True), y[ROWS:])


KINDS = {
    "declared": declared,
    "partly labelled": lambda: partly_labelled(cs.BayesFusion()),
    "partly labelled network": lambda: partly_labelled(cs.BayesFusion(structure=[("judge0", "judge1")])),
    "partly labelled belief": lambda: partly_labelled(cs.BeliefFusion(rule="dempster_contour")),
    "adapted": adapted,
    "over time": over_time,
    "crowd": crowd,
    "numeric": numeric,
}
QUESTIONS = {}


@cache
def case_of(kind):
    return KINDS[kind]()


def asks(method=None):
    """Register a question, with the method that a model must have to be asked it."""
    return lambda question: QUESTIONS.setdefault(question.__name__, (method, question))[1]


def answers(model, X, **options):
    return getattr(model, "predict_proba", model.predict)(X, **options)


@asks()
def score(model, X, y, options, folder):
    assert model.score(X, y, **options) > 0.78


@asks()
def infer(model, X, y, options, folder):
    result = model.infer(X, **options)
    assert_array_equal(result.get("decision", result.get("estimate")), model.predict(X, **options))
    assert set(model.suspect(result).values.tolist()) <= {None, *result["source"].values.tolist()}


@asks()
def summary(model, X, y, options, folder):
    assert (model.summary()["rows"] > 0).all()


@asks()
def save(model, X, y, options, folder):
    cs.save(model, folder / "model.nc")
    assert_array_equal(answers(cs.load(folder / "model.nc"), X, **options), answers(model, X, **options))


@asks()
def cross_check(model, X, y, options, folder):
    first = {name: values[:4] for name, values in options.items()}
    assert cs.cross_check(model, X[:4], **first)["max_error"] < 1e-8


@asks()
def export(model, X, y, options, folder):
    cs.export(model, folder / "model.onnx")
    session, about = opened(folder / "model.onnx")
    inputs = inputs_of(about, X[:1])
    if options:
        inputs |= {"state": np.zeros((1, about["state_size"]), np.float32), "elapsed": np.float32([[np.nan]])}
    expected = answers(model, X[:1], **({"sequences": 0} if options else {}))
    found = session.run(["probability" if expected.ndim == 2 else "estimate"], inputs)[0]
    assert_allclose(found.reshape(expected.shape), expected, atol=1e-3)


@asks("predict_proba")
def decide(model, X, y, options, folder):
    assert_array_equal(cs.decide(model.infer(X, **options))["decision"], model.predict(X, **options))


@asks("top")
def top(model, X, y, options, folder):
    assert_allclose(model.top(X, 1)["probability"][:, 0], model.predict_proba(X).max(axis=1))


@asks("marginals")
def marginals(model, X, y, options, folder):
    assert_allclose(model.marginals(X)["size"].sum("size_state"), 1)


@asks("source_probabilities")
def source_probabilities(model, X, y, options, folder):
    assert_array_equal(model.source_probabilities(X).sum("label").round(6), model.infer(X)["present"])


@asks("to_label")
def shift(model, X, y, options, folder):
    assert not model.summary(X)["failing"].any()


@asks("raters")
def raters(model, X, y, options, folder):
    assert (model.raters()["accuracy"] > 0.6).all()


@asks("prevalence")
def prevalence(model, X, y, options, folder):
    sampled = only(y, np.random.default_rng(0).permutation(ROWS)[:100])
    lower, _, upper = model.prevalence(X, sampled, level=0.99).sel(label=1).values
    assert lower < np.mean(y == 1) < upper


@asks("predict_set")
def predict_set(model, X, y, options, folder):
    assert model.predict_set(X, 0.9).values[np.arange(ROWS), y].mean() > 0.8


@asks("plan")
def plan(model, X, y, options, folder):
    result = model.plan(dict.fromkeys(model.sources_, 1), budget=2).run(X)
    assert result["spent"].mean() < 2.3
    assert np.mean(result["decision"] == y) > 0.65


@asks("to_label")
def to_label(model, X, y, options, folder):
    assert len(set(model.to_label(X, 5))) == 5


@asks("adapt")
def adapt(model, X, y, options, folder):
    assert model.adapt(X, only(y, slice(10))).score(X, y, **options) > model.score(X, y, **options) - 0.03


@asks("partial_fit")
def partial_fit(model, X, y, options, folder):
    updated = deepcopy(model).partial_fit(X, y, **options)
    assert updated.score(X, y, **options) > model.score(X, y, **options) - 0.03


@asks("impute")
def impute(model, X, y, options, folder):
    name = next(iter(model.sources_))
    assert_allclose(model.impute(X)[name].sum(f"{name}_state"), 1)
    assert_allclose(model.context(1)[name].sum(), 1)


@asks("to_pgmpy")
def to_pgmpy(model, X, y, options, folder):
    evidence, nu = model.evidence(X)
    assert_allclose(cs.compile(model.to_pgmpy()).infer(evidence, nu=nu)["label"], model.predict_proba(X), atol=1e-9)


@asks("to_torch")
def to_torch(model, X, y, options, folder):
    module = model.to_torch()
    assert_allclose(module(module.inputs(X)).exp(), model.predict_proba(X), atol=1e-9)


@asks("posterior")
def posterior(model, X, y, options, folder):
    draws = model.posterior(X[:100], y[:100], draws=20)
    median = model.intervals(draws, X[:50])["probability"].sel(bound="median")
    assert np.abs(median.transpose("sample", "label").values - model.predict_proba(X[:50])).mean() < 0.06


@asks("stream")
def stream(model, X, y, options, folder):
    result = model.stream().infer(X[:20])
    assert_allclose(result["probability"], model.predict_proba(X[:20], sequences=0, look_ahead=False))


@asks("quantiles")
def quantiles(model, X, y, options, folder):
    lower, upper = model.quantiles(X, [0.05, 0.95]).values.T
    assert 0.85 < np.mean((lower < y) & (y < upper)) < 0.97


#: The questions that a kind of model has no method for.
NOT_OFFERED = dict.fromkeys(KINDS, frozenset({"quantiles"})) | {
    "partly labelled belief": {"quantiles", "impute", "to_pgmpy", "to_torch", "posterior", "stream"},
    "numeric": set(QUESTIONS) - {"score", "infer", "summary", "save", "cross_check", "export", "quantiles"},
}
#: The questions that it refuses, with the advice that the message must give.
REFUSED = {
    **{(kind, "marginals"): "Give it a structure" for kind in KINDS if kind != "declared"},
    **{(kind, "stream"): r"Call fit\(X, y, sequences" for kind in KINDS if kind != "over time"},
    **{("crowd", name): "is a Crowd.*Call fit" for name in ("adapt", "partial_fit", "to_label")},
    ("crowd", "export"): "Give each rater a column",
    ("partly labelled belief", "cross_check"): "takes a BayesFusion",
    **{("adapted", name): r"partial_fit" for name in ("plan", "predict_set")},
}


@pytest.mark.parametrize("name", QUESTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_question_is_answered_or_refused_clearly(kind, name, tmp_path, monkeypatch):
    case, (method, question) = case_of(kind), QUESTIONS[name]
    if name in NOT_OFFERED[kind]:
        assert not hasattr(case.model, method)
    elif (kind, name) in REFUSED:
        with pytest.raises((TypeError, ValueError), match=REFUSED[kind, name]):
            question(*case, tmp_path)
    else:
        if name == "posterior":
            # The fit starts at the model that predicts, and other tests check that it converges.
            monkeypatch.setattr("consilience.models.bridges.sampling._SVI_STEPS", 30)
        question(*case, tmp_path)
