"""The compiled graph against full enumeration, hand arithmetic and the laws of inference."""

import numpy as np
import pytest
import xarray as xr
from networks import declare, enumerate_joint, random_evidence, random_tables
from numpy.testing import assert_allclose
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy

import consilience as cs
from consilience.inference.clique_tree import Clique, Diverter, Terminal, build_tree
from consilience.inference.network import Network
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output, Port


@pytest.fixture(autouse=True, params=["logarithms", "probabilities"])
def every_way_to_run(request, both_paths, monkeypatch):
    monkeypatch.setattr("consilience.inference.program._LARGE_STEP", -1 if request.param == "probabilities" else 1e99)


STAR = {
    "c": ([], [0.5, 0.5]),
    "s0": (["c"], [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]),
    "s1": (["c"], [[0.9, 0.1], [0.4, 0.6]]),
    "s2": (["c"], [[0.5, 0.5], [0.2, 0.8]]),
}
SEEN = {"s0": [0], "s1": [1], "s2": [1]}


@pytest.fixture
def star():
    return cs.compile(declare(STAR))


def test_worked_posterior_and_its_measures(star):
    out = star.infer(SEEN)
    posterior = out["c"].values[0]
    assert out["c"].dims == ("sample", "c_state")
    assert posterior[0] == pytest.approx(0.421687, abs=1e-6)
    assert np.exp(out["log_likelihood"].item()) == pytest.approx(0.0415)
    assert entropy(posterior) == pytest.approx(0.680831, abs=1e-6)
    assert jensenshannon(posterior, [0, 1]) ** 2 == pytest.approx(0.174657, abs=1e-6)


def test_worked_forward_messages(star):
    out = star.forward(SEEN)
    assert_allclose(out["s0"][0], [0.156604, 0.290566, 0.552830], atol=1e-6)
    assert_allclose([out["s1"][0, 0], out["s2"][0, 0]], [0.806977, 0.361538], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        ({"s1": [None]}, {}, 0.813953),
        ({}, {"nu": {"s1": 0}}, 0.813953),
        ({"s0": [[0.6, 0.3, 0.1]]}, {}, 0.195531),
        ({}, {"nu": {"s1": 0.5}}, 0.641074),
        ({}, {"nu": {"s1": 0.5}, "normalise": "rest"}, 0.720915),
        ({}, {"nu": {"s0": 2.5, "s1": 1, "s2": 2.5}, "normalise": "all"}, 0.720915),
    ],
)
def test_worked_variations(star, change, options, expected):
    assert star.infer(SEEN | change, "c", **options)["c"][0, 0] == pytest.approx(expected, abs=1e-6)


def test_context_of_a_class_is_the_row_of_each_table(star):
    assert_allclose(star.infer({"c": [0, 1]})["s0"], STAR["s0"][1])


def test_smoothing_is_soft_evidence(star):
    soft = {"s0": [[0.9, 0.05, 0.05]], "s1": [[0.1, 0.9]], "s2": [[0.1, 0.9]], "c": [[0.9, 0.1]]}
    smoothed = star.infer(SEEN | {"c": [0]}, nu={"s1": 0.5}, smoothing=0.1)
    for name, expected in star.infer(soft, nu={"s1": 0.5}).items():
        assert_allclose(smoothed[name], expected, atol=1e-14)


@pytest.mark.filterwarnings("ignore:The evidence has probability zero")
@pytest.mark.parametrize("seed", range(60))
def test_random_networks_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    shape = {"nodes": 4, "most_states": 16} if seed % 5 == 0 else {"nodes": 7}
    tables = random_tables(rng, most_parents=1 + seed % 3, zeros=0.3 * (seed % 2), **shape)
    evidence, nu = random_evidence(rng, tables, rows=6)
    graph = cs.compile(declare(tables))
    targets = list(tables) if seed % 4 else list(rng.choice(list(tables), 2, replace=False))
    posterior, forward = graph.infer(evidence, targets, nu), graph.forward(evidence, targets, nu)
    for row in range(6):
        assert_allclose(np.exp(posterior["log_likelihood"][row]), enumerate_joint(tables, evidence, {}, row).sum())
        for node in targets:
            for out, exception in [(posterior, "untempered"), (forward, "ignoring")]:
                joint = enumerate_joint(tables, evidence, nu, row, **{exception: node})
                joint = joint if joint.any() else enumerate_joint(tables, {}, {}, row)
                marginal = np.einsum(joint, list(range(joint.ndim)), [list(tables).index(node)])
                assert_allclose(out[node][row], marginal / marginal.sum(), atol=1e-12)


@pytest.mark.parametrize("most_states", [4, 20])
def test_a_batch_equals_its_rows(most_states, small_chunks):
    rng = np.random.default_rng(most_states)
    tables = random_tables(rng, most_states=most_states)
    evidence, nu = random_evidence(rng, tables, rows=1500)
    graph = cs.compile(declare(tables))
    batch = graph.infer(evidence, nu=nu)
    for row in [0, 31, 32, 255, 256, 777, 1499]:
        one = {name: values[[row]] for name, values in evidence.items()}
        single = graph.infer(one, nu={name: value[row] if np.ndim(value) else value for name, value in nu.items()})
        for name in single:
            assert_allclose(batch[name][row], single[name][0], atol=1e-13)


@pytest.mark.filterwarnings("ignore:The evidence has probability zero")
@pytest.mark.parametrize("seed", range(30))
def test_cutting_out_nodes_that_are_always_observed_changes_nothing(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    tables = random_tables(rng, nodes=8, most_parents=3, zeros=0.1 * (seed % 3 == 0))
    evidence, nu = random_evidence(rng, tables, rows=5)
    evidence |= {node: rng.integers(tables[node][1].shape[-1], size=5) for node in rng.choice(list(tables), 4).tolist()}
    graph, query = (
        cs.compile(declare(tables)),
        (evidence, rng.choice(list(tables), 2 + seed % 4).tolist(), nu if seed % 2 else None),
    )
    expected = graph.infer(*query), graph.forward(*query)
    monkeypatch.setattr("consilience.inference.query._ROWS_WORTH_SLICING", 0)
    xr.testing.assert_allclose(graph.infer(*query), expected[0], rtol=0, atol=1e-12)
    xr.testing.assert_allclose(graph.forward(*query), expected[1], rtol=0, atol=1e-12)


def test_two_thousand_sources_neither_underflow_nor_saturate():
    sources = {f"s{i}": (["c"], [[0.9, 0.1], [0.1, 0.9]]) for i in range(2001)}
    graph = cs.compile(declare({"c": ([], [0.5, 0.5])} | sources))
    evidence = {name: [int(i >= 1000)] for i, name in enumerate(sources)}
    out = graph.infer(evidence, "c")
    assert_allclose(out["c"][0], [0.1, 0.9], atol=1e-10)
    assert out["log_likelihood"].item() == pytest.approx(1000 * np.log(0.09) + np.log(0.5))
    assert_allclose(graph.forward(evidence, "s2000")["s2000"][0], [0.5, 0.5], atol=1e-10)


def test_a_long_chain_keeps_what_its_far_end_says():
    copies = {f"n{i}": ([f"n{i - 1}"], np.eye(2)) for i in range(1, 1500)}
    graph = cs.compile(declare({"n0": ([], [0.5, 0.5])} | copies))
    evidence = {f"n{i}": [[0.9, 0.1] if i < 750 else [0.1, 0.9]] for i in range(1, 1500)}
    assert_allclose(graph.infer(evidence, "n0")["n0"][0], [0.1, 0.9], atol=1e-10)


def test_impossible_evidence_flags_its_own_row_and_nu_zero_lifts_the_veto():
    graph = cs.compile(declare({"c": ([], [0.3, 0.7]), "a": (["c"], np.eye(2)), "b": (["c"], np.eye(2))}))
    evidence = {"a": [0, 0], "b": [0, 1]}
    with pytest.warns(UserWarning, match=r"probability zero in 1 row \(first: 1\)"):
        out = graph.infer(evidence)
    assert_allclose(out["c"], [[1, 0], [0.3, 0.7]])
    assert_allclose(out["log_likelihood"], [np.log(0.3), -np.inf])
    assert_allclose(graph.infer(evidence, "c", nu={"b": 0})["c"], [[1, 0], [1, 0]])
    assert_allclose(graph.forward(evidence, "b")["b"], [[1, 0], [1, 0]])
    assert_allclose(graph.infer(evidence, "c", smoothing=1e-5)["c"][1], [0.3, 0.7])


def test_a_loop_is_exact():
    wet = np.array([[0, 0.9], [0.9, 0.99]])
    tables = {
        "cloudy": ([], [0.5, 0.5]),
        "sprinkler": (["cloudy"], [[0.5, 0.5], [0.9, 0.1]]),
        "rain": (["cloudy"], [[0.8, 0.2], [0.2, 0.8]]),
        "wet": (["sprinkler", "rain"], np.stack([1 - wet, wet], axis=-1)),
    }
    assert cs.compile(declare(tables)).infer({})["wet"][0, 1] == pytest.approx(0.6471)


def test_a_wide_query_needs_no_joint_table():
    table = np.random.default_rng(0).dirichlet(np.ones(5), size=5)
    graph = cs.compile(declare({"c": ([], np.full(5, 0.2))} | {f"s{i}": (["c"], table) for i in range(20)}))
    assert_allclose(graph.infer({})["s19"][0], table.mean(axis=0))


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_compiles_to_its_reduced_normal_form(seed):
    network = cs.compile(declare(random_tables(np.random.default_rng(seed), nodes=12))).network
    blocks = list(build_tree(network, range(12)).children)
    for block in blocks:
        blocks.extend(getattr(block, "children", []))
    inner = sorted(set(range(12)) - network.leaves)
    cliques = [block for block in blocks if isinstance(block, Clique)]
    assert sorted(block.scope for block in blocks if isinstance(block, Diverter)) == [(node,) for node in inner]
    assert sorted((c.tables, c.scope) for c in cliques) == [([node], network.family(node)) for node in inner]
    assert sum(isinstance(block, Terminal) for block in blocks) == 12


def test_a_program_takes_leaf_tables_that_are_not_normalised():
    prior, hard, soft = np.array([0.3, 0.7]), np.array([[2.0, 0.0, 0.4], [0.5, 3.0, 0.4]]), np.array([[1, 2.0], [4, 0]])
    network = Network(("c", "h", "s"), ((0, 1), (0, 1, 2), (0, 1)), ((), (0,), (0,)), (prior, hard, soft))
    program = Program(network, (Port(1), Port(2, soft=True)), (Output("posterior", 0), Output("log_normaliser")))
    observed = Observations(np.array([[0, -1], [0, -1]], np.int32), np.array([[0.2, 0.8], [np.nan, np.nan]]))
    program.run(observed, np.array([[0.5], [2.0]]), out := np.empty((2, 3)))
    joint = prior * hard[:, 0] ** 0.5 * (soft @ [0.2, 0.8]) ** 2
    assert_allclose(out, [[*joint / joint.sum(), np.log(joint.sum())], [*prior, 0]], atol=1e-14)
