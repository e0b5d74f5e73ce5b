"""Face detectors."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.documents.yolo_layouts import scored_rows
from consilience.detectors.images import Pixels, resized
from consilience.detectors.weights import Published

# An output is taken to be misread if it has `_MANY_CANDIDATES` boxes, and over the fraction `_MOST_FACES` are faces.
_MOST_FACES, _MANY_CANDIDATES = 0.2, 1000


@dataclass(frozen=True)
class YuNet(OnnxDetector):
    """The face detector of Wu, Peng and Yu, as published in OpenCV Zoo.

    Parameters
    ----------
    weights : path, optional
        A YuNet file to use instead of the published one.
    models : path, optional
        The folder of weights, by default that in CONSILIENCE_MODELS. Without either, the file is downloaded.
    threshold : float, default 0.7
        The least score of a face.
    overlap : float, default 0.3
        The intersection over union above which non-maximum suppression drops a face.
    """

    published: ClassVar[Published] = Published(
        "opencv/face_detection_yunet",
        "face_detection_yunet_2023mar.onnx",
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
        "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    )
    _: KW_ONLY
    threshold: float = 0.7
    overlap: float = 0.3

    def _detect(self, image: Pixels) -> Boxes:
        size = self._fixed_size() or (640, 640)
        padded, scale, _ = _letterboxed(image[..., ::-1], size, fill=0, centred=False)
        outputs, rows = self._run(padded), []
        for stride in (8, 16, 32):
            scores = np.sqrt(outputs[f"cls_{stride}"].clip(0, 1) * outputs[f"obj_{stride}"].clip(0, 1)).ravel()
            cells = np.flatnonzero(scores >= self.threshold)
            offsets, places = outputs[f"bbox_{stride}"][0, cells], np.divmod(cells, size[0] // stride)[::-1]
            centres = (np.transpose(places) + offsets[:, :2]) * stride
            rows.append(np.column_stack([centres, np.exp(offsets[:, 2:]) * stride, scores[cells]]))
        return _centred(np.concatenate(rows)).suppressed(self.overlap).moved(1 / scale)


@dataclass(frozen=True)
class YOLOv3(OnnxDetector):
    """A YOLOv3 face detector, from your own ONNX file. Faces must be its first class.

    The file's outputs may be raw heads; decoded rows in pixels or fractions; separate corners and scores; or the boxes,
    scores and indices of a Keras export with its own non-maximum suppression. The decoded outputs of later YOLO models
    are read too, with or without five landmarks. Any other layout is refused.

    Parameters
    ----------
    weights : path
        The ONNX file. It is required.
    models : path, optional
        A folder in which to look for `weights`, by default that in CONSILIENCE_MODELS.
    threshold : float, default 0.5
        The least score of a face.
    overlap : float, default 0.4
        The intersection over union above which non-maximum suppression drops a face.
    letterbox : bool, default True
        Pad the image with grey to the input's shape. If False, it is stretched.
    anchors : array-like of shape (anchors, 2), optional
        For raw heads, the width and height of each anchor in input pixels, head by head, as in a Darknet `.cfg` file.
        The default is YOLOv3's anchors, provided that the strides are 8, 16 and 32.
    """

    _: KW_ONLY
    threshold: float = 0.5
    overlap: float = 0.4
    letterbox: bool = True
    anchors: ArrayLike | None = None

    def __post_init__(self) -> None:
        if self.anchors is not None:
            sides = np.ravel(np.asarray(self.anchors, dtype=float))
            if not len(sides) or len(sides) % 2 or not (sides > 0).all():
                raise ValueError(f"anchors is {self.anchors!r}. Give a width and a height for each, both above 0.")
            object.__setattr__(self, "anchors", tuple(sides.tolist()))

    def _detect(self, image: Pixels) -> Boxes:
        size = self._fixed_size() or (416, 416)
        given, scale, shift = _letterboxed(image, size, fill=128, centred=True, stretch=not self.letterbox)
        if others := [own.name for own in self._session.get_inputs() if own.name != self._input.name]:
            bounds, scores, chosen = self._run(given / 255, **{others[0]: np.array([image.shape[:2]])}).values()
            _, classes, boxes = chosen.reshape(-1, 3).astype(int).T
            found = Boxes.upright(bounds[0, boxes][:, [1, 0, 3, 2]], scores[0, classes, boxes])
            return found[(classes == 0) & (found.scores >= self.threshold)]
        anchors = None if self.anchors is None else np.reshape(self.anchors, (-1, 2))
        rows = scored_rows(list(self._run(given / 255).values()), size, anchors, self._channels_last)
        faces = rows[rows[:, 4] >= self.threshold]
        if len(rows) >= _MANY_CANDIDATES and np.mean(rows[:, 4] >= 0.5) > _MOST_FACES:
            raise ValueError("as its output is read, faces are everywhere. Export it with the decoding included.")
        return _centred(faces).suppressed(self.overlap).moved(1 / scale, -shift / scale)


def _centred(rows: Floats) -> Boxes:
    """Make boxes from rows of centre x, centre y, width, height and score."""
    return Boxes.upright(np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]), rows[:, 4])


def _letterboxed(
    image: Pixels, size: tuple[int, int], *, fill: int, centred: bool, stretch: bool = False
) -> tuple[Pixels, Floats, Floats]:
    """Resize and pad an image to `size`, a width and height. Also return the scale and shift applied to x and y."""
    scale = np.divide(size, image.shape[1::-1])
    small = resized(image, scale if stretch else scale.min())
    height, width = small.shape[:2]
    left, top = shift = np.subtract(size, (width, height)) // 2 if centred else np.zeros(2, dtype=int)
    padded = np.full((*size[::-1], 3), fill, dtype=np.uint8)
    padded[top : top + height, left : left + width] = small
    return padded, np.divide((width, height), image.shape[1::-1]), shift
