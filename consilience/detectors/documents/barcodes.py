"""Find barcodes by their edges. Nothing is decoded."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import binary_closing, label, uniform_filter1d

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.images import Pixels, with_long_side

# The blur size and the least thickness of a region, in pixels of the resized image, for linear and for matrix codes.
_STRIPES, _GRID = (9, 13), (17, 31)
_MOST_REGIONS = 12
# `_STRAIGHT` is the least fraction of a linear code's gradient that runs across its bars. The other two are the fewest
# bars in a linear code and in one row of a matrix code.
_STRAIGHT, _LEAST_BARS, _LEAST_CELLS = 0.9, 12, 5
# The range of a code's dark fraction, and the least difference between its dark and light parts, in grey levels.
_INK, _CONTRAST = (0.35, 0.7), 70
# Nearly every row and column of a matrix code has a dark fraction above `_EVEN`. `_TWO_TONE` bounds the ratio of its
# mean absolute deviation to its standard deviation, which is 1 for pure black and white and 0.8 for noise.
_EVEN, _TWO_TONE = 0.28, 0.85


@dataclass(frozen=True)
class ScharrBarcodes:
    """A detector of linear, stacked and matrix barcodes at any angle. It needs no weights.

    It uses Scharr gradients, a blur, a threshold and morphology. The usual method blurs the horizontal gradient minus
    the vertical, which also responds to text. This one blurs the gradient with its angle doubled, so that only parallel
    edges add up, and with its angle quadrupled, so that only the edges of a grid do. A region is kept if it is about
    half dark and has many bars in every row.

    Parameters
    ----------
    side : int, default 800
        The image is resized to this longer side, in pixels.
    threshold : float, default 12.0
        The least blurred gradient, in grey levels per pixel, after the page's contrast is stretched.
    """

    side: int = 800
    threshold: float = 12.0

    def detect(self, image: Pixels) -> Boxes:
        """Find the barcodes in an image.

        Parameters
        ----------
        image : ndarray of shape (height, width, 3)
            RGB values of type uint8.

        Returns
        -------
        Boxes
            One box for each barcode, with a score of 1.
        """
        grey = with_long_side(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), self.side).astype(np.float32)
        grey *= 255 / max(float(np.ptp(np.quantile(grey[::3, ::3], [0.005, 0.995]))), 64)
        x, y = (cv2.Scharr(grey, cv2.CV_32F, *order, scale=1 / 32) for order in [(1, 0), (0, 1)])
        gradient = x + 1j * y
        strength = np.abs(gradient) + 1e-3
        doubled = gradient**2 / strength
        stripes = self._regions(doubled, strength, 2, 0.55, *_STRIPES)
        grids = self._regions(doubled**2 / strength * _dense(grey), strength, 4, 0.22, *_GRID)
        found = [self._linear(grey, *region) for region in stripes] + [_matrix(grey, *region) for region in grids]
        corners = np.array([box for box in found if box is not None])
        boxes = Boxes(corners, np.ones(len(corners)))
        return boxes[np.argsort(-boxes.areas)].suppressed(0.1).moved(np.divide(image.shape[1::-1], grey.shape[::-1]))

    def identity(self) -> dict[str, Any]:
        """Return the detector's name and settings, as a dict of JSON values."""
        return {"name": type(self).__name__, **asdict(self)}

    def _regions(
        self, edges: Pixels, strength: Pixels, times: int, agreement: float, blur: int, thinnest: int
    ) -> Iterator[tuple[Floats, Floats]]:
        """Yield the two axes of each region whose `edges` are aligned, and the region's bounds along those axes."""
        response = cv2.magnitude(*(cv2.blur(part, (blur, blur)) for part in (edges.real, edges.imag)))
        marked = (response > self.threshold * 2 / times) & (response > agreement * cv2.blur(strength, (blur, blur)))
        # A ruled line or a photograph's edge responds as strongly, but is only as wide as the blur.
        mask = cv2.morphologyEx(marked.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((blur - 6, blur - 6), np.uint8))
        mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (thinnest,) * 2))
        count, regions, figures, _ = cv2.connectedComponentsWithStats(mask)
        for region in 1 + np.argsort(-figures[1:count, cv2.CC_STAT_AREA])[:_MOST_REGIONS]:
            left, top, width, height = figures[region, :4]
            places = np.argwhere(regions[top : top + height, left : left + width] == region)[:, ::-1] + (left, top)
            angle = np.angle(edges[places[:, 1], places[:, 0]].sum()) / times
            axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            yield axes, np.quantile(places @ axes.T, [0.005, 0.995], axis=0)

    def _linear(self, grey: Pixels, axes: Floats, bounds: Floats) -> Floats | None:
        """Extend a region sideways, since wide bars split a code into parts. Return its corners if it is a code."""
        reach = self.side
        strip = _cut(grey, axes, np.add(bounds, [(-reach, 0), (reach, 0)]))
        down, across = np.abs(np.gradient(strip))
        barred = uniform_filter1d((across - down).mean(axis=0), _STRIPES[0]) > self.threshold / 2
        barred[reach:-reach] = True
        runs = label(binary_closing(barred, np.ones(2 * _STRIPES[0])))[0]
        columns = np.flatnonzero(runs == runs[reach])
        ink = _ink(strip[:, columns])
        if ink is None or np.median(_bars(ink)) < _LEAST_BARS:
            return None
        if across[:, columns].sum() < _STRAIGHT * (across + down)[:, columns].sum():
            return None
        return _corners(axes, np.column_stack([bounds[0, 0] - reach + columns[[0, -1]], bounds[:, 1]]))


def _dense(grey: Pixels) -> Pixels:
    """Mark where the print is as dense as a code's, which separates a code from the surrounding text."""
    window = np.ones((_GRID[1],) * 2, np.uint8)
    dark = grey < (cv2.erode(grey, window) + cv2.dilate(grey, window)) / 2
    return cv2.blur(dark.astype(np.float32), window.shape) > _EVEN


def _matrix(grey: Pixels, axes: Floats, bounds: Floats) -> Floats | None:
    """Return a region's corners if every row and column has dark cells. Text fails, by the gaps between its lines."""
    patch = _cut(grey, axes, bounds)
    dark = patch < np.mean(np.quantile(patch, [0.1, 0.9]))
    columns, rows = (np.flatnonzero(dark.mean(axis) > _EVEN) for axis in (0, 1))
    if min(len(columns), len(rows)) < _GRID[1] * 2 / 3:
        return None
    patch = patch[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    if (ink := _ink(patch)) is None or np.abs(patch - patch.mean()).mean() < _TWO_TONE * patch.std():
        return None
    # A stacked code has few rows with many bars each, and spaces that run through them all.
    fewer, more = sorted((ink, ink.T), key=lambda own: np.median(_bars(own)))
    even = min(np.quantile(fewer.mean(axis=1), 0.35), np.quantile(more.mean(axis=1), 0.15)) > _EVEN
    few, many = np.median(_bars(fewer)), np.median(_bars(more))
    if not (even and (few >= _LEAST_CELLS or (few >= 2 and many >= 2 * _LEAST_BARS))):
        return None
    return _corners(axes, bounds[0] + [(columns[0], rows[0]), (columns[-1], rows[-1])])


def _cut(grey: Pixels, axes: Floats, bounds: Floats) -> Pixels:
    size = np.maximum(bounds[1] - bounds[0], 3).astype(int).tolist()
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(grey, np.column_stack([*axes, bounds[0] @ axes]), size, None, flags, cv2.BORDER_REPLICATE)


def _ink(patch: Pixels) -> Pixels | None:
    """Mark the dark pixels of a patch, or return None if their fraction or contrast is unlike a code's."""
    dark, light = np.quantile(patch, [0.1, 0.9])
    ink = patch < (dark + light) / 2
    return ink if light - dark > _CONTRAST and _INK[0] < ink.mean() < _INK[1] else None


def _bars(ink: Pixels) -> Pixels:
    return np.count_nonzero(ink[:, 1:] > ink[:, :-1], axis=1)


def _corners(axes: Floats, bounds: Floats) -> Floats:
    return Boxes.upright(bounds.ravel(), [1]).corners[0] @ axes + 0.5
