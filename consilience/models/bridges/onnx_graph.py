"""Trace a fitted model into an ONNX graph. The formulas of the sources and of `trust` run on ndonnx arrays."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from array_api_compat import array_namespace

from consilience import __version__
from consilience.core.arrays import like
from consilience.core.extras import needing
from consilience.models.model import FittedModel
from consilience.models.trust.explanation import LEAST_RELIABILITY, faults_of
from consilience.models.trust.messages import combine, exponents, log_messages
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports, report_of

METADATA_KEY = "consilience"
RESERVED = "probability", "fault"

#: From the model, its parameters, the sources' reports and the graph's inputs, to the graph's outputs.
Outputs = Callable[[FittedModel, Parameters, Reports, Mapping[str, Any]], dict[str, Any]]


def description(model: FittedModel) -> dict[str, Any]:
    trust = model.trust
    sources = []
    usually_sound = (1 - trust.fault_rate) * (1 - trust.allowance)
    for (name, source), alarm, sound in zip(model.sources.items(), trust.alarm, usually_sound, strict=True):
        about = {"name": name, "kind": type(source).__name__, **source.description(name, model.classes)}
        # A source is the suspect once its fault passes the first number. The second ranks those that do.
        threshold = 1 - (1 - alarm) * sound if sound > LEAST_RELIABILITY else 1
        sources.append(about | {"suspect_above": threshold, "usually_sound": sound})
    return {"version": __version__, "classes": model.classes.tolist(), "sources": sources}


def row_outputs(
    model: FittedModel, parameters: Parameters, reports: Reports, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    nu, alone = exponents(parameters.trust, reports.present)
    messages = log_messages(parameters.trust, reports.probabilities, alone, least=0.0)
    probability = array_namespace(nu).exp(combine(parameters, reports, messages, nu))
    return {"probability": probability, "fault": faults_of(parameters, reports, messages, nu)}


def graph(model: FittedModel, about: Mapping[str, Any], widths: Mapping[str, int], outputs: Outputs) -> Any:
    """Return the `onnx.ModelProto` whose inputs have these `widths`, with `about` in its metadata."""
    with needing("onnx"):
        import ndonnx
    inputs = {name: ndonnx.argument(shape=("rows", width), dtype=ndonnx.float32) for name, width in widths.items()}
    parameters = like(next(iter(inputs.values())), model.parameters)
    by_source = [report_of(source.report_array(inputs[name])) for name, source in model.sources.items()]
    reports = Reports.of(by_source, parameters.tables, parameters.trust.class_shares)
    proto = ndonnx.build(inputs, outputs(model, parameters, reports, inputs))
    proto.producer_name = "consilience"
    proto.producer_version = __version__
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(about, default=str, allow_nan=False))
    return proto
