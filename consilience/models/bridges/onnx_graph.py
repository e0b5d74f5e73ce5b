"""Trace a fitted model into an ONNX graph. The formulas are those of `trust` and `sequences`, run on ndonnx arrays."""

import json
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from consilience import __version__
from consilience.core.extras import needing
from consilience.models.bridges.onnx_sources import describe, like, report
from consilience.models.model import FittedModel
from consilience.models.sequences.step import State, first_state, step
from consilience.models.trust.explanation import WORTH_DISPUTING, faults_of
from consilience.models.trust.messages import combine, exponents, log_messages
from consilience.models.trust.reports import Reports

with needing("onnx"):
    import ndonnx

METADATA_KEY = "consilience"
RESERVED = "probability", "fault"
RESERVED_OVER_TIME = "state", "elapsed", "next_state"


def description(model: FittedModel) -> dict[str, Any]:
    sources = [describe(name, source, model.classes) for name, source in model.sources.items()]
    trust, about = model.trust, dict[str, Any]()
    # A source is the suspect once its fault passes the first number. The second ranks those that do.
    for source, alarm, sound in zip(sources, trust.alarm, (1 - trust.fault_rate) * (1 - trust.allowance), strict=True):
        source |= {"suspect_above": 1 - (1 - alarm) * sound if sound > WORTH_DISPUTING else 1, "usually_sound": sound}
    if model.chain is not None:
        size = sum(part.size for part in first_state(model.chain)) + sum(len(source["fields"]) for source in sources)
        about = {"state_size": size, "interval": model.chain.interval}
    return {"version": __version__, "classes": model.classes.tolist(), "sources": sources, **about}


def graph(model: FittedModel, about: Mapping[str, Any]) -> Any:
    """Return the `onnx.ModelProto`, with `about` in its metadata."""
    widths = {source["name"]: len(source["fields"]) for source in about["sources"]}
    widths |= {} if model.chain is None else {"state": about["state_size"], "elapsed": 1}
    inputs = {name: ndonnx.argument(shape=("rows", width), dtype=ndonnx.float32) for name, width in widths.items()}
    readings = [inputs[name] for name in model.sources]
    numbers = like(readings[0], model.numbers)
    by_source = [
        report(s, values, len(model.classes)) for s, values in zip(model.sources.values(), readings, strict=True)
    ]
    reports = Reports.of(by_source, numbers.tables, numbers.trust.class_shares)
    if model.chain is None:
        nu, alone = exponents(numbers.trust, reports.present)
        messages = log_messages(numbers.trust, reports.probabilities, alone, least=0.0)
        fault = faults_of(numbers, reports, messages, nu)
        outputs = {"probability": ndonnx.exp(combine(numbers, reports, messages, nu)), "fault": fault}
    else:
        outputs = _one_step(model, numbers, reports, inputs)
    proto = ndonnx.build(inputs, outputs)
    proto.producer_name, proto.producer_version = "consilience", __version__
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(about, default=str, allow_nan=False))
    return proto


def _one_step(model: FittedModel, numbers: Any, reports: Reports, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The state is the filter's, flattened, and then each source's last reading. All zeros start a recording."""
    assert model.chain is not None
    readings, first = [inputs[name] for name in model.sources], first_state(model.chain)
    parts = [*(part.ravel() for part in first), *(np.full(values.shape[1], np.nan) for values in readings)]
    flat = ndonnx.where(inputs["state"][:, :1] > 0, inputs["state"], like(readings[0], np.concatenate(parts)))
    cut = [flat[:, start:stop] for start, stop in pairwise(accumulate(map(len, parts), initial=0))]
    state = State(*(ndonnx.reshape(part, (-1, *shaped.shape[1:])) for part, shaped in zip(cut, first, strict=False)))
    pairs = list(zip(readings, cut[len(first) :], strict=True))
    repeated = [ndonnx.all((now == last) | (ndonnx.isnan(now) & ndonnx.isnan(last)), axis=1) for now, last in pairs]
    elapsed = inputs["elapsed"][:, 0]
    steps = ndonnx.where(ndonnx.isnan(elapsed), 1.0, elapsed / (model.chain.interval or 1.0))
    chain = like(readings[0], model.chain)
    state, probability, health = step(numbers, chain, state, reports, ndonnx.stack(repeated, axis=1), steps)
    kept = [ndonnx.reshape(part, (-1, shaped.size)) for part, shaped in zip(state, first, strict=True)]
    kept += [ndonnx.where(reports.present[source, :, None], *pair) for source, pair in enumerate(pairs)]
    fault = ndonnx.where(ndonnx.matrix_transpose(reports.present), 1 - health[..., 0], 0.0)
    return {"probability": probability, "fault": fault, "next_state": ndonnx.concat(kept, axis=1)}
