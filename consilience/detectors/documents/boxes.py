"""What a detector is, and what it returns."""

from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels


@dataclass(frozen=True)
class Boxes:
    """Rectangles, which may be turned.

    Attributes
    ----------
    corners : (boxes, 4, 2) array
        The x and y of each corner in pixels, in order round the box. The origin is the image's top left corner.
    scores : (boxes,) array
        From 0 to 1.

    >>> Boxes.upright([[0, 0, 4, 2], [2, 0, 6, 2]], [0.9, 0.8]).covered((4, 8))
    0.375
    """

    corners: Floats
    scores: Floats

    def __post_init__(self) -> None:
        corners, scores = np.asarray(self.corners, dtype=float), np.asarray(self.scores, dtype=float).ravel()
        if corners.size != 8 * len(scores) or not np.isfinite(corners).all():
            raise ValueError(f"Boxes need 4 finite corners for each of the {len(scores)} scores, not {corners.shape}.")
        object.__setattr__(self, "corners", corners.reshape(-1, 4, 2))
        object.__setattr__(self, "scores", scores)

    @classmethod
    def upright(cls, bounds: Any, scores: Any) -> Self:
        """Make boxes from rows of left, top, right and bottom."""
        return cls(np.reshape(bounds, (-1, 4))[:, [0, 1, 2, 1, 2, 3, 0, 3]], scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.corners[chosen], self.scores[chosen])

    @property
    def centres(self) -> Floats:
        return self.corners.mean(axis=1)

    @property
    def extents(self) -> Floats:
        """The width and height of the upright rectangle round each box."""
        return np.ptp(self.corners, axis=1)

    @property
    def areas(self) -> Floats:
        (x, y), (u, v) = (self.corners[:, 2] - self.corners[:, 0]).T, (self.corners[:, 3] - self.corners[:, 1]).T
        return np.abs(x * v - y * u) / 2

    def largest(self) -> Self:
        """Return the largest box, or none if there are none."""
        return self[np.argsort(-self.areas)[:1]]

    def enclosing(self) -> Self:
        """Return the one upright box round them all, or none if there are none."""
        if not len(self):
            return self
        return self.upright([self.corners.min(axis=(0, 1)), self.corners.max(axis=(0, 1))], [self.scores.max()])

    def moved(self, scale: Any, shift: Any = 0.0) -> Self:
        return type(self)(self.corners * scale + shift, self.scores)

    def mask(self, shape: tuple[int, ...]) -> Pixels:
        """Mark the pixels, of an image of this `shape`, whose centres lie in some box."""
        mask = np.zeros(shape[:2], dtype=bool)
        for corners in self.corners:
            (left, top), (right, bottom) = np.clip([corners.min(axis=0), corners.max(axis=0) + 1], 0, shape[1::-1])
            window = np.s_[int(top) : int(bottom), int(left) : int(right)]
            y, x = (axis + 0.5 for axis in np.ogrid[window])
            edges = zip(corners, np.roll(corners, -1, axis=0) - corners, strict=True)
            sides = np.array([along[0] * (y - start[1]) > along[1] * (x - start[0]) for start, along in edges])
            mask[window] |= sides.all(axis=0) | (~sides.any(axis=0) & np.ptp(corners, axis=0).all())
        return mask

    def covered(self, shape: tuple[int, ...]) -> float:
        """Return the share of an image that the boxes cover together."""
        return float(self.mask(shape).mean())

    def suppressed(self, overlap: float) -> Self:
        """Drop each box whose intersection over union with a better one that is kept is above `overlap`."""
        corners, areas, kept = self.corners.astype(np.float32), self.areas, list[int]()
        low, high = corners.min(axis=1), corners.max(axis=1)
        for box in np.argsort(-self.scores, kind="stable"):
            near = np.array(kept, dtype=int)[((low[kept] < high[box]) & (high[kept] > low[box])).all(axis=1)]
            shared = ((other, cv2.intersectConvexConvex(corners[box], corners[other])[0]) for other in near)
            if all(area <= overlap * (areas[box] + areas[other] - area) for other, area in shared):
                kept.append(box)
        return self[kept]


@runtime_checkable
class Detector(Protocol):
    """Finds faces, text or barcodes. `detect` may be called from several threads at once."""

    def detect(self, image: Pixels) -> Boxes:
        """Find everything in a (height, width, 3) RGB array of uint8."""

    def identity(self) -> dict[str, Any]:
        """Return a `name`, and any weights' hash and settings that change what is found, as plain JSON values."""
