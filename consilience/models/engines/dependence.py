"""Explain dependent sources. What such a source says about the class depends on the other reports."""

import numpy as np

from consilience.core.arrays import safe_log
from consilience.core.numerics import MISSING, Floats, log_of
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output
from consilience.models.engines.compiled import CompiledModel
from consilience.models.trust.explanation import Sent


def explain_dependent(
    compiled: CompiledModel, posterior: Program, forwards: Program, observed: Observations, nu: Floats, fused: Floats
) -> tuple[Sent, Floats]:
    """Return what all sources sent, and the (rows, dependent sources) fault of those that depend on others.

    Such a source's message is the ratio of the posterior with it to the posterior without it.
    """
    model = compiled.model
    rows, classes = fused.shape
    exponents = np.broadcast_to(nu.T, (rows, len(nu))).copy()
    messages, fault = np.empty((rows, len(nu), classes)), np.zeros((rows, len(model.dependent)))
    apart = np.setdiff1d(np.arange(len(nu)), model.dependent)
    backwards = compiled.program([Output("backward", model.leaves[source]) for source in apart])
    backwards.run(observed, None, plain := np.empty((rows, backwards.width)))
    messages[:, apart] = plain.reshape(rows, -1, classes)
    out, without = np.empty((rows, forwards.width)), np.empty((rows, classes))
    forwards.run(observed, nu, out)
    predicted = compiled.predicted(forwards, out)
    for at, source in enumerate(model.dependent):
        codes = observed.codes.copy()
        codes[source] = MISSING
        posterior.run(Observations(codes, observed.likelihoods), nu, without)
        messages[:, source] = log_of(fused) - safe_log(without)
        # The exponent has had its effect in that ratio.
        exponents[:, source] = exponents[:, source] > 0
        # A leaf's table is a diagonal on a floor, and the floor is what faults put there.
        table = model.network.tables[model.leaves[source]]
        evidence = compiled.vectors(observed, source)
        floor = table.min(axis=0) if len(table) > 1 else model.trust.fault_rate[[source]]
        expected = (predicted[source] * evidence).sum(axis=1)
        np.divide(evidence @ floor, expected, out=fault[:, at], where=expected > 0)
    # With this in the prior's place, taking any one source out of the product leaves the true posterior without it.
    log_prior = safe_log(fused) - np.einsum("rs,rsk->rk", exponents, np.where(np.isfinite(messages), messages, 0))
    return Sent(messages, observed.codes.T >= 0, exponents, log_prior), np.minimum(fault, 1)
