import numpy as np
import pandas as pd
import pytest
import xarray as xr
from networks import declare
from numpy.testing import assert_allclose
from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork, NaiveBayes

import consilience as cs

TABLES = {"rain": ([], [0.2, 0.8]), "road": (["rain"], [[0.9, 0.1], [0.3, 0.7]])}
STATES = {"rain": ["yes", "no"], "road": ["wet", "dry"]}
RAIN_IF_WET = 0.18 / 0.42


@pytest.fixture
def graph():
    return cs.compile(declare(TABLES, STATES))


@pytest.mark.parametrize(
    "evidence",
    [
        {"road": ["wet", None]},
        {"road": ["wet", np.nan]},
        {"road": [[2, 0], None]},
        {"road": np.array([[1, 0], [np.nan, np.nan]])},
        {"road": pd.DataFrame({"dry": [0, np.nan], "wet": [1, np.nan]})},
        {"road": xr.DataArray([[0, 1], [1, 1]], {"state": ["dry", "wet"]}, ("sample", "state"))},
        {"road": pd.Series(["wet"], [0]), "rain": pd.Series([None, None], [1, 0])},
        pd.DataFrame({"road": pd.Categorical(["wet", None])}),
        pd.DataFrame({"road": pd.array(["wet", pd.NA], dtype="string")}),
    ],
)
def test_every_form_of_evidence_means_the_same(graph, evidence):
    assert_allclose(graph.infer(evidence)["rain"].sel(rain_state="yes"), [RAIN_IF_WET, 0.2])


def test_a_bare_state_is_one_row_and_an_index_is_kept(graph):
    assert graph.infer({"road": "wet"})["rain"][0, 0] == pytest.approx(RAIN_IF_WET)
    assert graph.infer(pd.DataFrame({"road": ["wet", "dry"]}, ["mon", "tue"]))["sample"].values.tolist() == [
        "mon",
        "tue",
    ]
    assert graph.infer({"road": []})["rain"].shape == (0, 2)


def test_exponents_follow_the_index(graph):
    out = graph.infer({"road": pd.Series(["wet", "wet"], ["a", "b"])}, nu={"road": pd.Series([0, 1], ["b", "a"])})
    assert_allclose(out["rain"][:, 0], [RAIN_IF_WET, 0.2])


@pytest.mark.parametrize(
    ("evidence", "options", "message"),
    [
        ({"raod": ["wet"]}, {}, "'raod'.*Did you mean 'road'"),
        ({"road": ["wet", "icy"]}, {}, "Node 'road' has 'icy' in row 1.*'wet', 'dry'"),
        ({"road": [[1, 1], [1, -1]]}, {}, "Node 'road' has -1 in row 1"),
        ({"road": [[1, np.nan]]}, {}, "Node 'road'.*row 0.*whole row NaN"),
        ({"road": [[1, 1, 1]]}, {}, "Node 'road' has likelihoods in 3 columns"),
        ({"road": ["wet"], "rain": ["no", "no"]}, {}, "'rain' has 2 rows, but 'road' has 1"),
        ({"road": ["wet"]}, {"nu": {"rain": 0.5}}, "'rain', which is not a leaf"),
        ({"road": ["wet"]}, {"nu": {"road": -1}}, "exponent of 'road' is -1"),
        ({"road": ["wet", "dry"]}, {"nu": {"road": [1, np.nan]}}, "exponent of 'road' has nan in row 1"),
        ({"road": ["wet", "dry"]}, {"nu": {"road": [1]}}, "exponent of 'road' has 1 rows"),
        ({"road": ["wet"]}, {"targets": ["snow"]}, "'snow', which is not a node"),
        ({"road": ["wet"]}, {"smoothing": 1}, "smoothing is 1"),
        ({"road": ["wet"]}, {"normalise": True}, "'rest' or 'all'"),
    ],
)
def test_bad_evidence_is_named(graph, evidence, options, message):
    with pytest.raises(ValueError, match=message):
        graph.infer(evidence, **options)


def test_bad_networks_are_named():
    with pytest.raises(ValueError, match="Node 'a' has no table"):
        cs.compile(DiscreteBayesianNetwork([("a", "b")]))
    with pytest.raises(ValueError, match="table of node 'a' is invalid"):
        cs.compile(declare({"a": ([], [0.5, 0.6])}))
    with pytest.raises(TypeError, match="LinearGaussianBayesianNetwork"):
        cs.compile(LinearGaussianBayesianNetwork([("a", "b")]))
    model = declare(TABLES, STATES)
    model.get_cpds("road").state_names["rain"] = ["no", "yes"]
    with pytest.raises(ValueError, match="node 'road' gives 'rain' the states 'no', 'yes'"):
        cs.compile(model)


def test_rounded_tables_are_renormalised():
    assert_allclose(cs.compile(declare({"a": ([], [0.333] * 3)})).infer({})["a"][0], 1 / 3)


def test_the_naive_bayes_class_of_pgmpy_compiles():
    model = NaiveBayes(feature_vars=["road"], dependent_var="rain")
    model.add_cpds(*declare(TABLES, STATES).get_cpds())
    assert cs.cross_check(cs.compile(model), {"road": ["wet"]})["max_error"] < 1e-12


def test_the_graph_is_a_snapshot():
    model = declare(TABLES, STATES)
    graph = cs.compile(model)
    model.get_cpds("rain").values[:] = [0.9, 0.1]
    graph.to_pgmpy().get_cpds("rain").values[:] = [0.9, 0.1]
    assert_allclose(graph.infer({})["rain"][0], [0.2, 0.8])
    assert cs.cross_check(graph, {"road": ["wet"]})["max_error"] < 1e-12


def test_an_unknown_state_is_missing_on_request():
    graph = cs.compile(declare({"c": ([], [0.5, 0.5]), "s": (["c"], [[0.9, 0.1], [0.4, 0.6]])}, {"s": ["on", "off"]}))
    given, gaps = {"s": ["on", "n/a", None, "n/a"]}, {"s": ["on", None, None, None]}
    with pytest.raises(ValueError, match="unknown='missing'"):
        graph.infer(given)
    with pytest.raises(ValueError, match="unknown is 'skip'"):
        graph.infer(given, unknown="skip")
    notice = r"'s' has unknown states \('n/a'\) in 2 rows \(first: 1\)"
    for ask in (graph.infer, graph.forward):
        with pytest.warns(UserWarning, match=notice):
            assert ask(given, unknown="missing").identical(ask(gaps))
    with pytest.warns(UserWarning, match=notice):
        assert graph.fit(given, unknown="missing").infer({})["s"][0, 0] == 1


def test_a_tuple_that_names_a_node_is_one_target():
    graph = cs.compile(declare({("rain", day): ([], [0.2, 0.8]) for day in range(2)}))
    assert list(graph.infer({}, ("rain", 1))) == [("rain", 1), "log_likelihood"]
