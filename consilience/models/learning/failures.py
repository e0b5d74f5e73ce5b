"""Simulate failures: make copies of the held-out rows in which some sources are wrong or missing.

A copy is described by its donors: for each source and row, the row from which that source's report is taken. A failed
source takes its report from a random row.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers
from consilience.models.trust.reports import Reports

#: A small sample is copied until it has this many rows, which reduces the sampling noise of the simulation.
SIMULATED_ROWS: Final = 4000
#: The lower and upper bounds on the number of copies.
SIMULATED_COPIES: Final = 2, 20
#: The weight of the copies with sources left out, from which `nu_few` is learned.
DROPOUT_SHARE: Final = 0.1
#: The fraction of a classifier's failures in which it gives probability 1 to the donor row's class.
CERTAIN_SHARE: Final = 0.2


@dataclass(frozen=True)
class Scenarios:
    """Real or simulated rows. `donors` is (sources, scenarios): the row whose report the source gives, or MISSING.

    The donor `rows + k` stands for a report that gives probability 1 to class k.
    """

    donors: Integers
    labels: Integers
    weights: Floats


def real_rows(reports: Reports) -> Scenarios:
    """Return the rows unchanged, as scenarios."""
    return Scenarios(
        np.where(reports.present, np.arange(len(reports.labels)), MISSING), reports.labels, reports.weights
    )


@dataclass(frozen=True)
class Simulator:
    """Alters (sources, rows) donors. Random draws follow `order`, so the order of declaration does not matter."""

    reports: Reports
    order: Integers
    rng: np.random.Generator

    def dropped(self, donors: Integers) -> Integers:
        """Leave out some sources of each row, but keep at least two."""
        kept = self.rng.integers(2, np.maximum((donors >= 0).sum(axis=0), 3))
        return np.where(self._picked(donors >= 0, kept), donors, MISSING)

    def failed(self, donors: Integers, *, several: float, certain: Array | float = 0.0, run: int = 1) -> Integers:
        """Make one source fail in each `run` of consecutive rows. In the fraction `several`, up to half of them fail.

        In the fraction `certain` of its failures, a source gives probability 1 to the donor row's class.
        """
        reports, rng = self.reports, self.rng
        present = np.asarray((donors >= 0).reshape(len(donors), -1, run).any(axis=2))
        most = np.maximum(present.sum(axis=0) // 2, 1)
        failed = self._picked(present, np.where(rng.random(len(most)) < 1 - several, 1, rng.integers(1, most + 1)))
        reported = np.cumsum(reports.present * reports.weights, axis=1)
        draws = self._uniform(present) * reported[:, -1:]
        starts = np.array([np.searchsorted(*pair, side="right") for pair in zip(reported, draws, strict=True)])
        others: Integers = (starts[..., None] + np.arange(run)) % len(reports.labels)
        others = np.where(
            (self._uniform(present) < certain)[..., None], len(reports.labels) + reports.labels[others], others
        )
        return np.where(np.repeat(failed, run, axis=1), others.reshape(donors.shape), donors)

    def _uniform(self, present: Booleans) -> Floats:
        return self.rng.random(present.shape)[self.order]

    def _picked(self, present: Booleans, counts: Integers) -> Booleans:
        """Mark `counts` random sources in each row, among those that are present."""
        keys = np.where(present, self._uniform(present), np.inf)
        return present & (keys.argsort(axis=0).argsort(axis=0) < counts)


def simulate(
    reports: Reports, is_classifier: Booleans, robustness: float, order: Integers, rng: np.random.Generator
) -> Scenarios:
    """Return the scenarios that trust is fitted on. Failures get the fraction `robustness` of the weight.

    Rows with only one source are left out, since they involve no fusion.
    """
    real = real_rows(reports)
    simulator = Simulator(reports, order, rng)
    copies = int(np.clip(SIMULATED_ROWS // max(len(real.labels), 1), *SIMULATED_COPIES))
    certain = CERTAIN_SHARE * is_classifier[:, None]
    parts = [(real.donors, (1 - robustness) * (1 - DROPOUT_SHARE))]
    parts += [(simulator.dropped(real.donors), DROPOUT_SHARE / (copies // 2)) for _ in range(copies // 2)]
    for _ in range(copies if robustness else 0):
        parts.append(
            (simulator.failed(real.donors, several=0.5, certain=certain), robustness * (1 - DROPOUT_SHARE) / copies)
        )
    donors = np.concatenate([donors for donors, _ in parts], axis=1)
    weights = np.concatenate([share * real.weights for _, share in parts])
    fused = (donors >= 0).sum(axis=0) > 1
    return Scenarios(donors[:, fused], np.tile(real.labels, len(parts))[fused], weights[fused])
