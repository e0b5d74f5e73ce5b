import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pgmpy.base import DAG
from samples import calibrated_scores, votes
from sklearn.base import clone
from sklearn.metrics import log_loss

import consilience as cs

CAMERAS = ["left", "right", "top"]


def foggy(rows, seed):
    """In fog, all three cameras tend to report class 0. A radar and a classifier are not affected."""
    rng = np.random.default_rng(seed)
    y, fog = rng.integers(3, size=rows), rng.random(rows) < 0.4
    X = {name: np.where(fog & (rng.random(rows) < 0.9), 0, votes(rng, y, 3, 0.85)) for name in CAMERAS}
    X = pd.DataFrame(X | {"radar": votes(rng, y, 3, 0.7)}).mask(rng.random((rows, 4)) < 0.1)
    return cs.table(dict(X.items()) | {"scores": calibrated_scores(rng, y, 3, 0.7)}), y


(X, y), (X_new, y_new) = foggy(2000, 0), foggy(3000, 1)
STRUCTURES = {
    "latent": {"structure": DAG([("fog", name) for name in CAMERAS], latents={"fog"})},
    "edges": {"structure": [("left", "right"), ("left", "top"), ("right", "top")]},
    "class named": {
        "structure": [(parent, name) for name in CAMERAS for parent in ("label", "fog")],
        "latent_states": {"fog": 3},
    },
    "tan": {"structure": "tan"},
}


@pytest.fixture(scope="module", params=STRUCTURES)
def fusion(request):
    return clone(cs.BayesFusion(**STRUCTURES[request.param])).fit(X, y)


def test_a_structure_beats_naive_bayes_in_log_loss(fusion):
    naive = cs.BayesFusion.naive().fit(X, y)
    assert log_loss(y_new, fusion.predict_proba(X_new)) < 0.95 * log_loss(y_new, naive.predict_proba(X_new))


def test_it_agrees_with_pgmpy(fusion):
    assert cs.cross_check(fusion, X_new[:6], {"left": 0.5})["max_error"] < 1e-10


def test_impute_and_context_follow_the_dependence(fusion):
    assert fusion.impute({"left": [0, 2], "right": [0, 2], "radar": [2, 2]})["top_value"].values.tolist() == [0, 2]
    assert_allclose(fusion.context(2)["left"], X["left"][y == 2].value_counts(normalize=True).sort_index(), atol=0.04)


def test_fault_and_support_are_given_the_other_sources(fusion):
    result, rows = fusion.infer(X_new[:40], nu=1), X_new[:40].dropna().index
    without = fusion.infer(X_new[:40].drop(columns="top"), nu=1)["probability"].values
    best, second = np.argsort(-result["probability"].values)[rows].T[:2]
    change = np.log(result["probability"].values / without)
    assert_allclose(result["support"].sel(source="top")[rows], change[rows, best] - change[rows, second])
    # The same report is the more likely a fault, the less the other sources lead one to expect it.
    # Only the allowance for new failures keeps the two from being in exact inverse proportion.
    said = X_new["top"][rows].astype(int).to_numpy()
    expected = fusion.impute(X_new[:40], nu=1)["top"].values[rows, said]
    unrelated = pd.Series(result["fault"].sel(source="top")[rows] * expected).groupby(said)
    assert_allclose(unrelated.min(), unrelated.max(), rtol=0.3)
    odd = fusion.infer({"left": [1], "right": [1], "top": [2], "radar": [1]})["fault"]
    assert odd.sel(source=CAMERAS).idxmax("source") == "top"


def test_the_search_finds_the_dependent_sources():
    edges = cs.BayesFusion(structure="tan").fit(X, y).to_pgmpy().edges()
    assert sum(a in CAMERAS and b in CAMERAS for a, b in edges) == 2


def test_an_edge_lets_sources_say_together_what_neither_says_alone():
    a, b = np.random.default_rng(0).integers(2, size=(2, 400))
    fusion = cs.BayesFusion(structure=[("a", "b")]).fit({"a": a, "b": b}, a ^ b)
    assert fusion.partial_fit({"a": a, "b": b}, a ^ b).score({"a": a, "b": b}, a ^ b) == 1
    assert fusion.predict_set({"a": a}).all()
    assert (fusion.predict_set({"a": a, "b": b}).sum("label") == 1).all()


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        ([("left", "rihgt")], "'rihgt'.*Did you mean 'right'"),
        ([("left", "right"), ("right", "left")], "cycle through"),
        ("tree", "list of .parent, child. pairs"),
    ],
)
def test_a_bad_structure_is_named(structure, message):
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion(structure=structure).fit(X[:100], y[:100])
