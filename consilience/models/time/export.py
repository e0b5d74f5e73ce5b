"""One step of the filter as the outputs of an exported graph."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like
from consilience.models.model import FittedModel
from consilience.models.time.chain import Chain
from consilience.models.time.step import State, first_state, step
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

#: The names of the two extra inputs and the extra output of a graph that filters.
RESERVED = "state", "elapsed", "next_state"


def step_description(chain: Chain, fields: int) -> dict[str, Any]:
    """Return the filter's metadata. `fields` is the total number of input columns of all sources."""
    return {"state_size": sum(part.size for part in first_state(chain)) + fields, "interval": chain.interval}


def step_outputs(
    model: FittedModel, parameters: Parameters, reports: Reports, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Trace one step of the filter.

    The input `state` has the flattened `step.State`, and then each source's last reading. All zeros start a recording.
    """
    xp = array_namespace(inputs["state"])
    readings = [inputs[name] for name in model.sources]
    first = first_state(model.chain)
    parts = [*(part.ravel() for part in first), *(np.full(values.shape[1], np.nan) for values in readings)]
    flat = xp.where(inputs["state"][:, :1] > 0, inputs["state"], like(readings[0], np.concatenate(parts)))
    cut = [flat[:, start:stop] for start, stop in pairwise(accumulate(map(len, parts), initial=0))]
    state = State(*(xp.reshape(part, (-1, *shaped.shape[1:])) for part, shaped in zip(cut, first, strict=False)))
    pairs = list(zip(readings, cut[len(first) :], strict=True))
    repeated = [xp.all((now == last) | (xp.isnan(now) & xp.isnan(last)), axis=1) for now, last in pairs]
    elapsed = inputs["elapsed"][:, 0]
    steps = xp.where(xp.isnan(elapsed), 1.0, elapsed / (model.chain.interval or 1.0))
    chain = like(readings[0], model.chain)
    state, probability, health = step(parameters, chain, state, reports, xp.stack(repeated, axis=1), steps)
    kept = [xp.reshape(part, (-1, shaped.size)) for part, shaped in zip(state, first, strict=True)]
    kept += [xp.where(reports.present[source, :, None], *pair) for source, pair in enumerate(pairs)]
    fault = xp.where(xp.matrix_transpose(reports.present), 1 - health[..., 0], 0.0)
    return {"probability": probability, "fault": fault, "next_state": xp.concat(kept, axis=1)}
