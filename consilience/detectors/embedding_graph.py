"""An `Embedder` as part of an ONNX graph."""

import tempfile
import warnings
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from consilience.core.arrays import like
from consilience.core.extras import needing
from consilience.detectors.embeddings import Embedder

with needing("onnx"):
    import ndonnx
    import onnx
    import onnxruntime
    import spox
    import spox.opset.ai.onnx.v21 as op

_OPSET = 18


def embedded(embedder: Embedder, pictures: Any) -> Any:
    """Trace `Embedder.embed_middle` over ndonnx `pictures` of shape (rows, side, side, 3).

    The network runs on one picture at a time, which bounds its memory. A picture that contains NaN is skipped, and its
    embedding is NaN.
    """
    network = embedder.network()
    proto = (
        onnx.load(embedder.path)
        if network.module is None
        else onnx.load_from_string(_converted(network.module, network.side))
    )
    # Only the first output is used. A file need not declare its shape, so that is found by running the network.
    shape = network.run(np.zeros((1, 3, network.side, network.side), np.float32)).shape
    del proto.graph.output[1:]
    first = proto.graph.output[0]
    first.CopyFrom(onnx.helper.make_tensor_value_info(first.name, first.type.tensor_type.elem_type, shape))

    def embed(picture: Any) -> list[spox.Var]:
        mean, deviation = like(picture, (np.array(network.mean, float), np.array(network.deviation, float)))
        given = ndonnx.permute_dims(((picture / 255 - mean) / deviation)[None, ...], (0, 3, 1, 2))
        (output,) = spox.inline(proto)(ndonnx.permute_dims(given, network.order).unwrap_spox()).values()
        values = ndonnx.astype(ndonnx.asarray(output), ndonnx.float32)[0, ...]
        vector = values[0, :] if values.ndim == 2 else ndonnx.mean(ndonnx.reshape(values, (shape[1], -1)), axis=1)
        length = ndonnx.sqrt(ndonnx.sum(vector * vector))
        return [ndonnx.reshape(vector / ndonnx.where(length > 0, length, 1.0), (embedder.size(),)).unwrap_spox()]

    def if_given(variable: spox.Var) -> Any:
        picture, missing = ndonnx.asarray(variable), np.full(embedder.size(), np.nan, np.float32)
        given = ndonnx.isfinite(ndonnx.sum(picture)).unwrap_spox()
        return op.if_(given, then_branch=lambda: embed(picture), else_branch=lambda: [op.const(missing)])

    (vectors,) = op.scan([pictures.unwrap_spox()], body=if_given, num_scan_inputs=1)
    return ndonnx.asarray(vectors)


@lru_cache(maxsize=1)
def _converted(module: Any, side: int) -> bytes:
    """Convert a torch network to ONNX, with its weight matrices quantised to 8 bits."""
    import torch

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        traced, folded = (f"{Path(folder, name)}.onnx" for name in ("traced", "folded"))
        example = torch.zeros(1, 3, side, side)
        torch.onnx.export(module, (example,), traced, opset_version=_OPSET, dynamo=False)
        # Constant folding leaves only the position embeddings for this input size. The basic level adds no non-standard
        # operator.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = folded, 4
        onnxruntime.InferenceSession(traced, options, providers=["CPUExecutionProvider"])
        proto = onnx.load(folded)
    _quantise_weights(proto.graph)
    standard = [opset for opset in proto.opset_import if not opset.domain]
    del proto.opset_import[:]
    proto.opset_import.extend(standard)
    return proto.SerializeToString()


def _quantise_weights(graph: Any) -> None:
    """Store each weight matrix as int8 with one scale for each column. The runtime dequantises it on loading.

    Integer matrix products would be faster. But quantising the activations too costs over two points of accuracy on
    bark, and makes the model reject leaves on a plain background.
    """
    matrices = {node.input[1] for node in graph.node if node.op_type in ("MatMul", "Gemm")}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in matrices]:
        name, weights = tensor.name, onnx.numpy_helper.to_array(tensor)
        scale = np.abs(weights).max(axis=0).clip(1e-30) / 127
        tensor.CopyFrom(onnx.numpy_helper.from_array((weights / scale).round().astype(np.int8), f"{name}_packed"))
        graph.initializer.append(onnx.numpy_helper.from_array(scale, f"{name}_scale"))
        unpack = onnx.helper.make_node("Cast", [f"{name}_packed"], [f"{name}_whole"], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, onnx.helper.make_node("Mul", [f"{name}_whole", f"{name}_scale"], [name]))
        graph.node.insert(0, unpack)
