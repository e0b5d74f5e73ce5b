"""The reference answers over time for `cross_check`, from pgmpy on the unrolled chain."""

import numpy as np

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.core.wording import show
from consilience.inference.reference import Reference
from consilience.models.model import CLASS_NODE
from consilience.models.reference.rows import PlainRow, message_network
from consilience.models.time.declaration import unrolled
from consilience.models.time.engine import TimeEngine

# pgmpy's time is quadratic in a recording's length, and its products of plain floats underflow in long ones.
MAX_ROWS = 50


def plain_probabilities(engine: TimeEngine, batch: Batch) -> Floats:
    """Have pgmpy fuse each row and then the whole chain, given the health filter's weights and links."""
    model, chain, recordings = engine.engine.model, engine.monitor.chain, engine.recordings
    for name, length in zip(recordings.names.tolist(), recordings.stops - recordings.starts, strict=True):
        if length > MAX_ROWS:
            raise ValueError(
                f"The recording {show(name)} has {length:,} rows, but cross_check unrolls at most {MAX_ROWS}. Give it "
                "shorter stretches."
            )
    ordered, trace = engine.trace(batch)
    weights = trace.weighted.weights.T
    network = message_network(model)
    fitted = np.full(len(model.sources), np.nan)
    plain = [PlainRow(model, network, ordered, row, fitted, None, weights[row]) for row in range(batch.rows)]
    by_row = np.array([row.posterior() for row in plain]).reshape(trace.per_row.shape)
    chain_input = by_row
    if recordings.held:
        fresh_weights = weights * (1 - recordings.held_by(model.sources) * np.nan_to_num(trace.link)[:, None])
        rows = (PlainRow(model, network, ordered, row, fitted, None, own) for row, own in enumerate(fresh_weights))
        chain_input = np.array([row.posterior() for row in rows])

    beliefs = np.empty_like(by_row)
    for start, stop in zip(recordings.starts, recordings.stops, strict=True):
        # A duplicate record, whose link is NaN, gets the posterior of its first copy.
        is_new = ~np.isnan(trace.link[start:stop])
        new = start + np.flatnonzero(is_new)
        links = chain.persistence ** np.maximum(np.floor(engine.steps[new] - 0.5), 0)
        network = unrolled(chain, model.classes.tolist(), links.tolist())
        novelty = 1 - (1 - chain.novelty) * links[:, None]
        evidence = [
            (f"{CLASS_NODE}[{at}]", vector) for at, vector in enumerate((chain_input[new] / chain.prior) ** novelty)
        ]
        whole = Reference(network, dict(evidence), {})
        for at, (node, _) in enumerate(evidence):
            reference = whole if engine.stretches is None else Reference(network, dict(evidence[: at + 1]), {})
            beliefs[new[at] : stop] = reference.posterior(node)
    presence = np.minimum(weights.sum(axis=1), 1)[:, None]
    reliance = presence * chain.reliance + (1 - presence) * chain.blind_reliance
    answers = map(PlainRow.allowing_for_unknown, plain, reliance * beliefs + (1 - reliance) * by_row)
    return recordings.restored(np.reshape(list(answers), by_row.shape))
