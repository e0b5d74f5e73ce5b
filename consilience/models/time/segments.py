"""A bounded sample of the training recordings, cut to one length so that NumPy can filter them in parallel."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Final, Self

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.constants import TERM_GAIN
from consilience.models.learning.failures import Simulator
from consilience.models.learning.rows import most_kept
from consilience.models.learning.significance import wins
from consilience.models.learning.state import TrainingState
from consilience.models.time import step, sweeps
from consilience.models.time.chain import Chain
from consilience.models.time.recordings import Recordings
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

#: The recordings are cut into segments of this length, which bounds the number of iterations of the Python loops.
SEGMENT_ROWS: Final = 128

# The losses of consecutive rows are autocorrelated, so standard errors are taken over blocks of this many.
_BLOCK_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Segments:
    """Arrays are (rows, segments, ...), and `reports` has the same rows flattened. Only labelled rows have a weight."""

    reports: Reports
    labels: Integers
    weights: Floats
    steps: Floats
    kinds: Integers
    runs: Integers
    #: Which readings were carried forward from an earlier row, or None if none was.
    held: Booleans | None = None
    #: The (segments, sources) in which a fault is simulated.
    failed: Booleans | bool = False

    def evidence(self, parameters: Parameters) -> Floats:
        """Return each source's likelihood ratios as the only source, after one leading row of ones."""
        flat = step.evidence_alone(parameters.trust, self.reports.probabilities, self.reports.present).swapaxes(0, 1)
        evidence = flat.reshape(*self.runs.shape, -1)
        return np.concatenate([np.ones_like(evidence[:1]), evidence])

    def row_posterior(self, parameters: Parameters, weight: Floats | None = None) -> Floats:
        weight = np.ones(self.runs.shape) if weight is None else weight
        posterior = step.row_posterior(parameters, self.reports, weight.reshape(self.labels.size, -1).T)
        return np.asarray(posterior.reshape(*self.labels.shape, -1))

    def chain_input(self, chain: Chain, parameters: Parameters, row: Floats, weight: Floats | float = 1.0) -> Floats:
        """Return the rows' posterior `row`, without the carried-forward readings that are in the chain already."""
        if self.held is None:
            return row
        return self.row_posterior(parameters, weight * (1 - self.held * step.links(chain, self.steps)[0][..., None]))

    def health(self, chain: Chain, shares: Floats, evidence: Floats) -> Floats:
        """Return each source's smoothed health. `evidence` comes from the method of that name."""
        inputs = sweeps.HealthEvidence(evidence, self.kinds, self.runs, *step.links(chain, self.steps))
        start = step.first_state(chain, self.labels.shape[1]).health
        forward = sweeps.filter_health(chain, shares, inputs, start.copy())
        backward = sweeps.filter_health(chain.backwards(), shares, inputs, start, backwards=True)
        return sweeps.smooth_health(chain, forward, backward)

    def beliefs(self, chain: Chain, row: Floats) -> Floats:
        """Return the chain's filtered and smoothed posteriors of the class."""
        link = step.links(chain, self.steps)[0]
        evidence = step.tempered(chain, row, link)
        filtered = sweeps.filter_class(chain, evidence, link, np.tile(chain.prior, (link.shape[1], 1)))
        return np.array([filtered, sweeps.smooth(chain, evidence, link, filtered)])

    def losses(self, probability: Floats) -> Floats:
        rows, segments = np.indices(self.labels.shape)
        return -np.log(np.maximum(probability[..., rows, segments, self.labels], LEAST_MESSAGE))

    def mean(self, values: Array) -> float:
        return float(np.average(values, weights=self.weights))

    def wins(self, gains: Floats) -> bool:
        """Tell whether the rows' gains in log loss are significant."""
        rows, segments = np.indices(gains.shape)
        blocks = rows // _BLOCK_ROWS * gains.shape[1] + segments
        return wins(gains.ravel(), self.weights.ravel(), TERM_GAIN, blocks=blocks.ravel())

    def with_faults(self, order: Integers, seed: int) -> Self:
        """Simulate faults: in each segment, up to half of the sources replay their reports from another time.

        `order` ranks the sources by name, so that the result does not depend on the order of the columns.
        """
        rows, segments, sources = self.runs.shape
        # The simulator needs the rows in time order, which runs down each segment and on into the next.
        by_time = np.arange(rows * segments).reshape(rows, segments).T.ravel()
        times = np.tile(np.arange(rows * segments), (sources, 1))
        simulator = Simulator(self.reports.take(by_time), order, np.random.default_rng(seed))
        others = simulator.failed(times, several=1, run=rows)
        donors = by_time[others][:, np.argsort(by_time)]
        kinds, runs = (
            np.take_along_axis(values.reshape(-1, sources), donors.T, axis=0).reshape(values.shape).copy()
            for values in (self.kinds, self.runs)
        )
        failed = (others != times)[:, ::rows].T
        return replace(self, reports=self.reports.from_donors(donors), kinds=kinds, runs=runs, failed=failed)


def segments_of(
    state: TrainingState, recordings: Recordings, steps: Floats, kinds: Integers, runs: Integers, held: Booleans
) -> Segments:
    """Concatenate the recordings and cut them into segments. If there are too many, labelled ones are preferred."""
    rows = state.rows
    total = recordings.rows
    # There are at least two segments, because a single one would go to the Numba kernel and trigger compilation.
    count = max(ceil(total / SEGMENT_ROWS), 2)
    length = ceil(total / count)
    positions = np.arange(count * length).reshape(count, length)
    weights = recordings.ordered(rows.weights * (rows.labels >= 0))[positions % total] * (positions < total)
    room = max(2 * most_kept(len(rows.reports), len(rows.class_counts)) // length, 2)
    priority = np.random.default_rng(state.settings.seed).random(count)
    kept = np.sort(np.lexsort((priority, ~weights.any(axis=1)))[:room])
    # The last segment is padded with the first rows, which have no weight there.
    taken = positions[kept].T % total
    reports = state.held_out(rows.take(recordings.ordered(np.arange(total))[taken.ravel()]))
    steps = np.where(total > positions[kept].T, steps[taken], np.inf)
    steps[0] = np.inf
    labels = reports.labels.reshape(taken.shape)
    return Segments(
        reports=reports,
        labels=labels,
        weights=weights[kept].T,
        steps=steps,
        kinds=kinds[taken],
        runs=runs[taken],
        held=held[taken] if held.any() else None,
    )
