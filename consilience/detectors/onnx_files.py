"""Open an ONNX file, whose weights may be in further files beside it."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as _failures

from consilience.detectors.weights import digest, joint_digest

#: The errors raised when a file is not the expected kind of network.
NETWORK_ERRORS = (
    _failures.Fail,
    _failures.InvalidArgument,
    _failures.InvalidGraph,
    _failures.InvalidProtobuf,
    _failures.RuntimeException,
    LookupError,
    ValueError,
)
_OTHER_FORMATS = {
    **dict.fromkeys((".weights", ".cfg"), ("Darknet's", "demo_darknet2onnx.py of Tianxiaomo/pytorch-YOLOv4")),
    ".pb": (
        "TensorFlow's",
        "python -m tf2onnx.convert --graphdef FILE.pb --inputs ... --outputs ... --output FILE.onnx",
    ),
    ".tflite": ("TensorFlow Lite's", "python -m tf2onnx.convert --tflite FILE.tflite --output FILE.onnx"),
    **dict.fromkeys((".h5", ".keras"), ("Keras's", "tf2onnx.convert.from_keras")),
    **dict.fromkeys((".pt", ".pth"), ("PyTorch's", "torch.onnx.export, or the exporter of the model's own project")),
}
# In the protocol buffer, a tensor with external data has the key "location". A length byte and the file name follow.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")


def network_digest(path: Path) -> str:
    """Return the file's SHA-256 or, if its weights are in other files, one that covers those too."""
    own = digest(path)
    others = [path.parent / name for name in _external(path, own)]
    if absent := [other for other in others if not other.is_file()]:
        raise FileNotFoundError(f"{path} keeps its weights in {absent[0]}, which is not there. Copy that file too.")
    return joint_digest([own, *map(digest, others)]) if others else own


def session(path: Path) -> Any:
    try:
        return _opened(path, network_digest(path))
    except NETWORK_ERRORS as error:
        if path.suffix.lower() not in _OTHER_FORMATS:
            raise
        name, way = _OTHER_FORMATS[path.suffix.lower()]
        raise ValueError(
            f"it is in {name} format, and only ONNX is read. Convert it, for example with {way}."
        ) from error


@lru_cache(maxsize=32)
def _external(path: Path, sha256: str) -> list[str]:
    content = path.read_bytes()
    return sorted({content[at.end() : at.end() + ord(at[1])].decode() for at in _LOCATION.finditer(content)})


@lru_cache(maxsize=8)
def _opened(path: Path, sha256: str) -> Any:
    """Open a session, which is cached until the file's hash changes."""
    # Images are processed in parallel, which is faster than using several threads for each.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
