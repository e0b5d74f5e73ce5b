"""Standard networks, the memory budget, and how a graph shows itself."""

import tracemalloc
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pgmpy
import pytest
from matplotlib.figure import Figure
from networks import declare, random_tables
from numpy.testing import assert_allclose
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader

import consilience as cs
from consilience.inference.elimination import eliminate
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port

NAMES = "alarm asia cancer child earthquake hailfinder hepar2 insurance sachs survey win95pts"


@pytest.mark.parametrize("name", NAMES.split())
def test_every_marginal_of_a_standard_network_agrees_with_pgmpy(name, shared_data):
    model, rng = BIFReader(shared_data("networks") / f"{name}.bif").get_model(), np.random.default_rng(0)
    graph, evidence = cs.compile(model), {}
    # States drawn one by one from the posterior so far are always possible together.
    for node in rng.permutation(sorted(model))[: min(len(model) // 2 + 1, 14)].tolist():
        posterior = graph.infer(evidence or {node: [None, None]}, node)[node]
        if len(evidence) % 3:
            evidence[node] = [
                rng.choice(model.states[node], p=p) if rng.random() < 0.7 else None for p in posterior.values
            ]
        else:
            evidence[node] = rng.random(posterior.shape)
    check = cs.cross_check(graph, evidence)
    assert check["checked"].all()
    assert check["max_error"] < 1e-9


def all_pairs(roots):
    tables = {f"r{i}": ([], np.full(10, 0.1)) for i in range(roots)}
    return declare(tables | {a + b: ([a, b], np.full((10, 10, 2), 0.5)) for a, b in combinations(tables, 2)})


def test_a_network_that_is_too_wide_is_refused_with_its_total_and_a_budget_that_works():
    with pytest.raises(ValueError, match=r"1,111,111,111,110 states in all, or 8,888.89 GB.*268,435,456.*'r0', 'r1'"):
        cs.compile(all_pairs(12))
    with pytest.raises(ValueError, match=r"over 10\^15 states"):
        cs.compile(all_pairs(30))
    with pytest.raises(ValueError, match="max_states=11_110 "):
        cs.compile(all_pairs(4), max_states=11_109)
    assert_allclose(cs.compile(all_pairs(4), max_states=11_110).infer({}, "r0")["r0"], 0.1)


def test_a_grid_is_swept_from_corner_to_corner():
    side = 14
    above = {
        (r, c): [f"{a},{b}" for a, b in [(r - 1, c), (r, c - 1)] if min(a, b) >= 0] for r, c in np.ndindex(side, side)
    }
    grid = declare({f"{r},{c}": (parents, np.full([2] * (len(parents) + 1), 0.5)) for (r, c), parents in above.items()})
    # Row by row, each clique has one row and one node more.
    assert_allclose(cs.compile(grid, max_states=side**2 * 2 ** (side + 1)).infer({}, "3,3")["3,3"], 0.5)


@pytest.fixture(scope="module", params=["water", "barley"])
def large(request):
    path = Path(pgmpy.__file__).parent / "utils" / "example_models" / f"{request.param}.bif.gz"
    if not path.exists():
        pytest.skip("this pgmpy ships no example networks")
    return cs.read_network(path)


def test_a_large_network_agrees_with_pgmpy_in_little_memory(large, both_paths):
    graph, rng = cs.compile(large), np.random.default_rng(0)
    rows = large.simulate(2, seed=0, show_progress=False).astype(object)
    names = rng.permutation(sorted(large)).tolist()
    rows.loc[0, names[:6]] = None
    graph.infer(rows[names[:12]])
    tracemalloc.start()
    out = graph.infer(rows[names[:12]])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 250e6
    for row, name in product(range(2), names[-3:]):
        given = rows.loc[row, names[:12]].dropna().to_dict()
        expected = VariableElimination(large).query([name], given, elimination_order="MinWeight", show_progress=False)
        assert_allclose(out[name][row], expected.values, atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_the_search_finds_a_valid_order_no_worse_than_its_first(seed, monkeypatch):
    network = cs.compile(declare(random_tables(np.random.default_rng(seed), nodes=40, most_parents=3))).network
    first = eliminate(network, range(40))
    monkeypatch.setattr("consilience.inference.elimination._STATES_OF_A_TRY", 0)
    best = eliminate(network, range(40))
    assert best.states == sum(map(network.size, best.cliques)) <= first.states
    assert sorted(best.order) == sorted(set(range(40)) - network.leaves)
    for scope in [*network.parents, *(clique[:-1] for clique in best.cliques)]:
        assert not scope or set(scope) <= set(best.cliques[min(map(best.order.index, scope))])


def test_a_budget_that_the_first_order_misses_is_met_by_another(large, monkeypatch):
    monkeypatch.setattr("consilience.inference.elimination._STATES_OF_A_TRY", np.inf)
    network = cs.compile(large).network
    first = eliminate(network, range(len(large))).states
    assert eliminate(network, range(len(large)), max_states=first - 1).states < first


def chain(length):
    links = {f"n{i}": ([f"n{i - 1}"], [[0.9, 0.1], [0.2, 0.8]]) for i in range(1, length)}
    return cs.compile(declare({"n0": ([], [0.5, 0.5])} | links))


def test_nodes_that_a_query_does_not_need_cost_nothing():
    costs = [Program(chain(length).network, (Port(2),), (Output("posterior", 0),)).cost for length in (5, 50)]
    assert costs[0] == costs[1]


def test_a_graph_prints_its_size_and_draws_its_blocks():
    graph = chain(4)
    assert "4 nodes, 3 edges, no loops, 14 table entries; 3 cliques of 10 states, at most 4 in one" in repr(graph)
    blocks = Counter(text.get_gid() for text in graph.draw(Figure().subplots()).texts)
    assert blocks == {"source": 1, "SISO": 3, "diverter": 3, "open end": 4}
