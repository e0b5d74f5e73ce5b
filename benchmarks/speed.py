"""Throughput on simulated workloads, against other libraries.

Every engine gets the same model and the same rows, and must give the same probabilities before it is timed.
"""

import warnings
from functools import partial

import numpy as np
import pyagrum as gum
from reporting import against, beside, one_core_seconds, seconds, table
from sklearn.naive_bayes import CategoricalNB

import consilience as cs

with warnings.catch_warnings():
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination

STATES = 10
SLOW_ROWS = 200


def categorical_rows(classes, sources, rows, rng):
    """Return a float array of categorical states, of which a fifth are NaN, and the labels."""
    chances = np.random.default_rng(0).dirichlet(np.ones(STATES), (sources, classes)).cumsum(axis=-1)
    y = rng.integers(classes, size=rows)
    X = np.column_stack([(rng.random((rows, 1)) > own[y, :-1]).sum(axis=1) for own in chances]).astype(float)
    X[rng.random(X.shape) < 0.2] = np.nan
    return X, y


def score_rows(classes, sources, rows, rng):
    y = rng.integers(classes, size=rows)
    scores = np.exp(rng.normal(size=(sources, rows, classes)) * 2.5 + 6.25 * np.eye(classes)[y])
    return {f"x{i}": p / p.sum(axis=1, keepdims=True) for i, p in enumerate(scores)}, y


def as_categorical_nb(fusion, X, y):
    """scikit-learn has no missing values, so one more state, equally likely in every class, stands for them."""
    peer = CategoricalNB().fit(np.nan_to_num(X, nan=STATES).astype(int), y)
    network = fusion.to_pgmpy()
    chances = [network.get_cpds(name).get_values()[:STATES].T for name in fusion.sources_]
    peer.feature_log_prob_ = [np.log(np.column_stack([own, np.ones(len(own))])) for own in chances]
    return peer.predict_proba


def each_row(fusion, X):
    """Yield the hard and the soft evidence of each row, for engines that take one row at a time."""
    evidence = {name: values.to_numpy() for name, values in fusion.evidence(X).evidence.items()}
    for values in zip(*evidence.values(), strict=True):
        row = dict(zip(evidence, values, strict=True))
        soft = {name: value / value.max() for name, value in row.items() if np.ndim(value)}
        yield {name: value for name, value in row.items() if name not in soft and value is not None}, soft


def as_pgmpy(fusion):
    network = fusion.to_pgmpy()
    states, engine = network.states, VariableElimination(network)

    def answer(hard, soft):
        virtual = [TabularCPD(n, len(e), e[:, None], state_names={n: states[n]}) for n, e in soft.items()]
        return engine.query(["label"], hard, virtual_evidence=virtual or None, show_progress=False).values

    return lambda rows: np.array([answer(*row) for row in rows])


def pyagrum_network(network):
    peer = gum.BayesNet()
    for cpd in network.get_cpds():
        peer.add(gum.LabelizedVariable(cpd.variable, "", int(cpd.variable_card)))
    for cpd in network.get_cpds():
        for parent in reversed(cpd.variables[1:]):
            peer.addArc(parent, cpd.variable)
        peer.cpt(cpd.variable).fillWith((cpd.get_values() / cpd.get_values().sum(axis=0)).T.ravel().tolist())
    return peer


def as_pyagrum(fusion):
    engine = gum.LazyPropagation(pyagrum_network(fusion.to_pgmpy()))
    engine.setNumberOfThreads(1)
    engine.setTargets({"label"})

    def answer(hard, soft):
        (engine.updateEvidence if soft else engine.setEvidence)(hard | {name: e.tolist() for name, e in soft.items()})
        return engine.posterior("label").toarray()

    return lambda rows: np.array([answer(*row) for row in rows])


def head(X, rows):
    return {name: values[:rows] for name, values in X.items()} if isinstance(X, dict) else X[:rows]


def workload(make_rows, kind, classes, sources, rows):
    rng = np.random.default_rng(1)
    training, (X, _) = make_rows(classes, sources, 20_000, rng), make_rows(classes, sources, rows, rng)
    declared = {f"x{i}": kind() for i in range(sources)}
    naive, default = cs.BayesFusion.naive(declared).fit(*training), cs.BayesFusion(declared).fit(*training)
    expected = naive.predict_proba(X)
    slow = list(each_row(naive, head(X, SLOW_ROWS)))
    peers = {"pgmpy": (as_pgmpy(naive), slow), "pyAgrum": (as_pyagrum(naive), slow)}
    if kind is cs.Category:
        peers["CategoricalNB"] = as_categorical_nb(naive, *training), np.nan_to_num(X, nan=STATES).astype(int)
    rates = {}
    for peer, (predict, given) in peers.items():
        np.testing.assert_allclose(predict(given), expected[: len(given)], atol=1e-9)
        rates[peer] = len(given) / one_core_seconds(partial(predict, given), repeats=3)

    calls = {"Naive `predict_proba`": naive.predict_proba, "Default `predict_proba`": default.predict_proba}
    calls["Default `infer`"] = default.infer
    cells = {label: against(partial(call, X), rows, rates) for label, call in calls.items()}
    if kind is cs.Category:
        predict, given = peers["CategoricalNB"]
        ours, theirs = (seconds(partial(*own), 500) for own in [(default.predict_proba, X[:1]), (predict, given[:1])])
        cells["Default `predict_proba`, one row at a time"] = beside(1 / ours, {"CategoricalNB": 1 / theirs})
    return cells


def tables(data):
    workloads = {
        "A: 4 classes, 6 sources of 10 states, a fifth missing": (categorical_rows, cs.Category, 4, 6, 1_000_000),
        "B: 100 classes, 64 such sources": (categorical_rows, cs.Category, 100, 64, 100_000),
        "C: 72 classes, 3 sources of scores": (score_rows, cs.Scores, 72, 3, 200_000),
    }
    rows = {(name, call): cells for name, own in workloads.items() for call, cells in workload(*own).items()}
    yield "speed", table(rows, "Workload", "Call")
