"""Trace a fitted model into an ONNX graph. The formulas of the sources and of `trust` run on ndonnx arrays."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from array_api_compat import array_namespace

from consilience import __version__
from consilience.core.arrays import like
from consilience.core.extras import needing
from consilience.models.bridges.pictures import Pictures
from consilience.models.model import FittedModel
from consilience.models.sources.embedding import Embedding, judged
from consilience.models.trust.explanation import LEAST_RELIABILITY, faults_of
from consilience.models.trust.messages import combine, exponents, log_messages
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports, report_of

METADATA_KEY = "consilience"
RESERVED = "probability", "fault"
#: The extra outputs of a model that has an `Embedding`.
RECOGNITION = "known", "recognised"

#: A function that computes the graph's outputs from the model, its parameters, the reports and the graph's inputs.
Outputs = Callable[[FittedModel, Parameters, Reports, Mapping[str, Any]], dict[str, Any]]


def description(model: FittedModel, notes: Mapping[str, Any], pictures: Pictures | None) -> dict[str, Any]:
    """Return the file's metadata. A source that has an organ's name is renamed, since the picture takes that name."""
    trust = model.trust
    sources = []
    usually_sound = (1 - trust.fault_rate) * (1 - trust.allowance)
    for (name, source), alarm, sound in zip(model.sources.items(), trust.alarm, usually_sound, strict=True):
        own = f"{name}_descriptor" if pictures and name in pictures.organs else name
        about = {"name": own, "kind": type(source).__name__, **source.description(name, model.classes)}
        about |= notes.get(name, {})
        # A source is a suspect when its fault passes `suspect_above`. `usually_sound` ranks several suspects.
        threshold = 1 - (1 - alarm) * sound if sound > LEAST_RELIABILITY else 1
        sources.append(about | {"suspect_above": threshold, "usually_sound": sound})
    about = {"version": __version__, "classes": model.classes.tolist(), "sources": sources}
    return about | (pictures.description() if pictures else {})


def row_outputs(
    model: FittedModel, parameters: Parameters, reports: Reports, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Compute the outputs of a `BayesFusion` that answers row by row."""
    nu, alone = exponents(parameters.trust, reports.present)
    messages = log_messages(parameters.trust, reports.probabilities, alone, least=0.0)
    probability = array_namespace(nu).exp(combine(parameters, reports, messages, nu))
    return {"probability": probability, "fault": faults_of(parameters, reports, messages, nu)}


def graph(
    model: FittedModel,
    about: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    outputs: Outputs,
    pictures: Pictures | None,
) -> Any:
    """Return the `onnx.ModelProto`. `shapes` gives one row of each input, and `about` becomes the metadata."""
    with needing("onnx"):
        import ndonnx
        from spox._future import ValuePropBackend, value_prop_backend
    shapes = {**shapes, **(pictures.shapes if pictures else {})}
    arguments = {name: ndonnx.argument(shape=("rows", *shape), dtype=ndonnx.float32) for name, shape in shapes.items()}
    readings = {name: arguments[own["name"]] for name, own in zip(model.sources, about["sources"], strict=True)}
    # The default backend opens an ONNX Runtime session for each constant, which doubles the time to trace.
    with value_prop_backend(ValuePropBackend.REFERENCE):
        inputs = arguments | readings | (pictures.vectors(arguments, readings) if pictures else {})
        parameters = like(next(iter(inputs.values())), model.parameters)
        by_source = [report_of(source.report_array(inputs[name])) for name, source in model.sources.items()]
        reports = Reports.of(by_source, parameters.tables, parameters.trust.class_shares)
        reports = replace(
            reports, numbers={at: inputs[name] for at, name in enumerate(model.sources) if at in model.numeric}
        )
        found = _with_recognition(model, outputs(model, parameters, reports, inputs), inputs)
    found |= {organ["vector"]: inputs[organ["source"]] for organ in about.get("organs", ())}
    proto = ndonnx.build(arguments, found)
    proto.producer_name = "consilience"
    proto.producer_version = __version__
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(about, default=str, allow_nan=False))
    return proto


def _with_recognition(model: FittedModel, outputs: dict[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Spread the probability of an unknown class evenly over the classes, as `engines/recognition.py` does."""
    named = enumerate(model.sources.items())
    evidence = {
        at: source.recognition_array(inputs[name]) for at, (name, source) in named if isinstance(source, Embedding)
    }
    if not evidence:
        return outputs
    xp = array_namespace(outputs["probability"])
    odds, least = (xp.stack(parts, axis=1) for parts in zip(*evidence.values(), strict=True))
    known, unlike = judged(odds, least, like(odds, model.trust.nu_alone[list(evidence)]))
    probability = known[:, None] * outputs["probability"] + (1 - known[:, None]) / len(model.classes)
    recognised = xp.astype(~xp.any(unlike, axis=1), known.dtype)
    return outputs | {"probability": probability, "known": known, "recognised": recognised}
