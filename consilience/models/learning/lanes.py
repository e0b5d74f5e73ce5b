"""A bounded sample of the training recordings, cut to one length so that NumPy can follow them side by side."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.constants import CONSTANTS
from consilience.models.data.recordings import Recordings
from consilience.models.learning.rows import most_kept
from consilience.models.learning.state import TrainingState
from consilience.models.sequences import step, sweeps
from consilience.models.sequences.chain import Chain
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.numbers import Numbers
from consilience.models.trust.reports import Reports

# Neighbouring rows gain and lose together, so standard errors are taken over blocks of this many.
_BLOCK_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Lanes:
    """Arrays are (rows, lanes, ...), and `reports` has the same rows flattened. Only labelled rows have a weight."""

    reports: Reports
    labels: Integers
    weights: Floats
    steps: Floats
    kinds: Integers
    runs: Integers
    #: The (lanes, sources) that were made to fail.
    failed: Booleans | bool = False

    def evidence(self, numbers: Numbers) -> Floats:
        """Return each source's evidence by itself, after one row of none."""
        flat = step.lone_evidence(numbers.trust, self.reports.probabilities, self.reports.present).swapaxes(0, 1)
        evidence = flat.reshape(*self.runs.shape, -1)
        return np.concatenate([np.ones_like(evidence[:1]), evidence])

    def row_posterior(self, numbers: Numbers, weight: Floats | None = None) -> Floats:
        weight = np.ones(self.runs.shape) if weight is None else weight
        posterior = step.row_posterior(numbers, self.reports, weight.reshape(self.labels.size, -1).T)
        return np.asarray(posterior.reshape(*self.labels.shape, -1))

    def health(self, chain: Chain, numbers: Numbers) -> Floats:
        """Return each source's health given its whole lane."""
        clues = sweeps.Clues(self.evidence(numbers), self.kinds, self.runs, *step.links(chain, self.steps))
        shares, start = numbers.trust.class_shares, step.first_state(chain, self.labels.shape[1]).health
        health = sweeps.watch(chain, shares, clues, start.copy())
        return sweeps.with_hindsight(
            chain, health, sweeps.watch(chain.backwards(), shares, clues, start, backwards=True)
        )

    def beliefs(self, chain: Chain, row: Floats) -> Floats:
        """Return the chain's beliefs, filtered and smoothed."""
        link = step.links(chain, self.steps)[0]
        evidence = step.tempered(chain, row, link)
        filtered = sweeps.follow(chain, evidence, link, np.tile(chain.prior, (link.shape[1], 1)))
        return np.array([filtered, sweeps.smooth(chain, evidence, link, filtered)])

    def losses(self, probability: Floats) -> Floats:
        rows, lanes = np.indices(self.labels.shape)
        return -np.log(np.maximum(probability[..., rows, lanes, self.labels], LEAST_MESSAGE))

    def mean(self, values: Array) -> float:
        return float(np.average(values, weights=self.weights))

    def errors_ahead(self, gains: Floats) -> float:
        """Return by how many standard errors the `gains` are above 0."""
        blocks = np.add.reduceat(gains * self.weights, np.arange(0, len(gains), _BLOCK_ROWS)).ravel()
        return float(blocks.sum() / max(blocks.std() * np.sqrt(len(blocks)), LEAST_MESSAGE))

    def replayed(self, order: Integers, seed: int) -> Self:
        """Have up to half of the sources in each lane report on other times. `order` ranks them by name."""
        rng, (rows, lanes, sources) = np.random.default_rng(seed), self.runs.shape
        ranks = rng.random((sources, lanes)).argsort(axis=0)[order]
        failed = ranks < rng.integers(1, sources // 2 + 1, lanes)
        shifts = rng.integers(rows * lanes, size=(sources, lanes))[order] * failed
        # Time runs down each lane, and on into the next.
        times = (np.arange(rows)[:, None] + rows * np.arange(lanes) + shifts[:, None]) % (rows * lanes)
        donors, each = (times % rows * lanes + times // rows).reshape(sources, -1), np.arange(sources)[:, None]
        by_source = zip(self.reports.by_source, donors, strict=True)
        reports = replace(
            self.reports,
            by_source=tuple(replace(report, values=report.values[taken]) for report, taken in by_source),
            probabilities=self.reports.probabilities[each, donors],
            present=self.reports.present[each, donors],
        )
        kinds, runs = (
            np.take_along_axis(values.reshape(-1, sources), donors.T, axis=0).reshape(values.shape).copy()
            for values in (self.kinds, self.runs)
        )
        return replace(self, reports=reports, kinds=kinds, runs=runs, failed=failed.T)


def lanes_of(state: TrainingState, recordings: Recordings, steps: Floats, kinds: Integers, runs: Integers) -> Lanes:
    """Lay the recordings end to end, and cut them into lanes. If there are too many, labelled ones are kept first."""
    rows, total = state.rows, recordings.rows
    # A single lane would go to a kernel, and small jobs compile nothing.
    count = max(ceil(total / CONSTANTS.lane_rows), 2)
    length = ceil(total / count)
    positions = np.arange(count * length).reshape(count, length)
    weights = recordings.ordered(rows.weights * (rows.labels >= 0))[positions % total] * (positions < total)
    room = max(2 * most_kept(len(rows.reports), len(rows.class_counts)) // length, 2)
    luck = np.random.default_rng(state.settings.seed).random(count)
    kept = np.sort(np.lexsort((luck, ~weights.any(axis=1)))[:room])
    # The last lane is filled up with the first rows again, which there count for nothing.
    taken = positions[kept].T % total
    reports = state.held_out(rows.take(recordings.ordered(np.arange(total))[taken.ravel()]))
    steps = np.where(total > positions[kept].T, steps[taken], np.inf)
    steps[0] = np.inf
    labels = reports.labels.reshape(taken.shape)
    return Lanes(
        reports=reports, labels=labels, weights=weights[kept].T, steps=steps, kinds=kinds[taken], runs=runs[taken]
    )
