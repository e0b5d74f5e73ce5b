"""Write a `NumberFusion` as an ONNX file, by running the formulas of `model.py` on ndonnx arrays."""

import json

import numpy as np

from consilience import __version__
from consilience.core.aliases import FilePath
from consilience.core.extras import needing
from consilience.core.files import replacing
from consilience.core.wording import show
from consilience.models.bridges.onnx_graph import METADATA_KEY
from consilience.models.numbers.model import NumberModel

LEVEL = 0.9
_OUTPUTS = "estimate", "lower", "upper", "fault"
_TRIAL_ROWS = 200
# Rounding the readings to single precision may move the outputs by this fraction of the interval's width.
_TOLERANCE = 0.01


def export_number(model: NumberModel, path: FilePath) -> None:
    """Write a graph with a float32 input of shape (rows, 1) per source, and the outputs of `infer` at `LEVEL`.

    The graph computes in double precision. It is written only if it agrees with the model on synthetic rows.
    """
    sources = model.sources
    for name in set(sources.names).intersection(_OUTPUTS):
        raise ValueError(f"Source {show(name)} cannot be exported under that name, which the graph needs. Rename it.")
    with needing("onnx"):
        import ndonnx
        import onnxruntime

    ends = np.array([1 - LEVEL, 1 + LEVEL]) / 2
    inputs = {name: ndonnx.argument(shape=("rows", 1), dtype=ndonnx.float32) for name in sources.names}
    mixture = model.mixture(ndonnx.astype(ndonnx.concat(list(inputs.values()), axis=1), ndonnx.float64))
    bounds = model.quantiles(mixture, ends)
    outputs = zip(_OUTPUTS, (model.estimate(mixture), bounds[:, 0], bounds[:, 1], mixture.fault), strict=True)
    proto = ndonnx.build(inputs, {name: ndonnx.astype(values, ndonnx.float32) for name, values in outputs})
    proto.producer_name, proto.producer_version = "consilience", __version__
    described = [
        {"name": name, "kind": "Number", "fields": [name], "example": [float(f"{centre:.3g}")], "suspect_above": 0.5}
        for name, centre in zip(sources.names, sources.centre, strict=True)
    ]
    about = {"version": __version__, "level": LEVEL, "sources": described}
    proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(about, allow_nan=False))
    content = proto.SerializeToString()

    rng = np.random.default_rng(0)
    trial = sources.centre + sources.scale * rng.multivariate_normal(0 * sources.centre, sources.scatter, _TRIAL_ROWS)
    trial[rng.random(trial.shape) < 0.2] = np.nan
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    feed = {name: trial[:, [at]].astype(np.float32) for at, name in enumerate(sources.names)}
    found = np.column_stack(session.run(list(_OUTPUTS[:3]), feed))
    ours = model.mixture(trial)
    expected = np.column_stack([model.estimate(ours), model.quantiles(ours, ends)])
    off = ~(np.abs(found - expected).max(axis=1) <= _TOLERANCE * (expected[:, 2] - expected[:, 1]))
    if off.any():
        raise ValueError(
            f"The exported graph differs from the fusion in {off.sum()} of {_TRIAL_ROWS} trial rows, so nothing was "
            "written. Its inputs and outputs are in single precision: if a reading or the number varies only in its "
            "later digits, subtract its offset and fit again."
        )
    with replacing(path) as partial:
        partial.write_bytes(content)
