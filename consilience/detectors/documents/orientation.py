"""Find by how many quarter turns a page lies on its side or on its head."""

import numpy as np

from consilience.detectors.documents.boxes import Boxes, Detector
from consilience.detectors.images import Pixels, with_long_side

_TILE = 320
# A face detector also fires on a face that lies sideways, but less surely. The page as it is given has this start.
_AS_GIVEN = 0.02
# A machine-readable line spans this share of the page, in its lowest part.
_ZONE_WIDTH, _ZONE_TOP, MOST_LINES = 0.75, 0.6, 3
# Lines that start within this share of the page's width of each other are aligned.
_ALIGNED = 0.006


def turned(image: Pixels, turns: int) -> Pixels:
    """Turn anticlockwise."""
    return np.ascontiguousarray(np.rot90(image, turns))


def faces_in_any_turn(image: Pixels, detector: Detector) -> tuple[Boxes, int | None]:
    """Look at all four turns in one picture. Return the faces in all, and the turn with the surest, if there is one."""
    small, mosaic = with_long_side(image, _TILE), np.zeros((2 * _TILE, 2 * _TILE, 3), dtype=np.uint8)
    for turns in range(4):
        tile = turned(small, turns)
        mosaic[turns // 2 * _TILE :, turns % 2 * _TILE :][: tile.shape[0], : tile.shape[1]] = tile
    if not len(faces := detector.detect(mosaic)):
        return faces, None
    halves, (height, width) = faces.centres >= _TILE, small.shape[:2]
    tiles = halves @ [1, 2]
    # As complex numbers, the corners in each tile are turned back by a product.
    origins = np.array([0, width, width + 1j * height, 1j * height])
    places = (faces.corners - _TILE * halves[:, None]) @ [1, 1j] * 1j ** tiles[:, None] + origins[tiles, None]
    found = Boxes(np.stack([places.real, places.imag], axis=2), faces.scores).moved(max(image.shape[:2]) / _TILE)
    return found, int(tiles[np.argmax(faces.scores + _AS_GIVEN * (tiles == 0))])


def turns_by_text(text: Boxes, shape: tuple[int, ...]) -> int:
    """Make the lines level. Then put a machine-readable zone at the bottom, or else the lines' starts on the left."""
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
    """Count the lines of a machine-readable zone, among boxes in shares of the page's width and height."""
    return min(int(((text.extents[:, 0] > _ZONE_WIDTH) & (text.centres[:, 1] > _ZONE_TOP)).sum()), MOST_LINES)


def _aligned(places: Pixels) -> int:
    return int((np.abs(places[:, None] - places) < _ALIGNED).sum() - len(places))
