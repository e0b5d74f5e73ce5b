"""Find the number of quarter turns that puts a page upright."""

import numpy as np

from consilience.detectors.documents.boxes import Boxes, Detector
from consilience.detectors.images import Pixels, with_long_side

_TILE = 320
# A face detector also fires on a sideways face, with a lower score. The given orientation gets this bonus.
_AS_GIVEN = 0.02
# A line of a machine-readable zone spans the fraction `_ZONE_WIDTH` of the page, below `_ZONE_TOP` of its height.
_ZONE_WIDTH, _ZONE_TOP, MOST_LINES = 0.75, 0.6, 3
# Lines are aligned if they start within this fraction of the page's width of each other.
_ALIGNED = 0.006


def turned(image: Pixels, turns: int) -> Pixels:
    """Rotate an image anticlockwise by a number of quarter turns."""
    return np.ascontiguousarray(np.rot90(image, turns))


def faces_in_any_turn(image: Pixels, detector: Detector) -> tuple[Boxes, int | None]:
    """Detect faces in a mosaic of all four rotations. Return them all, and the rotation with the best, or None."""
    small, mosaic = with_long_side(image, _TILE), np.zeros((2 * _TILE, 2 * _TILE, 3), dtype=np.uint8)
    for turns in range(4):
        tile = turned(small, turns)
        mosaic[turns // 2 * _TILE :, turns % 2 * _TILE :][: tile.shape[0], : tile.shape[1]] = tile
    if not len(faces := detector.detect(mosaic)):
        return faces, None
    halves, (height, width) = faces.centres >= _TILE, small.shape[:2]
    tiles = halves @ [1, 2]
    # Treating the corners as complex numbers, a multiplication undoes each tile's rotation.
    origins = np.array([0, width, width + 1j * height, 1j * height])
    places = (faces.corners - _TILE * halves[:, None]) @ [1, 1j] * 1j ** tiles[:, None] + origins[tiles, None]
    found = Boxes(np.stack([places.real, places.imag], axis=2), faces.scores).moved(max(image.shape[:2]) / _TILE)
    return found, int(tiles[np.argmax(faces.scores + _AS_GIVEN * (tiles == 0))])


def turns_by_text(text: Boxes, shape: tuple[int, ...]) -> int:
    """Return the turns that make the text level, with a machine-readable zone at the bottom or else left-aligned."""
    widths, heights = text.extents.T
    turns = int(heights[heights > 2 * widths].sum() > widths[widths > 2 * heights].sum())
    level = text.moved(1 / np.array(shape[1::-1]))
    if turns:
        level = Boxes(level.corners[..., ::-1] * (1, -1) + (0, 1), level.scores)
    below, above = (zone_lines(boxes) for boxes in (level, level.moved(-1, 1)))
    if max(below, above) >= 2 and not min(below, above):
        return turns + 2 * (above > below)
    starts, ends = (_aligned(edge(level.corners[..., 0], axis=1)) for edge in (np.min, np.max))
    return turns + 2 * (ends > 1.5 * starts + 2)


def zone_lines(text: Boxes) -> int:
    """Count the lines of a machine-readable zone. The boxes are in fractions of the page's width and height."""
    return min(int(((text.extents[:, 0] > _ZONE_WIDTH) & (text.centres[:, 1] > _ZONE_TOP)).sum()), MOST_LINES)


def _aligned(places: Pixels) -> int:
    return int((np.abs(places[:, None] - places) < _ALIGNED).sum() - len(places))
