"""Standard networks, the memory budget, and how a graph shows itself."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from matplotlib.figure import Figure
from networks import declare
from pgmpy.readwrite import BIFReader

import consilience as cs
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


def test_a_network_that_is_too_wide_is_refused_with_its_clique():
    roots = {f"r{i}": ([], np.full(10, 0.1)) for i in range(12)}
    pairs = {a + b: ([a, b], np.full((10, 10, 2), 0.5)) for a, b in combinations(roots, 2)}
    with pytest.raises(ValueError, match=r"clique of 1,000,000,000,000 states over the nodes 'r0', 'r1'.*4,194,304"):
        cs.compile(declare(roots | pairs))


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
