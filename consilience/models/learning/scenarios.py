"""The rows that trust is fitted on: the real ones, and copies in which some sources fail or go missing."""

from dataclasses import dataclass

import numpy as np

from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.models.constants import CONSTANTS
from consilience.models.trust.reports import Reports


@dataclass(frozen=True)
class Scenarios:
    """`donors` is (sources, scenarios): the row whose report the source gives, or MISSING.

    After the last row comes one for each class, in which a classifier is certain of it.
    """

    donors: Integers
    labels: Integers
    weights: Floats


def real_rows(reports: Reports) -> Scenarios:
    return Scenarios(
        np.where(reports.present, np.arange(len(reports.labels)), MISSING), reports.labels, reports.weights
    )


def simulate(
    reports: Reports, is_classifier: Booleans, robustness: float, order: Integers, rng: np.random.Generator
) -> Scenarios:
    """Give the share `robustness` of the weight to rows in which some sources report on another row.

    In half of those one source does so, and in the rest between one and half of them. Draws go to the sources in
    `order`, so that the order of declaration changes nothing. Rows with one source are left out: nothing is fused.
    """
    real = real_rows(reports)
    copies = int(np.clip(CONSTANTS.simulated_rows // max(len(real.labels), 1), *CONSTANTS.simulated_copies))
    dropout = CONSTANTS.dropout_share
    parts = [(real.donors, (1 - robustness) * (1 - dropout))]

    def pick(present: Booleans, counts: Integers) -> Booleans:
        keys = np.where(present, rng.random(present.shape)[order], np.inf)
        return present & (keys.argsort(axis=0).argsort(axis=0) < counts)

    def drop(donors: Integers) -> Integers:
        heard = (donors >= 0).sum(axis=0)
        kept = rng.integers(2, np.maximum(heard, 3))
        return np.where(pick(donors >= 0, kept), donors, MISSING)

    def fail(donors: Integers) -> Integers:
        most = np.maximum((donors >= 0).sum(axis=0) // 2, 1)
        failed = pick(donors >= 0, np.where(rng.random(len(most)) < 0.5, 1, rng.integers(1, most + 1)))
        reported = np.cumsum(reports.present * reports.weights, axis=1)
        draws = rng.random(donors.shape)[order] * reported[:, -1:]
        others = np.array([np.searchsorted(*pair, side="right") for pair in zip(reported, draws, strict=True)])
        certain = is_classifier[:, None] & (rng.random(donors.shape)[order] < CONSTANTS.certain_share)
        others = np.where(certain, len(reports.labels) + reports.labels.take(others, mode="clip"), others)
        return np.where(failed, others, donors)

    for _ in range(copies // 2):
        parts.append((drop(real.donors), dropout / (copies // 2)))
    if robustness:
        parts += [(fail(real.donors), robustness * (1 - dropout) / copies) for _ in range(copies)]
    donors = np.concatenate([donors for donors, _ in parts], axis=1)
    weights = np.concatenate([share * real.weights for _, share in parts])
    fused = (donors >= 0).sum(axis=0) > 1
    return Scenarios(donors[:, fused], np.tile(real.labels, len(parts))[fused], weights[fused])
