"""Write a fusion as an ONNX file, once that has been seen to give the fusion's answers."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.extras import needing
from consilience.core.files import replacing
from consilience.core.numerics import Array, Floats
from consilience.core.wording import show
from consilience.models.bayes import BayesFusion
from consilience.models.bridges.onnx_sources import require_exportable

_TRIAL_ROWS = 200
# The file works in single precision, which may move a reading across the edge of a level in the odd row.
_TOLERANCE, _ROWS_OFF = 1e-3, 0.02


def export(fusion: BayesFusion, path: str | os.PathLike[str]) -> None:
    """Write a fitted `BayesFusion` as one ONNX file of standard operators. Needs the extra `onnx`.

    The graph has one float32 input for each source, named after it, of the shape (rows, fields), with NaN where it is
    missing. A category or an answer is its position in a list in the file's metadata. The outputs are `probability`
    and `fault`. A fusion that was fitted over time gives one step of its filter, with `state` and `elapsed` as further
    inputs and `next_state` as a further output.

    The file is first run on made-up rows. It is not written unless it agrees with `predict_proba`.
    """
    if not isinstance(fusion, BayesFusion):
        raise ValueError(f"A {type(fusion).__name__} cannot be exported. Fit a BayesFusion on the same sources.")
    for name, source in fusion.sources_.items():
        require_exportable(name, source)
    from consilience.models.bridges import onnx_graph

    with needing("onnx"):
        import onnxruntime

    model = fusion.model_
    for name in set(model.sources) & {*onnx_graph.RESERVED, *(onnx_graph.RESERVED_OVER_TIME if model.chain else ())}:
        raise ValueError(f"Source {show(name)} cannot be exported under that name, which the graph needs. Rename it.")
    about = onnx_graph.description(model)
    content = onnx_graph.graph(model, about).SerializeToString()
    _require_agreement(fusion, about, onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]))
    with replacing(path) as partial:
        partial.write_bytes(content)


def _require_agreement(fusion: BayesFusion, about: Mapping[str, Any], session: Any) -> None:
    rng, timed = np.random.default_rng(0), "state_size" in about
    pairs = zip(about["sources"], fusion.sources_.values(), strict=True)
    inputs = {described["name"]: _made_up(described, source, rng) for described, source in pairs}
    X = {described["name"]: _as_python(described, inputs[described["name"]]) for described in about["sources"]}
    inputs = {name: values.astype(np.float32) for name, values in inputs.items()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        expected = fusion.predict_proba(X, sequences=np.zeros(_TRIAL_ROWS) if timed else None, look_ahead=not timed)
    found = _followed(session, inputs, about["state_size"]) if timed else session.run(["probability"], inputs)[0]
    off = ~(np.abs(found - expected).max(axis=1) <= _TOLERANCE)
    if off.mean() > _ROWS_OFF or np.isnan(found).any():
        raise ValueError(
            f"The exported graph differs from the fusion in {off.sum()} of {_TRIAL_ROWS} trial rows, so nothing was "
            "written. It works in single precision: if a reading varies only in its later digits, as a time stamp "
            "does, subtract its offset and fit again."
        )


def _followed(session: Any, inputs: Mapping[str, Array], state_size: int) -> Floats:
    state, usual, answers = np.zeros((1, state_size), np.float32), np.full((1, 1), np.nan, np.float32), []
    for row in range(_TRIAL_ROWS):
        given = {name: values[row : row + 1] for name, values in inputs.items()} | {"state": state, "elapsed": usual}
        probability, state = session.run(["probability", "next_state"], given)
        answers.append(probability[0])
    return np.array(answers)


def _made_up(described: Mapping[str, Any], source: Any, rng: np.random.Generator) -> Floats:
    """Return plausible readings as the graph takes them, with a fifth of them missing."""
    shape = _TRIAL_ROWS, len(described["fields"])
    if "states" in described:
        values = rng.integers(len(described["states"]), size=shape).astype(float)
        if shape[1] > 1:
            values[:, 1] = rng.choice(np.append(source.edges_, np.nan), _TRIAL_ROWS)
    elif "scale" in described:
        values = rng.normal(scale=3, size=shape)
        values = values if described["scale"] == "logit" else 1 / (1 + np.exp(values))
    elif described["kind"] == "Measurement":
        values = rng.choice(source.typical_readings(), shape)
    elif (classifier := source.estimator_) is not None:
        values = rng.choice(classifier.landmarks_, _TRIAL_ROWS) + rng.normal(scale=0.3, size=shape)
        values = values * classifier.scale_ + classifier.mean_
        values = np.where(classifier.rooted_, values * np.abs(values), values)
    else:
        values = np.zeros(shape)
    return np.where(rng.random((_TRIAL_ROWS, 1)) < 0.2, np.nan, values)


def _as_python(described: Mapping[str, Any], values: Floats) -> Any:
    if "states" in described:
        named = np.array([*described["states"], None], dtype=object)[np.nan_to_num(values[:, 0], nan=-1).astype(int)]
        return named if values.shape[1] == 1 else np.column_stack([named, values[:, 1]])
    return pd.DataFrame(values, columns=described["fields"]) if "scale" in described and values.shape[1] > 1 else values
