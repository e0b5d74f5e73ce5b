import numpy as np
import pytest
from networks import declare, random_evidence, random_tables

import consilience as cs


@pytest.mark.filterwarnings("ignore:The evidence has probability zero")
@pytest.mark.parametrize("seed", range(24))
def test_random_models_agree_with_pgmpy(seed):
    rng = np.random.default_rng(seed)
    tables = random_tables(rng, most_parents=1 + seed % 2, zeros=0.3 * (seed % 4 > 1))
    evidence, nu = random_evidence(rng, tables, rows=4)
    options = {"normalise": [None, "rest", "all"][seed % 3], "smoothing": 0.01 * (seed % 5 == 0)}
    check = cs.cross_check(cs.compile(declare(tables)), evidence, nu, **options)
    assert check["checked"].all()
    assert check["max_error"] < 1e-10


def test_a_corrupted_table_is_caught():
    graph = cs.compile(declare({"c": ([], [0.5, 0.5]), "s": (["c"], [[0.9, 0.1], [0.4, 0.6]])}))
    graph.network.tables[1][0] = [0.899, 0.101]
    check = cs.cross_check(graph, {"s": [1]})
    assert check["max_error"] > 1e-4
    assert check["posterior_error"].sel(node="c") > 1e-4


def test_a_table_corrupted_to_allow_the_impossible_is_caught():
    graph = cs.compile(declare({"c": ([], [0.5, 0.5]), "s": (["c"], [[1, 0], [1, 0]])}))
    graph.network.tables[1][0] = [0.5, 0.5]
    assert cs.cross_check(graph, {"s": [1]})["max_error"] == np.inf


def test_rows_beyond_pgmpy_are_not_called_checked():
    rare = {f"s{i}": (["c"], [[1e-100, 1], [2e-100, 1]]) for i in range(4)}
    graph = cs.compile(declare({"c": ([], [0.5, 0.5])} | rare))
    with pytest.warns(UserWarning, match="too improbable for pgmpy"):
        check = cs.cross_check(graph, {name: [0, 1] for name in rare})
    assert check["checked"].values.tolist() == [False, True]
    assert check["max_error"] < 1e-10


def test_pgmpys_torch_backend_gives_the_same_check():
    pytest.importorskip("torch")
    from pgmpy import config

    config.set_backend("torch")
    try:
        graph = cs.compile(declare({"c": ([], [0.5, 0.5]), "s": (["c"], [[0.9, 0.1], [0.4, 0.6]])}))
        assert cs.cross_check(graph, {"s": [1, None]}, {"s": 0.5})["max_error"] < 1e-10
    finally:
        config.set_backend("numpy")
