"""The network that a user declares in pgmpy is the model."""

import numpy as np
import pandas as pd
import pytest
from exported import inputs_of, opened
from networks import declare
from numpy.testing import assert_allclose
from pgmpy.factors.discrete import TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork
from samples import TREES, calibrated_scores, crowd_answers, forest, independent, votes
from sklearn.base import clone
from sklearn.metrics import log_loss

import consilience as cs


def random_network(rng):
    """Any node may be the class, or a source. States have names, which are not in sorted order."""
    names = list(rng.permutation(["label", *"abcdef"[: rng.integers(3, 7)]]))
    states = {name: [f"{name}{state}" for state in rng.permutation(rng.integers(2, 5))] for name in map(str, names)}
    network, rows = DiscreteBayesianNetwork(), {}
    network.add_nodes_from(states)
    for at, name in enumerate(states):
        parents = [str(parent) for parent in rng.permutation(names[:at])[: rng.integers(at > 0, 3)]]
        network.add_edges_from((parent, name) for parent in parents)
        sizes = [len(states[parent]) for parent in parents]
        table = rng.dirichlet(np.ones(len(states[name])), int(np.prod(sizes))).T
        own = {node: states[node] for node in (name, *parents)}
        network.add_cpds(TabularCPD(name, len(states[name]), table, parents or None, sizes or None, own))
        rows[name] = rng.choice(states[name], 12)
    others = [name for name in states if name != "label"]
    X = pd.DataFrame(rows, dtype=object)[others[:: rng.integers(1, 3)][-3:]]
    return network, X.mask(rng.random(X.shape) < 0.25), rows["label"]


@pytest.mark.parametrize("seed", range(25))
def test_with_every_table_declared_the_naive_fusion_is_pgmpys_inference(seed, tmp_path):
    network, X, y = random_network(np.random.default_rng(seed))
    fusion = cs.BayesFusion.naive(structure=network).fit(X[:6], y[:6] if seed % 3 else None)
    cs.save(fusion, tmp_path / "model.nc")
    fusion, hidden = cs.load(tmp_path / "model.nc"), set(network) - {"label", *X}
    ours = dict(fusion.marginals(X).items()) if hidden else {}
    assert ours.keys() == hidden
    for row, probability in enumerate(fusion.predict_proba(X)):
        evidence = X.iloc[row].dropna().to_dict()
        theirs = VariableElimination(network).query(["label", *hidden], evidence, joint=False, show_progress=False)
        assert_allclose(probability, theirs["label"].values, atol=1e-9)
        for node in hidden:
            assert_allclose(ours[node][row], theirs[node].values, atol=1e-9)
    back = fusion.to_pgmpy()
    assert set(network.edges()) <= set(back.edges())
    assert all(back.get_cpds(cpd.variable) == cpd for cpd in network.get_cpds())
    assert cs.cross_check(fusion, X[:2])["max_error"] < 1e-10


def foggy(rows, seed, scores=True):
    """In fog, two cameras mostly report on some other row. Return X, y, the fog and the true posterior."""
    rng = np.random.default_rng(seed)
    y, fog = rng.integers(3, size=rows), rng.random(rows) < 0.3
    X, shown = {"radar": calibrated_scores(rng, y, 3, 1.0)}, []
    for name in ("left", "right"):
        seen = np.where(rng.random(rows) < np.where(fog, 0.8, 0.03), rng.integers(3, size=rows), y)
        X[name] = calibrated_scores(rng, seen, 3, 2.5) if scores else seen
        shown.append(X[name] if scores else np.eye(3)[seen])
    ways = [
        share * np.prod((1 - rate) * np.array(shown) + rate / 3, axis=0) for share, rate in [(0.7, 0.03), (0.3, 0.8)]
    ]
    truth = X["radar"] * sum(ways)
    return X, y, fog, truth / truth.sum(axis=1, keepdims=True)


FOG = [("label", "left"), ("label", "right"), ("fog", "left"), ("fog", "right")]


@pytest.mark.parametrize("scores", [True, False])
def test_a_latent_cause_of_unreliability_is_recovered(scores):
    (X, y, _, _), (new, truth, fog, best) = foggy(5000, 0, scores), foggy(10_000, 1, scores)
    fusion = cs.BayesFusion(structure=DiscreteBayesianNetwork(FOG)).fit(X, y)
    loss = log_loss(truth, fusion.predict_proba(new))
    assert loss < min(1.05 * log_loss(truth, best), log_loss(truth, cs.BayesFusion().fit(X, y).predict_proba(new)))
    network = fusion.to_pgmpy()
    right = np.einsum("kkw->w", network.get_cpds("left").values) / 3
    assert_allclose(np.sort(right), [1 - 0.8 * 2 / 3, 1 - 0.03 * 2 / 3], atol=0.07)
    assert network.get_cpds("fog").values[right.argmin()] == pytest.approx(0.3, abs=0.07)
    assert np.corrcoef(fusion.marginals(new)["fog"][:, right.argmin()], fog)[0, 1] > 0.4


def test_observed_weather_makes_a_camera_less_reliable():
    (X, y, fog, _), rows = foggy(2000, 0), {"left": [[0.99, 0.005, 0.005]] * 2, "fog": [False, True]}
    fusion = cs.BayesFusion(structure=FOG).fit(X | {"fog": fog}, y)
    result = fusion.infer(rows)
    assert result["probability"][0, 0] > 0.9 > 0.6 > result["probability"][1, 0]
    assert result["support"].sel(source="left")[0] > 3 * result["support"].sel(source="left")[1]


@pytest.mark.parametrize(
    "edges",
    [[("noise", "s0"), ("noise", "s1")], [("label", "copy"), ("copy", "s0")], [("vote", "height"), ("vote", "s2")]],
)
def test_a_structure_that_adds_nothing_costs_little(edges):
    def rows(count, seed):
        (X, y), rng = independent(count, strength=1.0, seed=seed), np.random.default_rng(seed + 5)
        return X | {"vote": votes(rng, y, 3, 0.6), "height": rng.normal(0.7 * y)}, y

    (X, y), test = rows(2000, 0), rows(20_000, 1)
    fusion = cs.BayesFusion(structure=DiscreteBayesianNetwork(edges)).fit(X, y)
    assert fusion.score(*test) > cs.BayesFusion().fit(X, y).score(*test) - 0.003


SOIL = np.array([[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]])


def woods(rows, seed):
    """The soil goes with the tree. A classifier, some features and a number are about the soil."""
    (X, y), rng = forest(rows, seed), np.random.default_rng(seed + 7)
    soil = (rng.random(rows) < SOIL[np.searchsorted(TREES, y), 1]).astype(int)
    X["probe"] = pd.DataFrame(calibrated_scores(rng, soil, 2, 2), columns=["wet", "dry"]).mask(X["height"] > 29)
    X["moss"] = pd.DataFrame(rng.normal(soil[:, None], size=(rows, 2)), columns=["depth", "cover"])
    X["damp"] = pd.Series(rng.normal(soil))
    return cs.table(X), y


def wood_network():
    edges = [("region", "label"), ("label", "soil"), *(("soil", name) for name in ("probe", "moss", "damp"))]
    network = DiscreteBayesianNetwork(
        [*edges, *((parent, n) for parent in ("fog", "label") for n in ("camera", "ranger"))]
    )
    names = {"soil": ["wet", "dry"], "label": list(TREES)}
    network.add_cpds(TabularCPD("soil", 2, SOIL.T, ["label"], [3], names))
    return network


@pytest.fixture(scope="module")
def mixed():
    return cs.BayesFusion(structure=wood_network()).fit(*woods(500, 0))


NEW, TRUTH = woods(400, 1)
GAPPY = NEW[:30].mask(np.random.default_rng(0).random(30)[:, None] < 0.3 * NEW.columns.str.match("camera|damp"))


def test_known_and_learned_tables_mix(mixed):
    network = mixed.to_pgmpy()
    assert set(network.edges()) >= set(wood_network().edges())
    assert_allclose(network.get_cpds("soil").get_values(), SOIL.T)
    assert list(mixed.marginals(NEW)) == [
        node for node in mixed.model_.network.names if node in ("region", "soil", "fog")
    ]
    assert mixed.score(NEW, TRUTH) > 0.85
    sure = mixed.marginals({"probe": pd.DataFrame({"wet": [0.999], "dry": [0.001]})})
    assert cs.decide(sure["soil"])["decision"].item() == "wet"
    assert_allclose(mixed.predict_proba({"height": [None]})[0], mixed.prior_)
    assert "P(probe | soil)" in [text.get_text() for text in mixed.graph_.draw().texts]


@pytest.mark.parametrize("nu", [None, {"probe": 0.3, "ranger": 0}])
def test_it_passes_the_check_and_its_network_gives_its_answers(mixed, nu, both_paths):
    assert cs.cross_check(mixed, GAPPY[:4], nu)["max_error"] < 1e-10
    assert cs.cross_check(mixed, GAPPY[:2].filter(like="probe"))["max_error"] < 1e-10
    evidence, exponents = mixed.evidence(GAPPY, nu)
    found = cs.compile(mixed.to_pgmpy()).infer(evidence, nu=exponents)["label"]
    assert_allclose(found, mixed.infer(GAPPY, nu)["probability"], atol=1e-12)


def test_it_runs_in_torch_and_onnx(mixed, tmp_path):
    result, module = mixed.infer(GAPPY), mixed.to_torch()
    assert_allclose(module(module.inputs(GAPPY)).exp(), result["probability"], atol=1e-9)
    cs.export(mixed, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    for name, found in zip(("probability", "fault"), session.run(None, inputs_of(about, GAPPY)), strict=True):
        assert_allclose(found, result[name], atol=2e-3)


def test_it_answers_every_other_question(mixed, tmp_path):
    assert (mixed.summary(NEW)["gain"].sel(source=["camera", "height"]) > 0).all()
    assert mixed.predict_set(NEW, 0.9).sel(label=TRUTH).values.diagonal().mean() > 0.85
    plan = mixed.plan(dict.fromkeys(mixed.sources_, 1), budget=3)
    assert (plan.run(NEW)["decision"] == TRUTH).mean() > 0.75
    assert set(mixed.impute(GAPPY)["probe_value"].values) == {"wet", "dry"}
    assert mixed.context("ash")["probe"].sel(probe_state="wet") > 0.8
    cs.save(mixed, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    assert_allclose(loaded.predict_proba(GAPPY), mixed.predict_proba(GAPPY))
    updated = loaded.partial_fit(NEW.assign(ranger=NEW["ranger"].mask(NEW.index < 5, "yew")), TRUTH)
    assert_allclose(updated.to_pgmpy().get_cpds("soil").get_values(), SOIL.T)
    assert clone(updated).fit(NEW, np.where(NEW.index < 100, TRUTH, None)).score(NEW, TRUTH) > 0.8


def test_it_has_a_posterior(mixed, monkeypatch):
    monkeypatch.setattr("consilience.models.bridges.sampling._SVI_STEPS", 12)
    monkeypatch.setattr("consilience.models.bridges.sampling._HMC_WARMUP", 2)
    posterior = mixed.posterior(NEW[:60], TRUTH[:60], draws=5)
    assert "soil_table" not in posterior
    bounds = mixed.intervals(posterior, GAPPY)["probability"]
    assert abs(bounds.sel(bound="median") - mixed.predict_proba(GAPPY)).mean() < 0.1


def test_a_classifier_counts_the_prior_of_its_node_once():
    tables = {"label": ([], [0.9, 0.1]), "kind": (["label"], [[0.8, 0.2], [0.3, 0.7]])}
    network = declare(tables)
    network.add_edge("kind", "scores")
    X, y = {"scores": np.tile([0.75, 0.25], (10, 1))}, np.arange(10) == 0
    fusion = cs.BayesFusion.naive(structure=network).fit(X, y.astype(int))
    assert_allclose(fusion.predict_proba(X)[0], [0.9, 0.1])
    assert_allclose(fusion.predict_proba({"scores": [[0, 1]]})[0], np.array([0.18, 0.07]) / 0.25)


def test_a_classifier_may_have_a_declared_table_and_children():
    X, y = independent(600)
    network = declare({"label": ([], [1 / 3] * 3), "s0": (["label"], 0.7 * np.eye(3) + 0.1)})
    network.add_edges_from([("label", "s1"), ("s1", "vote"), ("label", "vote")])
    X["vote"] = X["s1"].argmax(axis=1)
    fusion = cs.BayesFusion(structure=network).fit(X, y)
    assert fusion.to_pgmpy().get_cpds("s0") == network.get_cpds("s0")
    assert fusion.score(X, y) > 0.85
    assert cs.cross_check(fusion, cs.table(X)[:2])["max_error"] < 1e-10


def test_a_crowd_may_have_further_parents_and_a_network_runs_over_time():
    answers, y = crowd_answers(200, 6, 3, 2)
    X = {"crowd": answers, "shift": pd.Series(np.arange(200) % 2)}
    assert cs.BayesFusion(structure=[("shift", "crowd")]).fit(X, y).score(X, y) > 0.8
    X, y, _, _ = foggy(300, 0)
    fusion = cs.BayesFusion(structure=DiscreteBayesianNetwork(FOG)).fit(X, y, sequences=np.arange(300) // 50)
    assert cs.cross_check(fusion, cs.table(X)[:4], sequences=0)["max_error"] < 1e-10
    with pytest.raises(ValueError, match="'probe' classifies another node than the class"):
        cs.BayesFusion(structure=wood_network()).fit(NEW, TRUTH, sequences=NEW.index // 50)


def test_what_does_not_fit_the_network_is_refused_with_both_lists():
    network = declare(
        {"label": ([], [0.5, 0.5]), "vote": (["label"], [[0.9, 0.1], [0.2, 0.8]])}, {"vote": ["no", "yes"]}
    )
    for X, y, sources, message in [
        ({"vote": ["no", "maybe"]}, [0, 1], None, "'vote' the states 'no', 'yes', but it has 'maybe', 'no'"),
        ({"vote": ["no", "yes"]}, ["a", "b"], None, "'label' the states 0, 1, but it has 'a', 'b'"),
        ({"vote": [0.1, 0.2, 0.3, 0.4]}, [0, 1] * 2, {"vote": cs.Measurement(4)}, r"'no', 'yes', but it has '\(-inf"),
        ({"vote": pd.DataFrame({"a": [1, 0], "no": [0, 1]})}, [0, 1], None, "'no', 'yes', but it has 'a', 'no'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cs.BayesFusion(sources, structure=network).fit(X, y)
    with pytest.raises(ValueError, match="The class has parents, whose tables settle its prior"):
        cs.BayesFusion(structure=wood_network(), prior="uniform").fit(NEW, TRUTH)
    with pytest.raises(ValueError, match=r"'moss' trains a classifier of 'soil', which needs labels"):
        cs.BayesFusion(structure=DiscreteBayesianNetwork(wood_network().edges())).fit(NEW, TRUTH)
    with pytest.raises(TypeError, match=r"Give it one node, as in result\['label'\]"):
        cs.decide(cs.compile(network).infer({"vote": ["no"]}))
