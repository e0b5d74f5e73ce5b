"""A `BeliefFusion` with the contour rule, and an `Embedding`, give their answers from an exported file."""

import numpy as np
import pytest
from exported import inputs_of, opened
from numpy.testing import assert_allclose
from samples import forest, judges, only, votes

import consilience as cs
from consilience.models.bridges.contour import contour_outputs

pytestmark = pytest.mark.filterwarnings("ignore:.*unlike", "ignore:.*total conflict")


def assert_exports(fusion, table, path, outputs=("probability", "fault")):
    cs.export(fusion, path)
    session, about = opened(path)
    result = fusion.infer(table)
    for name, values in zip(outputs, session.run(list(outputs), inputs_of(about, table)), strict=True):
        assert_allclose(values, result[name], atol=2e-3, err_msg=name)
    return result


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"correction": "contextual_confusion", "construction": "ratio", "prior": "uniform"},
        {"correction": "contextual", "construction": "cumulative"},
        {"correction": "accuracy", "construction": "bayesian", "calibrate": False},
    ],
)
@np.errstate(invalid="ignore", divide="ignore")
def test_the_contour_rule_in_the_array_api_agrees_with_the_engine(settings):
    fusion = cs.BeliefFusion(rule="dempster_contour", **settings).fit(*forest(200, missing=0.1))
    model, table = fusion.model_, cs.table(forest(100, seed=1, missing=0.4)[0])
    result = fusion.infer(table)
    for name, values in contour_outputs(model, model.parameters, model.reports(model.read(table)), {}).items():
        assert_allclose(values, result[name], atol=1e-6)


@np.errstate(invalid="ignore", divide="ignore")
def test_the_contour_rule_in_the_array_api_includes_the_opinion_pool():
    X, y = judges(300, 6, 0.4, shared=0.6)
    fusion = cs.BeliefFusion(rule="dempster_contour").fit(X, only(y, slice(30)))
    model, table = fusion.model_, X[:60].mask(np.random.default_rng(0).random((60, 6)) < 0.6)
    assert "pool" in [term.name for term in model.terms]
    outputs = contour_outputs(model, model.parameters, model.reports(model.read(table)), {})
    assert_allclose(outputs["probability"], fusion.predict_proba(table), atol=1e-6)


def test_the_contour_rule_is_exported_with_a_hierarchy(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=400)
    species, families = np.array(["ash", "elm", "fir", "yew"]), np.array(["leaves", "needles"])
    X = cs.table({"a": species[votes(rng, y, 4, 0.6)], "b": families[votes(rng, y // 2, 2, 0.8)], "c": rng.normal(y)})
    classes = {"leaves": ["ash", "elm"], "needles": ["fir", "yew"]}
    fusion = cs.BeliefFusion(rule="dempster_contour", correction="confusion").fit(X, species[y], classes=classes)
    assert_exports(fusion, X[:100].mask(rng.random((100, 3)) < 0.2), tmp_path / "model.onnx")


def test_embeddings_refuse_unknown_things_in_the_file_too(tmp_path):
    model = cs.BeliefFusion(rule="dempster_contour")
    rng = np.random.default_rng(0)
    y = np.arange(240) % 8
    X = {name: rng.normal(rng.normal(size=(8, 12))[y], 0.5) for name in ("leaf", "bark")}
    X["leaf"][200:210], X["bark"][205:220], X["leaf"][230, 0] = np.nan, np.nan, np.nan
    seen = (y < 6) & (np.arange(240) < 160)
    model.set_params(sources=dict.fromkeys(X, cs.Embedding())).fit({n: v[seen] for n, v in X.items()}, y[seen])
    with pytest.warns(UserWarning, match="lacks some features"):
        result = assert_exports(
            model, cs.table(X)[160:], tmp_path / "model.onnx", ("probability", "known", "recognised")
        )
    assert 0.6 < result["recognised"].mean() < 0.85
