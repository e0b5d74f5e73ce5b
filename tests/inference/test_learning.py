import numpy as np
import pandas as pd
import pytest
from networks import declare, enumerate_joint, random_evidence, random_tables
from numpy.testing import assert_allclose

import consilience as cs


def table_of(graph, node):
    return np.moveaxis(graph.to_pgmpy().get_cpds(node).values, 0, -1)


@pytest.mark.parametrize(
    ("rule", "column"),
    [
        ("ml", [0.821768, 0.275930]),
        ("kl", [0.799098, 0.297105]),
        ("vit", [0.985367, 0.028841]),
        ("var", [0.732558, 0.424242]),
    ],
)
def test_one_worked_step_of_each_rule(rule, column):
    graph = cs.compile(declare({"x": ([], [0.5, 0.5]), "y": (["x"], [[0.6, 0.4], [0.3, 0.7]])}))
    data = {"x": [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]], "y": [[0.7, 0.3], [0.1, 0.9], [1, 0]]}
    assert_allclose(table_of(graph.fit(data, rule, max_epochs=1, delta=0.01), "y")[:, 0], column, atol=1e-6)


@pytest.mark.parametrize("rule", ["ml", "kl", "vit", "var"])
def test_with_hard_data_every_rule_counts_and_skips_gaps(rule):
    tables = {"a": ([], [0.5, 0.5]), "b": ([], [0.5, 0.5]), "c": (["a", "b"], np.full((2, 2, 3), 1 / 3))}
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"a": rng.integers(2, size=60), "b": rng.integers(2, size=60), "c": rng.choice([0, 1, 2, np.nan], 60)}
    )
    graph = cs.compile(declare(tables)).fit(data, rule, delta=0, pseudo_count=0.5)
    counts = pd.crosstab([data["a"], data["b"]], data["c"]).to_numpy().reshape(2, 2, 3) + 0.5
    assert_allclose(table_of(graph, "c"), counts / counts.sum(axis=-1, keepdims=True))
    assert graph.converged_
    assert len(graph.log_likelihoods_) == 3


@pytest.mark.parametrize("seed", range(12))
def test_ml_with_one_inner_cycle_is_em_and_never_lowers_the_likelihood(seed, both_paths):
    rng = np.random.default_rng(seed)
    tables = random_tables(rng, most_parents=1 + seed % 3)
    data, weights = random_evidence(rng, tables, rows=15)[0], rng.random(15)
    graph, order = cs.compile(declare(tables)).fit(data, max_epochs=1, sample_weight=weights), list(tables)
    joints = [enumerate_joint(tables, data, {}, row) for row in range(15)]
    assert graph.log_likelihoods_[0] == pytest.approx(weights @ np.log([joint.sum() for joint in joints]))
    for node, (parents, old) in tables.items():
        is_leaf = all(node not in others for others, _ in tables.values())
        heard = [not is_leaf or (node in data and not np.isnan(data[node][row]).all()) for row in range(15)]
        total = sum(w * h * joint / joint.sum() for w, h, joint in zip(weights, heard, joints, strict=True))
        counts = np.einsum(total, list(range(len(order))), [order.index(name) for name in [*parents, node]])
        assert_allclose(table_of(graph, node), counts / counts.sum(axis=-1, keepdims=True) if counts.any() else old)
    assert (np.diff(graph.fit(data, max_epochs=15).log_likelihoods_) > -1e-10).all()
    assert cs.cross_check(graph, {name: values[:2] for name, values in data.items()})["max_error"] < 1e-10


def latent_case():
    rng = np.random.default_rng(0)
    hidden = rng.random(3000) < 0.3
    data = {f"s{i}": (hidden ^ (rng.random(3000) < 0.1)).astype(int) for i in range(4)}
    return declare({"h": ([], [0.5, 0.5])} | {name: (["h"], np.full((2, 2), 0.5)) for name in data}), data


@pytest.mark.parametrize("options", [{}, {"inner_cycles": 3}, {"start": "random"}])
def test_a_latent_cause_is_found_from_a_symmetric_start(options):
    model, data = latent_case()
    graph = cs.compile(model).fit(data, **options)
    assert_allclose(np.sort(table_of(graph, "h")), [0.3, 0.7], atol=0.03)
    assert_allclose(np.sort(table_of(graph, "s0")), [[0.1, 0.9]] * 2, atol=0.03)
    assert_allclose(model.get_cpds("h").values, 0.5)


def test_inner_cycles_repeat_the_rule_on_the_same_messages():
    table = np.array([[0.6, 0.4], [0.3, 0.7]])
    f, b = np.random.default_rng(0).dirichlet([1, 1], (2, 20))
    graph = cs.compile(declare({"x": ([], [0.5, 0.5]), "y": (["x"], table)}))
    for _ in range(3):
        table = table * (f.T @ (b / ((f @ table) * b).sum(axis=1, keepdims=True)))
        table /= table.sum(axis=1, keepdims=True)
    assert_allclose(table_of(graph.fit({"x": f, "y": b}, inner_cycles=3, max_epochs=1), "y"), table)


def test_what_cannot_be_learned_is_refused_and_changes_nothing():
    half = [0.5, 0.5]
    loop = cs.compile(declare({"a": ([], half), "b": (["a"], np.eye(2)), "c": (["a", "b"], np.full((2, 2, 2), 0.5))}))
    with pytest.raises(ValueError, match="has loops"):
        loop.fit({"a": [0]}, "kl")
    with pytest.raises(ValueError, match=r"Row 1 has probability zero.*start='uniform'"):
        loop.fit({"a": [0, 0], "b": [0, 1]})
    assert_allclose(table_of(loop, "a"), half)
    assert_allclose(table_of(loop.fit({"a": [0, 0], "b": [0, 1]}, start="uniform"), "b"), 0.5)
    shared = {"a": ([], half), "b": ([], half)} | {name: (["a", "b"], np.full((2, 2, 2), 0.5)) for name in "cd"}
    assert not cs.compile(declare(shared)).network.has_loops
