"""Embed a picture with a pretrained network."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels
from consilience.detectors.onnx_files import NETWORK_ERRORS, network_digest, session
from consilience.detectors.weights import FOLDER_VARIABLE, Folder, digest, find_own, joint_digest, models_folder

REPOSITORY, REVISION = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_FILES = {
    "config.json": "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
    "model.safetensors": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "preprocessor_config.json": "14e780d86fa1861f8751f868d7f45425b5feb55c38ca26f152ca5097ab30f828",
}
DEFAULT_SHA256 = joint_digest(_FILES.values())
# The embedding size of each network, by its hash. A network other than the default is run once to find it.
_SIZES = {DEFAULT_SHA256: 384}
# The usual preprocessing for vision networks: the input size, the central crop, and ImageNet's mean and standard
# deviation.
_SIDE, MIDDLE, _MEAN, _DEVIATION = 224, 0.875, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LOADING = threading.Lock()


class Network(NamedTuple):
    """A loaded image network and its preprocessing.

    `run` takes a (1, 3, side, side) array, and returns the network's first output. `module` is the torch network, or
    None for an ONNX file. `order` permutes the array's axes into the layout that an ONNX file expects.
    """

    run: Callable[[Floats], Floats]
    side: int = _SIDE
    mean: Any = _MEAN
    deviation: Any = _DEVIATION
    module: Any = None
    order: tuple[int, ...] = (0, 1, 2, 3)


@dataclass(frozen=True)
class Embedder:
    """A pretrained network that turns a picture into a unit vector. The default is DINOv2-small.

    Parameters
    ----------
    weights : path, optional
        A folder with a `transformers` vision model in safetensors format, or an ONNX file, which needs no torch.
    models : path, optional
        The folder of weights. If it has a folder `dinov2-small`, the default network is not downloaded.
    """

    weights: Folder = None
    models: Folder = field(default=None, kw_only=True)

    def embed(self, image: Pixels) -> Floats:
        """Embed the central crop of a (height, width, 3) RGB array of uint8."""
        return self.embed_middle(_middle(image, self.network().side))

    def embed_middle(self, middle: Pixels) -> Floats:
        """Embed a (side, side, 3) array that is already cropped."""
        network = self.network()
        with self._explaining_errors():
            given = (middle / 255 - network.mean) / network.deviation
            vector = _pooled(network.run(given.transpose(2, 0, 1)[None].astype(np.float32)))
        return vector / (np.linalg.norm(vector) or 1)

    def network(self) -> Network:
        path = self.path
        with self._explaining_errors(), _LOADING:
            return (_from_folder if path.is_dir() else _from_onnx)(path, self._sha256)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except NETWORK_ERRORS as error:
            raise ValueError(f"{self.path} does not work as a network that embeds pictures: {error}") from error

    def size(self) -> int:
        """Return the number of values in a vector."""
        if self._sha256 not in _SIZES:
            _SIZES[self._sha256] = len(self.embed(np.zeros((_SIDE, _SIDE, 3), np.uint8)))
        return _SIZES[self._sha256]

    def identity(self) -> dict[str, Any]:
        name = f"{REPOSITORY}@{REVISION}" if self._sha256 == DEFAULT_SHA256 else self.path.name
        return {"name": type(self).__name__, "file": name, "sha256": self._sha256}

    @cached_property
    def _sha256(self) -> str:
        path = self.path
        if not path.is_dir():
            return network_digest(path)
        files = [path / "config.json", *sorted(path.glob("*.safetensors")), *path.glob("preprocessor_config.json")]
        if not (files[0].is_file() and any(path.glob("*.safetensors"))):
            raise FileNotFoundError(f"{path} must hold a model's config.json, and its weights as .safetensors.")
        found = joint_digest(map(digest, files))
        if self.weights is None and found != DEFAULT_SHA256:
            raise ValueError(f"{path} is damaged or another model. Replace its files with {_advice()}.")
        return found

    @cached_property
    def path(self) -> Path:
        if self.models and not Path(self.models).expanduser().exists():
            raise FileNotFoundError(f"There is no file or folder {self.models}.")
        if self.weights is not None:
            return find_own(self.weights, self.models, Path.exists, "file or folder")
        folder, name = models_folder(self.models), Path(REPOSITORY).name
        return folder / name if folder and (folder / name).is_dir() else _downloaded()


def _advice() -> str:
    return f"{', '.join(_FILES)} from https://huggingface.co/{REPOSITORY}/tree/{REVISION}"


def _downloaded() -> Path:
    # Check the extra first, so as not to download a network that cannot be run.
    with needing("embeddings"):
        import torch  # noqa: F401
        import transformers  # noqa: F401
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(REPOSITORY, name, revision=REVISION) for name in _FILES]
    except Exception as error:  # The errors are those of whichever HTTP client this version of the hub's library uses.
        raise FileNotFoundError(
            f"{REPOSITORY} could not be downloaded ({type(error).__name__}). Put {_advice()} in a folder "
            f"{Path(REPOSITORY).name}, and name the folder above it with --models, models= or {FOLDER_VARIABLE}."
        ) from error
    return Path(paths[0]).parent


@lru_cache(maxsize=2)
def _from_folder(path: Path, sha256: str) -> Network:
    with needing("embeddings"):
        import torch
        from transformers import AutoModel
        from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        model = AutoModel.from_pretrained(path, use_safetensors=True, trust_remote_code=False).float().eval()
    finally:
        if shown:
            logging.enable_progress_bar()
    if not hasattr(model, "vision_model") and model.main_input_name != "pixel_values":
        raise ValueError(f"it is a {type(model).__name__}, which takes no picture.")

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(model, "vision_model", model)

        def forward(self, pixels: Any) -> Any:
            return self.model(pixel_values=pixels)[0]

    module = FirstOutput().eval()

    def run(pixels: Floats) -> Floats:
        with torch.inference_mode():
            return module(torch.from_numpy(pixels)).numpy()

    listed = path / "preprocessor_config.json"
    settings = json.loads(listed.read_bytes()) if listed.is_file() else {}
    size = settings.get("crop_size") or settings.get("size") or _SIDE
    side = max(size.values()) if isinstance(size, dict) else size
    return Network(run, side, settings.get("image_mean", _MEAN), settings.get("image_std", _DEVIATION), module)


def _from_onnx(path: Path, sha256: str) -> Network:
    opened = session(path)
    (given,) = opened.get_inputs()
    order = (0, 2, 3, 1) if given.shape[3] == 3 else (0, 1, 2, 3)

    def run(pixels: Floats) -> Floats:
        return opened.run(None, {given.name: pixels.transpose(order).copy()})[0]

    return Network(run, given.shape[2] if isinstance(given.shape[2], int) else _SIDE, order=order)


def _middle(image: Pixels, side: int) -> Pixels:
    height, width = image.shape[:2]
    half = MIDDLE * min(height, width) / 2
    box = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC, box))


def _pooled(output: Floats) -> Floats:
    """Reduce an output to a vector, by taking the first token of a sequence or the mean of each feature map."""
    values = output[0].astype(float)
    return values[0] if values.ndim == 2 else values.reshape(len(values), -1).mean(axis=1)
