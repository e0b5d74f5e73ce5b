"""Text detectors. They find where text is, and read none of it."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import cv2
import numpy as np

from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.onnx_detector import OnnxDetector
from consilience.detectors.images import Pixels
from consilience.detectors.weights import Published

# The map marks text shrunken by its area over its perimeter, times this.
_SHRINKAGE = 1.6
_INK, _THINNEST = 0.3, 2
_IMAGENET_MEAN = np.array([123.68, 116.78, 103.94])


@dataclass(frozen=True)
class PPOCR(OnnxDetector):
    """PaddleOCR's text detector: by default version 4, as RapidOCR publishes it in ONNX.

    Parameters
    ----------
    weights, models
        As for `YuNet`.
    threshold : float
        The least mean probability of a region of text.
    side : int
        The longer side of the image that the network sees.
    mean, deviation : three floats
        What is subtracted from blue, green and red, on a scale of 0 to 1, and what they are divided by.
    """

    published: ClassVar[Published] = Published(
        "SWHL/RapidOCR",
        "PP-OCRv4/ch_PP-OCRv4_det_infer.onnx",
        "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9",
    )
    _: KW_ONLY
    threshold: float = 0.5
    side: int = 640
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    deviation: tuple[float, float, float] = (0.5, 0.5, 0.5)

    def _detect(self, image: Pixels) -> Boxes:
        given, scale = self._stretched(image, self.side)
        mean, deviation = 255 * np.array([self.mean, self.deviation], dtype=np.float32)
        (output,) = self._run((given[..., ::-1] - mean) / deviation).values()
        probability = output.reshape(given.shape[:2])
        count, regions = cv2.connectedComponents((probability > _INK).astype(np.uint8))
        means = np.bincount(regions.ravel(), probability.ravel(), count) / np.bincount(regions.ravel()).clip(1)
        corners, scores = [], []
        for outline in cv2.findContours((regions > 0).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
            centre, (width, height), angle = cv2.minAreaRect(outline)
            score = means[regions[outline[0, 0, 1], outline[0, 0, 0]]]
            if score >= self.threshold and min(width, height) >= _THINNEST:
                growth = _SHRINKAGE * width * height / (width + height)
                corners.append(cv2.boxPoints((centre, (width + growth, height + growth), angle)) + 0.5)
                scores.append(score)
        return Boxes(np.array(corners), np.array(scores)).moved(scale)


@dataclass(frozen=True)
class EAST(OnnxDetector):
    """The EAST text detector of Zhou et al., from your own ONNX file, with its channels first or last.

    Parameters
    ----------
    weights, models, threshold, overlap
        As for `YuNet`, but `weights` must be given.
    side : int
        As for `PPOCR`.
    subtract_mean : bool
        Subtract ImageNet's mean colour first, for a graph that does not do so itself.
    """

    _: KW_ONLY
    threshold: float = 0.8
    overlap: float = 0.2
    side: int = 640
    subtract_mean: bool = False

    def _detect(self, image: Pixels) -> Boxes:
        given, scale = self._stretched(image, self.side)
        grid = given.shape[0] // 4, given.shape[1] // 4
        scores, geometry = sorted(self._run(given - _IMAGENET_MEAN * self.subtract_mean).values(), key=np.size)
        scores = scores.reshape(grid)
        geometry = geometry[0] if geometry.shape[1:3] == grid else geometry[0].transpose(1, 2, 0)
        rows, columns = np.nonzero(scores >= self.threshold)
        top, right, bottom, left, angle = geometry[rows, columns].T[..., None]
        # The unit vectors along the line of text, and down from it.
        along, down = np.hstack([np.cos(angle), -np.sin(angle)]), np.hstack([np.sin(angle), np.cos(angle)])
        steps = [(-left, -top), (right, -top), (right, bottom), (-left, bottom)]
        corners = np.stack([4 * np.column_stack([columns, rows]) + x * along + y * down for x, y in steps], axis=1)
        return Boxes(corners, scores[rows, columns]).suppressed(self.overlap).moved(scale)
