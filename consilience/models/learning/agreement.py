"""Learn from rows without labels, by expectation maximisation on the sources' agreement (Dawid and Skene 1979)."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from consilience.core.numerics import Floats
from consilience.models.constants import CONSTANTS
from consilience.models.data.training import Training
from consilience.models.learning.tables import TablePrior, frequencies
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.reports import Report

_MAX_ROUNDS = 200
_SETTLED = 1e-5


def expected_counts(report: Report, beliefs: Floats, states: int) -> Floats:
    """Add up the (rows, classes) `beliefs` of the rows in each state."""
    rows = np.flatnonzero(report.present)
    return (csr_array((np.ones(len(rows)), (report.values[rows], rows)), shape=(states, len(beliefs))) @ beliefs).T


def consensus(
    reports: Sequence[Report], priors: Mapping[int, TablePrior], training: Training, nu: Floats
) -> tuple[Floats, Floats]:
    """Return the (rows, classes) belief in each row's class, and each classifier's fault rate.

    The classes keep their names because the search starts from the labels, the votes and the scores as they stand.
    """
    known, shares, prior_rows = training.labels >= 0, training.class_shares, CONSTANTS.usual_fault_rows
    truth, beliefs = np.eye(len(shares))[training.labels[known]], np.zeros((len(known), len(shares)))
    present, ratios = [report.present for report in reports], {}
    for source, report in enumerate(reports):
        rows = np.flatnonzero(present[source] & (nu[source] > 0))
        if source in priors:
            votes = priors[source].votes[report.values[rows]]
            beliefs[rows[votes >= 0], votes[votes >= 0]] += 1
        else:
            ratios[source] = np.nan_to_num(report.values / (report.values @ shares)[:, None], nan=1.0)
            beliefs[rows] += ratios[source][rows] * shares
    beliefs /= np.maximum(beliefs.sum(axis=1, keepdims=True), 1)
    fault_rate = np.full(len(reports), 0.2)
    for _ in range(_MAX_ROUNDS):
        beliefs[known] = truth
        weighted = beliefs * training.weights[:, None]
        logits = np.log(weighted.sum(axis=0) + 1) + np.zeros_like(beliefs)
        for source, (report, heard) in enumerate(zip(reports, present, strict=True)):
            if source in priors:
                counts = expected_counts(report, weighted, len(priors[source].votes))
                table = frequencies(counts, priors[source].pseudo_counts(counts))
                logits[heard] += nu[source] * np.log(table + LEAST_MESSAGE).T[report.values[heard]]
            else:
                rate = fault_rate[source]
                message = (1 - rate) * ratios[source][heard] + rate
                faults = (weighted[heard] * rate / message).sum() + prior_rows * CONSTANTS.usual_fault_rate
                fault_rate[source] = faults / (weighted[heard].sum() + prior_rows)
                logits[heard] += nu[source] * np.log(message)
        before, beliefs = beliefs, softmax(logits, axis=1)
        beliefs[known] = truth
        if np.abs(beliefs - before).mean() < _SETTLED:
            break
    return beliefs, fault_rate
