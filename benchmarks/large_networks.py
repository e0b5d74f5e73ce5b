"""All marginals of large Bayesian networks, in CPU time against pyAgrum."""

from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pgmpy
import pyagrum as gum
from reporting import table, timed, with_kernels, working_megabytes
from speed import pyagrum_network

import consilience as cs

NETWORKS = "water", "mildew", "barley", "diabetes", "munin2"


def quickest(calls):
    """Return the result and the CPU time of the quickest call."""
    return min(map(timed, calls), key=lambda pair: pair[1])


def measure(name):
    """Return our CPU time as a ratio to pyAgrum's. Each time includes preparing the query."""
    model = cs.read_network(Path(pgmpy.__file__).parent / "utils" / "example_models" / f"{name}.bif.gz")
    names, peer, rng = sorted(model), pyagrum_network(model), np.random.default_rng(0)
    data = model.simulate(100, seed=0, show_progress=False)[names].astype(object)
    states, leaves = model.states, data[model.get_leaves()]
    workloads = {
        "One row, leaves observed": leaves[:1],
        "One row, half observed": data.loc[:0, rng.random(len(names)) < 0.5],
        "100 rows, leaves observed": leaves,
        "100 rows, another half in each": data.mask(rng.random(data.shape) < 0.5),
    }

    def with_pyagrum(rows):
        engine, answers = gum.LazyPropagation(peer), []
        engine.setNumberOfThreads(1)
        for earlier, row in pairwise([{}, *rows]):
            (engine.updateEvidence if row.keys() == earlier.keys() else engine.setEvidence)(row)
            answers.append(np.concatenate([engine.posterior(node).toarray() for node in names]))
        return answers

    cells = {}
    for title, evidence in workloads.items():
        rows = [{node: states[node].index(v) for node, v in row.dropna().items()} for _, row in evidence.iterrows()]
        repeats = 3 if len(rows) == 1 else 1
        cs.compile(model).infer(evidence)
        ours, our_time = quickest([partial(cs.compile(model).infer, evidence) for _ in range(3)])
        theirs, their_time = quickest([partial(with_pyagrum, rows)] * repeats)
        np.testing.assert_allclose(np.hstack([ours.variables[node] for node in names]), theirs, atol=1e-9)
        cells[title] = f"{our_time / their_time:.2f}× of {their_time:.2g} s"
    megabytes = working_megabytes(lambda: cs.compile(model).infer(leaves))
    return {"Compiling": f"{timed(cs.compile, model)[1]:.2f} s", **cells, "MB": f"{megabytes:.0f}"}


def tables(data):
    with with_kernels():
        rows = {name: measure(name) for name in NETWORKS}
    yield "large networks", table(rows, "Network")
