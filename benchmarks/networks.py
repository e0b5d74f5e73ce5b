"""Inference and learning on standard networks, against pyAgrum and pgmpy."""

import time
from functools import partial

import numpy as np
import pandas as pd
import pyagrum as gum
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.parameter_estimator import DiscreteEM
from pgmpy.readwrite import BIFReader
from reporting import against, one_core_seconds, table
from speed import VariableElimination, pyagrum_network

import consilience as cs

EPOCHS = 5


def inference(model, rows, targets, hidden):
    """Time the `targets` on rows drawn from the network, without the values that `hidden(shape)` marks."""
    names = sorted(model)
    data = model.simulate(2000, seed=0, show_progress=False)[names].sample(
        rows, replace=True, random_state=0, ignore_index=True
    )
    data = data.astype(object).mask(hidden(data.shape)).dropna(axis=1, how="all")
    graph, engine, eliminator = (
        cs.compile(model),
        gum.LazyPropagation(pyagrum_network(model)),
        VariableElimination(model),
    )
    engine.setNumberOfThreads(1)
    engine.setTargets(set(targets))
    slow = [row.dropna().to_dict() for _, row in data[:200].iterrows()]
    states, ids = model.states, {name: engine.BN().idFromName(name) for name in names}

    def with_pyagrum(rows):
        answers = []
        for row in rows:
            # Updating lets pyAgrum keep its junction tree, if the same nodes are observed.
            (engine.updateEvidence if engine.hardEvidenceNodes() == set(map(ids.get, row)) else engine.setEvidence)(row)
            answers.append(np.concatenate([engine.posterior(name).toarray() for name in targets]))
        return answers

    def with_pgmpy(rows):
        return [
            eliminator.query([name], row, show_progress=False) for row in rows for name in targets if name not in row
        ]

    numbered = [{name: states[name].index(value) for name, value in row.items()} for row in slow]
    ours = graph.infer(data[:200], targets)
    np.testing.assert_allclose(np.hstack([ours[name] for name in targets]), with_pyagrum(numbered), atol=1e-9)
    peers = {
        "pyAgrum": 200 / one_core_seconds(partial(with_pyagrum, numbered), 3),
        "pgmpy": 20 / one_core_seconds(partial(with_pgmpy, slow[:20]), 2),
    }
    return against(partial(graph.infer, data, targets), rows, peers)


def learning(rng):
    """Time EM for a latent node of 3 states with 8 children of 4 states. Both libraries start from the same tables."""
    truth, hidden = rng.dirichlet(np.ones(4), (8, 3)).cumsum(axis=-1), rng.integers(3, size=2000)
    data = pd.DataFrame(
        {f"s{i}": (rng.random((2000, 1)) > own[hidden, :-1]).sum(axis=1) for i, own in enumerate(truth)}
    )
    model = DiscreteBayesianNetwork([("h", name) for name in data], latents={"h"})
    model.add_cpds(TabularCPD("h", 3, np.full((3, 1), 1 / 3)))
    model.add_cpds(*(TabularCPD(name, 4, rng.dirichlet(np.ones(4), 3).T, ["h"], [3]) for name in data))
    starts = {cpd.variable: cpd for cpd in model.get_cpds()}
    estimator = DiscreteEM(latent_card={"h": 3}, max_iter=EPOCHS, atol=0, init_cpds=starts, show_progress=False)
    start = time.process_time()
    theirs = DiscreteBayesianNetwork(model.edges(), latents={"h"}).fit(data, estimator=estimator)
    their_time = time.process_time() - start

    def ours():
        return cs.compile(model).fit(data, max_epochs=EPOCHS, tolerance=0)

    np.testing.assert_allclose(ours().to_pgmpy().get_cpds("s0").values, theirs.get_cpds("s0").values, atol=1e-9)
    return against(ours, len(data), {"pgmpy": len(data) / their_time})


def tables(data):
    rng = np.random.default_rng(0)
    alarm, hepar2 = (BIFReader(data / "networks" / f"{name}.bif").get_model() for name in ("alarm", "hepar2"))
    unobserved = rng.permutation(len(alarm)) > len(alarm) // 2 - 1
    target, hidden = sorted(alarm)[unobserved.argmax()], partial(np.broadcast_to, unobserved)
    rows = {"alarm, one target, a fixed half observed": inference(alarm, 400_000, [target], hidden)}
    for name, model in {"alarm": alarm, "hepar2": hepar2}.items():
        title = f"{name}, all marginals, another half observed in each row"
        rows[title] = inference(model, 40_000, sorted(model), lambda shape: rng.random(shape) < 0.5)
    rows[f"EM: a latent node with 8 children, 2,000 rows, {EPOCHS} epochs"] = learning(rng)
    yield "networks", table(rows, "Workload")
