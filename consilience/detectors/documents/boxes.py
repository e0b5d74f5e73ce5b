"""The `Detector` protocol, and the `Boxes` that a detector returns."""

from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import cv2
import numpy as np
from numpy.typing import ArrayLike

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels


@dataclass(frozen=True)
class Boxes:
    """A set of scored rectangles, which may be rotated. It supports `len` and NumPy-style indexing.

    Parameters
    ----------
    corners : array-like of shape (boxes, 4, 2)
        The x and y of each corner in pixels, in order around the box. The origin is the image's top left corner.
    scores : array-like of shape (boxes,)
        The detector's confidence in each box, from 0 to 1.

    Examples
    --------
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
    def upright(cls, bounds: ArrayLike, scores: ArrayLike) -> Self:
        """Make axis-aligned boxes.

        Parameters
        ----------
        bounds : array-like of shape (boxes, 4)
            The left, top, right and bottom of each box, in pixels.
        scores : array-like of shape (boxes,)
            The confidence in each box.

        Returns
        -------
        Boxes
        """
        return cls(np.reshape(bounds, (-1, 4))[:, [0, 1, 2, 1, 2, 3, 0, 3]], np.asarray(scores))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Any) -> Self:
        return type(self)(self.corners[chosen], self.scores[chosen])

    @property
    def centres(self) -> Floats:
        """The x and y of each box's centre, of shape (boxes, 2)."""
        return self.corners.mean(axis=1)

    @property
    def extents(self) -> Floats:
        """The width and height of each box's axis-aligned bounding rectangle, of shape (boxes, 2)."""
        return np.ptp(self.corners, axis=1)

    @property
    def areas(self) -> Floats:
        """The area of each box, of shape (boxes,)."""
        (x, y), (u, v) = (self.corners[:, 2] - self.corners[:, 0]).T, (self.corners[:, 3] - self.corners[:, 1]).T
        return np.abs(x * v - y * u) / 2

    def largest(self) -> Self:
        """Return `Boxes` with only the largest box. An empty set stays empty."""
        return self[np.argsort(-self.areas)[:1]]

    def enclosing(self) -> Self:
        """Return `Boxes` with one axis-aligned box around all of these. An empty set stays empty."""
        if not len(self):
            return self
        return self.upright([self.corners.min(axis=(0, 1)), self.corners.max(axis=(0, 1))], [self.scores.max()])

    def moved(self, scale: float | Floats, shift: float | Floats = 0.0) -> Self:
        """Scale the boxes and then shift them.

        Parameters
        ----------
        scale : float or ndarray of shape (2,)
            One factor, or one for x and one for y.
        shift : float or ndarray of shape (2,), default 0
            The offset to add after scaling.

        Returns
        -------
        Boxes
        """
        return type(self)(self.corners * scale + shift, self.scores)

    def mask(self, shape: tuple[int, ...]) -> Pixels:
        """Mark the pixels whose centres lie in any box.

        Parameters
        ----------
        shape : tuple of int
            The image's shape, starting with its height and width.

        Returns
        -------
        ndarray of bool, of shape (height, width)
        """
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
        """Measure how much of an image the union of the boxes covers.

        Parameters
        ----------
        shape : tuple of int
            The image's shape, starting with its height and width.

        Returns
        -------
        float
            The fraction of the pixels, from 0 to 1.
        """
        return float(self.mask(shape).mean())

    def suppressed(self, overlap: float) -> Self:
        """Apply greedy non-maximum suppression.

        Parameters
        ----------
        overlap : float
            A box is dropped if its intersection over union with a kept box of higher score exceeds this.

        Returns
        -------
        Boxes
            The kept boxes, by descending score.
        """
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
    """The protocol of a face, text or barcode detector. `detect` may be called from several threads at once."""

    def detect(self, image: Pixels) -> Boxes:
        """Find all objects of the detector's kind in an image.

        Parameters
        ----------
        image : ndarray of shape (height, width, 3)
            RGB values of type uint8.

        Returns
        -------
        Boxes
            The detections, in pixels of `image`.
        """

    def identity(self) -> dict[str, Any]:
        """Return a dict of JSON values: a `name`, and any hash of weights or setting that affects the detections."""
