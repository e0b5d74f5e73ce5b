"""Explain sources that extra edges join. What such a source says about the class depends on the other reports."""

from typing import NamedTuple

import numpy as np

from consilience.core.numerics import MISSING, Floats, log_of
from consilience.inference.program import Observations, Program
from consilience.models.compiled import CompiledFusion

_LEAST = np.finfo(np.float64).tiny


class Explained(NamedTuple):
    """The arguments for `explanation.explain`, and the (rows, joined sources) `fault`, which it cannot work out."""

    messages: Floats
    nu: Floats
    log_prior: Floats
    fault: Floats


def explain_joined(
    compiled: CompiledFusion,
    posterior: Program,
    forwards: Program,
    observed: Observations,
    nu: Floats,
    plain_messages: Floats,
    probability: Floats,
) -> Explained:
    """Take as a joined source's message the ratio of the posterior with it to the posterior without it."""
    rows, classes = probability.shape
    exponents, log_posterior = np.broadcast_to(nu.T, (rows, len(nu))).copy(), np.log(np.maximum(probability, _LEAST))
    messages, fault = np.empty((rows, len(nu), classes)), np.zeros((rows, len(compiled.joined)))
    messages[:, np.setdiff1d(np.arange(len(nu)), compiled.joined)] = plain_messages
    predicted, without = np.empty((rows, forwards.width)), np.empty((rows, classes))
    forwards.run(observed, nu, predicted)
    for at, source in enumerate(compiled.joined):
        codes = observed.codes.copy()
        codes[source] = MISSING
        posterior.run(Observations(codes, observed.likelihoods), nu, without)
        messages[:, source] = log_of(probability) - np.log(np.maximum(without, _LEAST))
        # The exponent has had its effect in that ratio.
        exponents[:, source] = exponents[:, source] > 0
        # A leaf's table is a diagonal on a floor, and the floor is what faults put there.
        table, evidence = compiled.graph.network.tables[compiled.ports[source].node], compiled.vectors(observed, source)
        unrelated = (
            evidence @ table.min(axis=0) if len(table) > 1 else evidence[:, 0] * compiled.trust.fault_rate[source]
        )
        expected = (predicted[:, forwards.columns[source]] * evidence).sum(axis=1)
        np.divide(unrelated, expected, out=fault[:, at], where=expected > 0)
    # With this in the prior's place, taking any one source out of the product leaves the true posterior without it.
    log_prior = log_posterior - np.einsum("rs,rsk->rk", exponents, np.where(np.isfinite(messages), messages, 0))
    return Explained(messages, exponents, log_prior, np.minimum(fault, 1))
