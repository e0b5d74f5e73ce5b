"""Compare a graph's answers with pgmpy's."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.exponents import Exponents
from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.core.states import state_array
from consilience.inference.graph import Graph
from consilience.inference.observations import read_evidence
from consilience.inference.reference import UNDERFLOW, Reference, normalised_row
from consilience.inference.tempering import Normalisation


def check_graph(graph: Graph, evidence: Any, nu: Any, normalise: Normalisation | None, smoothing: float) -> xr.Dataset:
    """Check the posterior and forward message of every node, and the log-likelihood."""
    posteriors = graph.infer(evidence, nu=nu, normalise=normalise, smoothing=smoothing)
    with warnings.catch_warnings():
        # The first query has already warned of impossible rows.
        warnings.filterwarnings("ignore", "The evidence has probability zero")
        forwards = graph.forward(evidence, nu=nu, normalise=normalise, smoothing=smoothing)
    ours, sent = ({name: out[name].to_numpy() for name in graph.network.names} for out in (posteriors, forwards))
    log_likelihood = posteriors["log_likelihood"]
    return compare(graph, evidence, nu, ours, sent, log_likelihood, normalise=normalise, smoothing=smoothing)


def compare(
    graph: Graph,
    evidence: Any,
    nu: Any,
    posteriors: Mapping[Any, Floats],
    forwards: Mapping[Hashable, Floats],
    log_likelihood: xr.DataArray,
    *,
    normalise: Normalisation | None = None,
    smoothing: float = 0.0,
) -> xr.Dataset:
    """Ask pgmpy for each of our answers, on the network as it was declared, and return the differences."""
    model = graph.to_pgmpy()
    batch, states, leaves = read_evidence(evidence, graph.network), model.states, model.get_leaves()
    leaves.sort(key=graph.network.numbers.__getitem__)
    vectors = {name: _vectors(batch.readings(name), states[name], smoothing) for name in batch.columns}
    exponents = Exponents(nu, leaves, batch, "leaf").over(
        np.ones((len(leaves), batch.rows)), leaves, slice(0, batch.rows)
    )
    names = list(dict.fromkeys([*posteriors, *forwards]))
    errors = np.zeros((2, batch.rows, len(names)))
    likelihood_errors, checked = np.zeros(batch.rows), np.ones(batch.rows, dtype=bool)
    for row, ours in enumerate(log_likelihood.to_numpy()):
        likelihoods = {name: vector[row] for name, vector in vectors.items() if not np.isnan(vector[row, 0])}
        row_nu = {leaf: float(exponents[at, row]) for at, leaf in enumerate(leaves) if leaf in likelihoods}
        row_nu = normalised_row(row_nu, normalise)
        scale = sum(np.log(vector.max() or 1) for vector in likelihoods.values())
        if ours > -np.inf and (ours - scale) * max([1, *row_nu.values()]) < UNDERFLOW:
            checked[row] = False
            continue
        reference = Reference(model, likelihoods, row_nu)
        for kind, (answers, ask) in enumerate([(posteriors, reference.posterior), (forwards, reference.forward)]):
            for name, answer in answers.items():
                errors[kind, row, names.index(name)] = np.abs(answer[row] - ask(name)).max()
        theirs = reference.log_likelihood()
        likelihood_errors[row] = 0 if ours == theirs else abs(ours - theirs)
        # Where pgmpy has no distribution, both sides must have found the evidence impossible.
        errors[:, row] = np.nan_to_num(errors[:, row], nan=0 if ours == theirs == -np.inf else np.inf)
    errors[:, ~checked], likelihood_errors[~checked] = np.nan, np.nan
    if not checked.all():
        warnings.warn(f"{(~checked).sum()} rows are too improbable for pgmpy to compute; see `checked`.", stacklevel=4)
    worst = max(errors[:, checked].max(), likelihood_errors[checked].max()) if checked.any() else np.nan
    variables = {
        "max_error": ((), worst),
        "posterior_error": (("sample", "node"), errors[0]),
        "forward_error": (("sample", "node"), errors[1]),
        "log_likelihood_error": ("sample", likelihood_errors),
        "checked": ("sample", checked),
    }
    return xr.Dataset(variables, {"sample": log_likelihood["sample"], "node": state_array(names)})


def _vectors(readings: Readings, states: list[Any], smoothing: float) -> Floats:
    """Write a node's evidence out as one likelihood vector a row."""
    if readings.values.ndim == 2:
        order = [readings.fields.index(state) for state in states] if readings.fields else slice(None)
        return readings.numbers()[:, order]
    vectors = np.full((len(readings.values), len(states)), np.nan)
    for row, value in enumerate(readings.values):
        if not pd.isna(value):
            vectors[row] = smoothing / max(len(states) - 1, 1)
            vectors[row, states.index(value)] = 1 - smoothing if len(states) > 1 else 1
    return vectors
