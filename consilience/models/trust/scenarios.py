"""The rows that trust is fitted on: the real ones, and copies in which some sources fail or go missing."""

from dataclasses import dataclass, replace

import numpy as np

from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.models.trust.sample import Sample

# A small sample is copied until it has this many simulated rows, so that the luck of the draw matters little.
_SIMULATED_ROWS = 4000
_COPIES = 2, 20
# The share of the weight that goes to rows with sources left out, from which the exponents for few sources are learned.
_DROPOUT_SHARE = 0.1
# The share of a classifier's failures in which it is wholly certain of the other row's class.
_CERTAIN_SHARE = 0.2


@dataclass(frozen=True)
class Scenarios:
    """`donors` is (sources, scenarios): the row of the sample whose report the source gives, or MISSING."""

    donors: Integers
    labels: Integers
    weights: Floats


def real_rows(sample: Sample) -> Scenarios:
    return Scenarios(np.where(sample.present, np.arange(len(sample.labels)), MISSING), sample.labels, sample.weights)


def simulate(sample: Sample, robustness: float, order: Integers, rng: np.random.Generator) -> tuple[Sample, Scenarios]:
    """Give the share `robustness` of the weight to rows in which some sources report on another row.

    In half of those one source does so, and in the rest between one and half of them. Draws go to the sources in
    `order`, so that the order of declaration changes nothing. Rows with one source are left out: nothing is fused.

    Returns the sample with one more row for each class, in which every source is certain of it, and the scenarios.
    """
    real = real_rows(sample)
    copies = int(np.clip(_SIMULATED_ROWS // max(len(real.labels), 1), *_COPIES))
    parts = [(real.donors, (1 - robustness) * (1 - _DROPOUT_SHARE))]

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
        reported = np.cumsum(sample.present * sample.weights, axis=1)
        draws = rng.random(donors.shape)[order] * reported[:, -1:]
        others = np.array([np.searchsorted(*pair, side="right") for pair in zip(reported, draws, strict=True)])
        certain = sample.soft[:, None] & (rng.random(donors.shape)[order] < _CERTAIN_SHARE)
        others = np.where(certain, len(sample.labels) + sample.labels.take(others, mode="clip"), others)
        return np.where(failed, others, donors)

    for _ in range(copies // 2):
        parts.append((drop(real.donors), _DROPOUT_SHARE / (copies // 2)))
    for _ in range(copies if robustness else 0):
        parts.append((fail(real.donors), robustness * (1 - _DROPOUT_SHARE) / copies))
    donors = np.concatenate([donors for donors, _ in parts], axis=1)
    weights = np.concatenate([share * real.weights for _, share in parts])
    fused = (donors >= 0).sum(axis=0) > 1
    return _with_certainties(sample), Scenarios(
        donors[:, fused], np.tile(real.labels, len(parts))[fused], weights[fused]
    )


def _with_certainties(sample: Sample) -> Sample:
    sources, _, classes = sample.probabilities.shape
    return replace(
        sample,
        probabilities=np.concatenate([sample.probabilities, np.tile(np.eye(classes), (sources, 1, 1))], axis=1),
        present=np.hstack([sample.present, np.tile(sample.soft[:, None], classes)]),
        labels=np.append(sample.labels, np.arange(classes)),
        weights=np.append(sample.weights, np.zeros(classes)),
    )
