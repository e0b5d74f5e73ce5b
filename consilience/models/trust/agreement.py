"""Learn from rows without labels, by expectation maximisation on the sources' agreement (Dawid and Skene 1979)."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.trust import tables
from consilience.models.trust.learning import USUAL_FAULT_RATE
from consilience.models.trust.sample import LEAST_MESSAGE

_MAX_ROUNDS = 200
_SETTLED = 1e-5
# The expectation of a fault rate counts as this many rows.
_PRIOR_ROWS = 10


def soft_counts(codes: Integers, beliefs: Floats, states: int) -> Floats:
    """Add up the (rows, classes) `beliefs` of the rows in each state."""
    rows = np.flatnonzero(codes >= 0)
    return (csr_array((np.ones(len(rows)), (codes[rows], rows)), shape=(states, len(codes))) @ beliefs).T


def consensus(
    reports: Sequence[Array],
    priors: Sequence[tables.TablePrior | None],
    labels: Integers,
    weights: Floats,
    mix: Floats,
    nu: Floats,
) -> tuple[Floats, Floats]:
    """Return the (rows, classes) belief in each row's class, and each classifier's fault rate.

    The classes keep their names because the search starts from the labels, the votes and the scores as they stand.
    """
    known = labels >= 0
    truth = np.eye(len(mix))[labels[known]]
    present = [tables.is_present(own) for own in reports]
    ratios = {i: np.nan_to_num(own / (own @ mix)[:, None], nan=1.0) for i, own in enumerate(reports) if own.ndim == 2}
    beliefs = np.zeros((len(labels), len(mix)))
    for source, (own, prior) in enumerate(zip(reports, priors, strict=True)):
        rows = np.flatnonzero(present[source] & (nu[source] > 0))
        if prior is None:
            beliefs[rows] += ratios[source][rows] * mix
        else:
            rows = rows[prior.votes[own[rows]] >= 0]
            beliefs[rows, prior.votes[own[rows]]] += 1
    beliefs /= np.maximum(beliefs.sum(axis=1, keepdims=True), 1)
    fault_rate = np.full(len(reports), 0.2)
    for _ in range(_MAX_ROUNDS):
        beliefs[known] = truth
        weighted = beliefs * weights[:, None]
        logits = np.log(weighted.sum(axis=0) + 1) + np.zeros_like(beliefs)
        for source, (own, prior) in enumerate(zip(reports, priors, strict=True)):
            heard = present[source]
            if prior is None:
                rate = fault_rate[source]
                message = (1 - rate) * ratios[source][heard] + rate
                faults = (weighted[heard] * rate / message).sum()
                fault_rate[source] = (faults + _PRIOR_ROWS * USUAL_FAULT_RATE) / (weighted[heard].sum() + _PRIOR_ROWS)
                logits[heard] += nu[source] * np.log(message)
            else:
                counts = soft_counts(own, weighted, len(prior.votes))
                table = tables.frequencies(counts, prior.pseudo_counts(counts))
                logits[heard] += nu[source] * np.log(table + LEAST_MESSAGE).T[own[heard]]
        before, beliefs = beliefs, softmax(logits, axis=1)
        beliefs[known] = truth
        if np.abs(beliefs - before).mean() < _SETTLED:
            break
    return beliefs, fault_rate
