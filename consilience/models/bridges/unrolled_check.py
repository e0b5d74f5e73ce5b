"""Check answers over time against pgmpy, on the unrolled chain."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.core.wording import show
from consilience.inference.reference import Reference
from consilience.models.bridges.pgmpy_chain import unrolled
from consilience.models.bridges.pgmpy_network import graph_of
from consilience.models.engines.bayes import Tempering
from consilience.models.engines.over_time import TimeEngine
from consilience.models.model import CLASS_NODE

# pgmpy takes time that grows as the square of a recording's length, and multiplies plain floats.
MAX_ROWS = 50


def check_recordings(engine: TimeEngine, batch: Batch) -> xr.Dataset:
    """Given the weights that health leaves the sources, have pgmpy fuse each row and then the whole chain."""
    model, chain, recordings = engine.engine.model, engine.monitor.chain, engine.recordings
    for name, rows in zip(recordings.names.tolist(), recordings.stops - recordings.starts, strict=True):
        if rows > MAX_ROWS:
            raise ValueError(
                f"The recording {show(name)} has {rows:,} rows, but cross_check unrolls at most {MAX_ROWS}. Give it "
                "shorter stretches."
            )
    ordered, followed = engine.followed(batch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        given = engine.engine.evidence(ordered, Tempering(judged=followed.judged))
    network, alone = graph_of(model).to_pgmpy(), np.empty_like(followed.alone)
    for row in range(batch.rows):
        vectors = {leaf: _vector(values.iloc[row], network.states[leaf]) for leaf, values in given.evidence.items()}
        heard = {leaf: vector for leaf, vector in vectors.items() if vector.sum() > 0}
        nu = {leaf: float(given.nu[leaf].iloc[row]) for leaf in heard}
        alone[row] = Reference(network, heard, nu).posterior(CLASS_NODE)
    # A row that rules out every class gets the prior.
    alone = np.where(np.isnan(alone), model.prior, alone)

    theirs, classes = np.empty_like(alone), model.classes.tolist()
    for start, stop in zip(recordings.starts, recordings.stops, strict=True):
        network, witnessed = unrolled(chain, classes, engine.steps[start:stop]), dict[Hashable, Floats]()
        for row in range(start, stop):
            novelty = 1 - (1 - chain.novelty) * followed.link[row]
            witnessed[f"{CLASS_NODE}[{row - start}]"] = (alone[row] / chain.prior) ** novelty
        whole = Reference(network, witnessed, {})
        for row, node in enumerate(witnessed):
            so_far = dict(list(witnessed.items())[: row + 1])
            reference = whole if engine.stretches is None else Reference(network, so_far, {})
            theirs[start + row] = reference.posterior(node)
    heard_at_all = np.minimum(followed.judged.weights.sum(axis=0), 1)[:, None]
    reliance = heard_at_all * chain.reliance + (1 - heard_at_all) * chain.blind_reliance
    answers = reliance * theirs + (1 - reliance) * alone
    errors = recordings.restored(np.abs(answers - followed.judged.probability).max(axis=1))
    variables = {
        "max_error": ((), errors.max(initial=0)),
        "posterior_error": (("sample", "node"), errors[:, None]),
        "checked": ("sample", np.ones(batch.rows, dtype=bool)),
    }
    return xr.Dataset(variables, {"node": [CLASS_NODE]}).assign_coords(batch.coordinate())


def _vector(value: Any, states: list[Any]) -> Floats:
    """Write a state out as a vector. A missing one gives zeros or NaN."""
    if np.ndim(value):
        return np.asarray(value, dtype=float)
    return np.array([value is not None and state == value for state in states], dtype=float)
