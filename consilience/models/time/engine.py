"""The engine for recordings. It estimates the sources' health, fuses each row, and then runs the chain of the class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Booleans, Floats
from consilience.models.engines.base import Engine
from consilience.models.engines.bayes import BayesEngine
from consilience.models.engines.overrides import Overrides, WeightedReports
from consilience.models.model import FittedModel
from consilience.models.time import step, sweeps
from consilience.models.time.chain import CONDITIONS, Chain
from consilience.models.time.episodes import episodes
from consilience.models.time.monitor import Monitor, Observed, StreamState
from consilience.models.time.recordings import Recordings, read_recordings

#: A warning about the sampling interval needs this many intervals, with a median that differs from that of training by
#: this factor.
PACE_WAITS = _PACE_FACTOR = 10
#: Some consecutive rows, and the state of the filter before the first of them.
Stretch = tuple[slice, StreamState]


class Trace(NamedTuple):
    """The intermediate results over some rows. The final answer is `weighted.probability`."""

    weighted: WeightedReports
    present: Booleans
    health: Floats
    #: Each row's posterior from its own reports.
    per_row: Floats
    link: Floats
    #: The same without the carried-forward readings that have entered the chain already.
    chain_input: Floats


def chain_of(model: FittedModel) -> Chain:
    if model.chain is None:
        raise ValueError(
            "This fusion was fitted row by row, so it has no model of time. Call fit(X, y, sequences=...)."
        )
    return model.chain


def require_fitted_exponents(nu: Any, normalise: Any) -> None:
    if nu is not None or normalise is not None:
        raise ValueError("Over time the exponents follow the sources' health. Leave out nu and normalise.")


def require_clock(chain: Chain, *, dated: bool) -> None:
    """Refuse time stamps that cannot be compared with those of training."""
    if chain.interval is None:
        raise ValueError(
            "This fusion was fitted without time stamps, so it does not know the usual interval between rows. Give "
            "times to fit too, or leave them out here."
        )
    if dated != chain.dated:
        given, fitted = ("dates", "numbers") if dated else ("numbers", "dates")
        raise ValueError(f"The time stamps are {given}, but were {fitted} in fit. Give {fitted}.")


def remarks_on_pace(steps: Floats) -> list[str]:
    """Warn if the median interval is far from that of training, as it is if time stamps are in another unit."""
    waits = steps[(steps > 0) & (steps < np.inf)]
    if len(waits) < PACE_WAITS or 1 / _PACE_FACTOR < (usual := np.median(waits[: 10**4])) < _PACE_FACTOR:
        return []
    return [
        f"The median interval between these rows is {usual:.3g} times that in fit, so the learned transitions do not "
        "apply to them. Give times in the same unit as in fit, or fit on recordings with this sampling rate."
    ]


def run_chain(
    engine: BayesEngine,
    monitor: Monitor,
    batch: Batch,
    observed: Observed,
    steps: Floats,
    stretches: Sequence[Stretch] | None,
    prior: Floats | None = None,
    held: Booleans | None = None,
) -> Trace:
    """Filter the `stretches` and update their states in place, or smooth the whole batch if there are none.

    `held` marks the (rows, sources) readings that were carried forward from an earlier row. They count in their own
    row's posterior, but not as repeats, and they enter the chain only as far as its link to the row before has decayed.
    """
    chain = monitor.chain
    count, sources = observed.present.shape
    whole = [(slice(0, count), StreamState.blank(chain))] if stretches is None else stretches
    links = monitor.links(observed, steps, whole)
    if held is not None:
        links = links._replace(new=links.new & ~held)
    if stretches is None:
        health = monitor.smoothed(observed, links)
    else:
        health = np.empty((count, sources, 3))
        for rows, state in stretches:
            monitor.filtered(observed, links, rows, state, health)
    weights, answer = np.empty((sources, count)), np.empty((count, 1, len(chain.prior)))
    belief = np.empty_like(answer)

    def weigh(rows: slice) -> None:
        weights[:, rows] = (step.weights(chain, health[rows, :, 0]) * observed.present[rows]).T

    def temper(rows: slice) -> None:
        answer[rows] = step.tempered(chain, chain_input[rows, None], links.label[rows])

    def blend(rows: slice) -> None:
        answer[rows, 0] = step.blended(chain, belief[rows, 0], per_row[rows], weights[:, rows].sum(axis=0))

    _in_chunks(weigh, count, sources)
    chain_input = per_row = engine.fuse_weighted(batch, WeightedReports(observed.reports, weights), prior)
    if held is not None:
        fresh = 1 - held * np.nan_to_num(links.label)
        chain_input = engine.fuse_weighted(batch, WeightedReports(observed.reports, weights * fresh.T), prior)
    # To save memory, `answer` holds the chain's evidence until `blend` overwrites it.
    _in_chunks(temper, count, len(chain.prior))
    for rows, state in whole:
        sweeps.filter_class(chain, answer[rows], links.label[rows], state.belief, belief[rows])
    if stretches is None:
        belief = sweeps.smooth(chain, answer, links.label, belief)
    _in_chunks(blend, count, len(chain.prior))
    weighted = WeightedReports(observed.reports, weights, answer[:, 0])
    return Trace(weighted, observed.present, health, per_row, links.label[:, 0], chain_input)


def _in_chunks(work: Callable[[slice], None], rows: int, width: int) -> None:
    """Keep the work's temporary arrays small enough for the processor's cache."""
    for_chunks(work, rows, 16 * width)


def lasting_fault(trace: Trace) -> Floats:
    """Return the probability that each source has failed. As without time, it is 0 where the source is missing."""
    fault = trace.health[..., 1] + trace.health[..., 2]
    fault *= trace.present
    return fault


@dataclass(frozen=True)
class TimeEngine(Engine):
    """The engine for one call's `recordings`. It filters the `stretches`, or smooths if there are none."""

    engine: BayesEngine
    monitor: Monitor
    recordings: Recordings
    steps: Floats
    stretches: Sequence[Stretch] | None
    prior: Floats | None = None

    @classmethod
    def of(
        cls,
        engine: BayesEngine,
        batch: Batch,
        sequences: Any,
        times: Any,
        look_ahead: bool,
        prior: Floats | None = None,
    ) -> "TimeEngine":
        chain = chain_of(engine.model) if prior is None else chain_of(engine.model).with_prior(prior)
        recordings = read_recordings(sequences, times, batch)
        if recordings.times is not None:
            require_clock(chain, dated=recordings.dated)
        steps = recordings.steps(chain.interval)
        batch.ledger.remarks += remarks_on_pace(steps)
        stretches = None if look_ahead else [(slice(0, recordings.rows), StreamState.blank(chain))]
        return cls(engine, Monitor(engine.model, chain), recordings, steps, stretches, prior)

    def probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        batch, trace = self.trace(batch)
        return self.recordings.restored(np.asarray(trace.weighted.probability))

    def infer(self, batch: Batch) -> xr.Dataset:
        model, chain, order = self.engine.model, self.monitor.chain, self.recordings.order
        batch, trace = self.trace(batch)
        result = self.engine.infer(batch, Overrides(weighted=trace.weighted), self.prior)
        path = result["decision"].to_numpy()
        if self.stretches is None and batch.rows:
            path = model.classes[
                sweeps.likeliest_path(chain, trace.chain_input if chain.reliance else trace.per_row, trace.link)
            ]
        index = batch.index.to_flat_index()
        result = result.assign_coords(condition=list(CONDITIONS)).assign(
            present=(("sample", "source"), trace.present),
            fault=(("sample", "source"), lasting_fault(trace)),
            health=(("sample", "source", "condition"), trace.health),
            path=labels_variable("sample", path),
            episodes=episodes(trace.health, self.recordings, index, list(model.sources)),
        )
        return result if order is None else result.isel(sample=np.argsort(order))

    def trace(self, batch: Batch) -> tuple[Batch, Trace]:
        """Sort the rows by recording, and run the chain over them."""
        batch = batch if self.recordings.order is None else batch.take(self.recordings.order)
        observed = self.monitor.observe(batch)
        held = self.recordings.held_by(self.engine.model.sources) if self.recordings.held else None
        trace = run_chain(self.engine, self.monitor, batch, observed, self.steps, self.stretches, self.prior, held)
        return batch, trace
