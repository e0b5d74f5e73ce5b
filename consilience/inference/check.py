"""Compare a compiled graph's results with those of pgmpy's variable elimination."""

import warnings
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
    """Return the differences from pgmpy in every node's posterior and forward message, and in the log-likelihood."""
    posteriors = graph.infer(evidence, nu=nu, normalise=normalise, smoothing=smoothing)
    with warnings.catch_warnings():
        # The first query has already warned of impossible rows.
        warnings.filterwarnings("ignore", "The evidence has probability zero")
        forwards = graph.forward(evidence, nu=nu, normalise=normalise, smoothing=smoothing)
    names, model = graph.network.names, graph.to_pgmpy()
    answers = [[result[name].to_numpy() for name in names] for result in (posteriors, forwards)]
    batch, states = read_evidence(evidence, graph.network), model.states
    leaves = sorted(model.get_leaves(), key=graph.network.numbers.__getitem__)
    vectors = {name: _vectors(batch.readings(name), states[name], smoothing) for name in batch.columns}
    untempered = np.ones((len(leaves), batch.rows))
    exponents = Exponents(nu, leaves, batch, "leaf").over(untempered, leaves, slice(0, batch.rows))
    errors = np.zeros((2, batch.rows, len(names)))
    likelihood_errors, checked = np.zeros(batch.rows), np.ones(batch.rows, dtype=bool)
    for row, ours in enumerate(posteriors["log_likelihood"].to_numpy()):
        likelihoods = {name: vector[row] for name, vector in vectors.items() if not np.isnan(vector[row, 0])}
        row_nu = {leaf: float(exponents[at, row]) for at, leaf in enumerate(leaves) if leaf in likelihoods}
        row_nu = normalised_row(row_nu, normalise)
        scale = sum(np.log(vector.max() or 1) for vector in likelihoods.values())
        if ours > -np.inf and (ours - scale) * max([1, *row_nu.values()]) < UNDERFLOW:
            checked[row] = False
            continue
        reference = Reference(model, likelihoods, row_nu)
        for kind, ask in enumerate([reference.posterior, reference.forward]):
            errors[kind, row] = [np.abs(answers[kind][node][row] - ask(name)).max() for node, name in enumerate(names)]
        theirs = reference.log_likelihood()
        likelihood_errors[row] = 0 if ours == theirs else abs(ours - theirs)
        # Where pgmpy has no distribution, both sides must have found the evidence impossible.
        errors[:, row] = np.nan_to_num(errors[:, row], nan=0 if ours == theirs == -np.inf else np.inf)
    errors[:, ~checked], likelihood_errors[~checked] = np.nan, np.nan
    if not checked.all():
        warnings.warn(f"{(~checked).sum()} rows are too improbable for pgmpy to compute; see `checked`.", stacklevel=3)
    worst = max(errors[:, checked].max(), likelihood_errors[checked].max()) if checked.any() else np.nan
    variables = {
        "max_error": ((), worst),
        "posterior_error": (("sample", "node"), errors[0]),
        "forward_error": (("sample", "node"), errors[1]),
        "log_likelihood_error": ("sample", likelihood_errors),
        "checked": ("sample", checked),
    }
    return xr.Dataset(variables, {"sample": posteriors["sample"], "node": state_array(names)})


def _vectors(readings: Readings, states: list[Any], smoothing: float) -> Floats:
    """Expand a node's evidence to one likelihood vector per row, with NaN where it is missing."""
    if readings.values.ndim == 2:
        order = [readings.fields.index(state) for state in states] if readings.fields else slice(None)
        return readings.numbers()[:, order]
    vectors = np.full((len(readings.values), len(states)), np.nan)
    for row, value in enumerate(readings.values):
        if not pd.isna(value):
            vectors[row] = smoothing / max(len(states) - 1, 1)
            vectors[row, states.index(value)] = 1 - smoothing if len(states) > 1 else 1
    return vectors
