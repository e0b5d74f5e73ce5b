"""Face detectors."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
from scipy.special import expit

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.images import Pixels, resized
from consilience.detectors.weights import Published

# The width and height of each anchor in input pixels, from the coarsest grid to the finest.
_ANCHORS = np.array(
    [[(116, 90), (156, 198), (373, 326)], [(30, 61), (62, 45), (59, 119)], [(10, 13), (16, 30), (33, 23)]]
)
# An output with more columns than this, and than it has rows, has a box in each column.
_MOST_FIELDS = 100


@dataclass(frozen=True)
class YuNet(OnnxDetector):
    """The face detector of Wu, Peng and Yu, as OpenCV Zoo publishes it.

    Parameters
    ----------
    weights : path, optional
        Another YuNet file than the published one.
    models : path, optional
        The folder of weights.
    threshold, overlap : float
        The least score of a face, and the most intersection over union that two faces may have.
    """

    published: ClassVar[Published] = Published(
        "opencv/face_detection_yunet",
        "face_detection_yunet_2023mar.onnx",
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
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
    """A YOLOv3 face detector, from your own ONNX file. Faces are its first class.

    The file may end in the three raw heads, in decoded rows of pixels or fractions, or in the boxes, scores and
    indices of a Keras export that does its own suppression. The decoded outputs of later YOLO models are read too.

    Parameters
    ----------
    weights, models, threshold, overlap
        As for `YuNet`, but `weights` must be given.
    letterbox : bool
        Pad the image with grey to the input's shape. If False, stretch it.
    """

    _: KW_ONLY
    threshold: float = 0.5
    overlap: float = 0.4
    letterbox: bool = True

    def _detect(self, image: Pixels) -> Boxes:
        size = self._fixed_size() or (416, 416)
        given, scale, shift = _letterboxed(image, size, fill=128, centred=True, stretch=not self.letterbox)
        if others := [own.name for own in self._session.get_inputs() if own.name != self._input.name]:
            bounds, scores, chosen = self._run(given / 255, **{others[0]: np.array([image.shape[:2]])}).values()
            _, classes, boxes = chosen.reshape(-1, 3).astype(int).T
            found = Boxes.upright(bounds[0, boxes][:, [1, 0, 3, 2]], scores[0, classes, boxes])
            return found[(classes == 0) & (found.scores >= self.threshold)]
        outputs = list(self._run(given / 255).values())
        decoded = [own[0] for own in outputs if own.ndim == 3]
        rows = _scored(decoded[0] if len(decoded) == 1 else self._decoded(outputs, size), size)
        # Pixel coordinates of centres always reach far beyond this.
        if rows[:, :2].max(initial=0) <= 2:
            rows = rows * [*size, *size, 1]
        return _centred(rows[rows[:, 4] >= self.threshold]).suppressed(self.overlap).moved(1 / scale, -shift / scale)

    def _decoded(self, heads: list[Floats], size: tuple[int, int]) -> Floats:
        """Turn the raw heads into rows of centre, size, objectness and class scores."""
        if len(heads) != 3 or any(head.ndim != 4 for head in heads):
            raise ValueError(
                f"its outputs have the shapes {[head.shape for head in heads]}, and exporters decode such heads in "
                "different ways. Export it with the decoding included."
            )
        rows = []
        for head, anchors, stride in zip(sorted(heads, key=np.size), _ANCHORS, (32, 16, 8), strict=True):
            grid = size[1] // stride, size[0] // stride
            cells = (head[0] if head.shape[1:3] == grid else head[0].transpose(1, 2, 0)).reshape(*grid, 3, -1)
            places = np.indices(grid)[::-1].transpose(1, 2, 0)[:, :, None]
            centres, sides = (expit(cells[..., :2]) + places) * stride, anchors * np.exp(cells[..., 2:4].clip(max=20))
            rows.append(np.concatenate([centres, sides, expit(cells[..., 4:])], axis=-1).reshape(-1, cells.shape[-1]))
        return np.concatenate(rows)


def _scored(output: Floats, size: tuple[int, int]) -> Floats:
    """Turn a decoded output into rows of centre x, centre y, width, height and the score of the first class."""
    by_column = output.shape[1] > max(len(output), _MOST_FIELDS) or not _has_scores(output)
    rows = output.T if by_column else output
    if output.shape[1] == 6 and _is_suppressed(output):
        low, high = output[:, :2], output[:, 2:4]
        return np.column_stack([(low + high) / 2, high - low, output[:, 4] * (output[:, 5] == 0)])
    if not _has_scores(rows):
        raise ValueError(f"its output of the shape {output.shape} does not hold boxes with scores from 0 to 1.")
    # Later models have one box in each cell instead of three, and no objectness before the classes.
    cells = sum((size[0] // stride) * (size[1] // stride) for stride in (8, 16, 32))
    later = rows.shape[1] == 5 or len(rows) == cells or (by_column and len(rows) != 3 * cells)
    return np.column_stack([rows[:, :4], rows[:, 4] * (1 if later else rows[:, 5])])


def _has_scores(rows: Floats) -> bool:
    return rows.shape[1] > 4 and bool(((rows[:, 4:] >= 0) & (rows[:, 4:] <= 1)).all())


def _is_suppressed(rows: Floats) -> bool:
    """Tell rows of left, top, right, bottom, score and class, which a model gives that needs no suppression."""
    ordered, classes = (rows[:, 2:4] >= rows[:, :2]).all(), rows[:, 5]
    return bool(ordered and _has_scores(rows[:, :5]) and (classes % 1 == 0).all() and (classes != 1).any())


def _centred(rows: Floats) -> Boxes:
    """Make boxes from rows of centre x, centre y, width, height and score."""
    return Boxes.upright(np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]), rows[:, 4])


def _letterboxed(
    image: Pixels, size: tuple[int, int], *, fill: int, centred: bool, stretch: bool = False
) -> tuple[Pixels, Floats, Floats]:
    """Fit an image into a width and height. Also return the scale and the shift that this applies to x and y."""
    scale = np.divide(size, image.shape[1::-1])
    small = resized(image, scale if stretch else scale.min())
    height, width = small.shape[:2]
    left, top = shift = np.subtract(size, (width, height)) // 2 if centred else np.zeros(2, dtype=int)
    padded = np.full((*size[::-1], 3), fill, dtype=np.uint8)
    padded[top : top + height, left : left + width] = small
    return padded, np.divide((width, height), image.shape[1::-1]), shift
