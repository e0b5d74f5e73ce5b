"""The engine for recordings. It judges the sources, has the compiled graph fuse each row, and then runs the chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.numerics import Booleans, Floats
from consilience.models.data.recordings import Recordings, read_recordings
from consilience.models.engines.base import Engine
from consilience.models.engines.bayes import BayesEngine, Tempering
from consilience.models.engines.episodes import episodes
from consilience.models.engines.judged import Judged
from consilience.models.engines.monitor import Heard, Links, Monitor, StreamState
from consilience.models.engines.result import labels_variable
from consilience.models.model import FittedModel
from consilience.models.sequences import step, sweeps
from consilience.models.sequences.chain import CONDITIONS, Chain

#: Consecutive rows, and the state from which the filter goes on into them.
Stretch = tuple[slice, StreamState]


class Followed(NamedTuple):
    """Everything that is worked out on the way to the answer, which is `judged.probability`."""

    judged: Judged
    present: Booleans
    health: Floats
    alone: Floats
    link: Floats


def chain_of(model: FittedModel) -> Chain:
    if model.chain is None:
        raise ValueError("This fusion was fitted row by row, and knows nothing of time. Call fit(X, y, sequences=...).")
    return model.chain


def require_fitted_exponents(nu: Any, normalise: Any) -> None:
    if nu is not None or normalise is not None:
        raise ValueError("Over time the exponents follow the sources' health. Leave out nu and normalise.")


def require_clock(chain: Chain, *, dated: bool) -> None:
    """Refuse time stamps that cannot be compared with those of training."""
    if chain.interval is None:
        raise ValueError(
            "This fusion was fitted without time stamps, so it cannot tell a gap from the usual wait. Give times to "
            "fit too, or leave them out here."
        )
    if dated != chain.dated:
        given, fitted = ("dates", "numbers") if dated else ("numbers", "dates")
        raise ValueError(f"The time stamps are {given}, but were {fitted} in fit. Give {fitted}.")


def follow(
    engine: BayesEngine,
    monitor: Monitor,
    batch: Batch,
    heard: Heard,
    steps: Floats,
    stretches: Sequence[Stretch] | None,
    prior: Floats | None = None,
) -> Followed:
    """Filter the `stretches`, whose states are brought up to date, or smooth the whole batch if there are none."""
    chain, (count, sources) = monitor.chain, heard.present.shape
    links = Links(np.isinf(steps), *step.links(chain, steps[:, None]))
    if stretches is None:
        health = monitor.smoothed(heard, links)
    else:
        health = np.empty((count, sources, 3))
        for rows, state in stretches:
            monitor.filtered(heard, links, rows, state, health)
    weights, answer = np.empty((sources, count)), np.empty((count, 1, len(chain.prior)))
    belief = np.empty_like(answer)

    def weigh(rows: slice) -> None:
        weights[:, rows] = (step.weights(chain, health[rows, :, 0]) * heard.present[rows]).T

    def temper(rows: slice) -> None:
        answer[rows] = step.tempered(chain, alone[rows, None], links.label[rows])

    def blend(rows: slice) -> None:
        answer[rows, 0] = step.blended(chain, belief[rows, 0], alone[rows], weights[:, rows].sum(axis=0))

    _in_chunks(weigh, count, sources)
    alone = engine.judged_rows(batch, Judged(heard.reports, weights), prior)
    # The answer's array first holds the chain's evidence.
    _in_chunks(temper, count, len(chain.prior))
    for rows, state in stretches or [(slice(0, count), StreamState.blank(chain))]:
        sweeps.follow(chain, answer[rows], links.label[rows], state.belief, belief[rows])
    if stretches is None:
        belief = sweeps.smooth(chain, answer, links.label, belief)
    _in_chunks(blend, count, len(chain.prior))
    return Followed(Judged(heard.reports, weights, answer[:, 0]), heard.present, health, alone, links.label[:, 0])


def _in_chunks(work: Callable[[slice], None], rows: int, width: int) -> None:
    """Keep the work's temporary arrays small enough for the processor's cache."""
    if rows == 1:
        work(slice(0, 1))
    else:
        for_chunks(work, rows, 16 * width)


def lasting_fault(followed: Followed) -> Floats:
    """As without time, a source that is missing has no fault."""
    fault = followed.health[..., 1] + followed.health[..., 2]
    fault *= followed.present
    return fault


@dataclass(frozen=True)
class TimeEngine(Engine):
    """Answers for one call's `recordings`. It filters the `stretches`, or looks ahead if there are none."""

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
        stretches = None if look_ahead else [(slice(0, recordings.rows), StreamState.blank(chain))]
        return cls(engine, Monitor(engine.model, chain), recordings, recordings.steps(chain.interval), stretches, prior)

    def probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        batch, followed = self.followed(batch)
        batch.ledger.warn()
        return self.recordings.restored(np.asarray(followed.judged.probability))

    def infer(self, batch: Batch) -> xr.Dataset:
        model, chain, order = self.engine.model, self.monitor.chain, self.recordings.order
        batch, followed = self.followed(batch)
        # Explaining runs the graph again, which then notes whatever it had to note.
        batch.ledger.notes.clear()
        result = self.engine.infer(batch, Tempering(judged=followed.judged), self.prior)
        path = result["decision"].to_numpy()
        if self.stretches is None and batch.rows:
            path = model.classes[sweeps.likeliest_path(chain, followed.alone, followed.link)]
        index = batch.index.to_flat_index()
        result = result.assign_coords(condition=list(CONDITIONS)).assign(
            present=(("sample", "source"), followed.present),
            fault=(("sample", "source"), lasting_fault(followed)),
            health=(("sample", "source", "condition"), followed.health),
            path=labels_variable("sample", path),
            episodes=episodes(followed.health, self.recordings, index, list(model.sources)),
        )
        return result if order is None else result.isel(sample=np.argsort(order))

    def followed(self, batch: Batch) -> tuple[Batch, Followed]:
        """Put the rows in the order of the recordings, and follow them."""
        batch = batch if self.recordings.order is None else batch.take(self.recordings.order)
        heard = self.monitor.hear(batch)
        batch.ledger.warn()
        return batch, follow(self.engine, self.monitor, batch, heard, self.steps, self.stretches, self.prior)
