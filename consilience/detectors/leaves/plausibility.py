"""Tell one leaf on a plain ground from bark, a document, a thicket, or several leaves."""

import cv2
import numpy as np

from consilience.detectors.ground import Ground
from consilience.detectors.images import ImageError, Pixels

# Nine tenths of a plain ground differ from its colour by less than this share of the leaf's contrast.
_PLAIN = 0.3
# A ground with more marks than this, of so many pixels or more, is printed on.
_MOST_MARKS, _MARK = 30, 12
# The leaf is this share of all that stands out from the ground, and this share of it stands out.
_ALONE, _SOLID = 0.6, 0.5
# The leaflets of a compound leaf may seem apart, but not as evenly as letters: one piece is this share of it.
_PIECE = 0.25
# At most this share of a leaf's outline runs along the side of the picture.
_CUT_OFF = 0.2
# Only a needle, which is at least so many times as long as wide, fills this share of the rectangle round it.
_NARROW, _BOX = 3, 0.88


def require_one_leaf(image: Pixels, ground: Ground, marked: Pixels, leaf: Pixels, outline: Pixels) -> None:
    """Raise an `ImageError` unless the mask `leaf`, which has this `outline`, can be one.

    `marked` are the pixels that stand out from the ground.
    """
    offsets, own = np.linalg.norm(image - ground.colour, axis=2), marked & (leaf > 0)
    away, least = cv2.dilate(leaf, np.ones((9, 9), np.uint8)) == 0, _PLAIN * np.median(offsets[own])
    on_the_frame = ((outline == 0) | (outline + 1 == leaf.shape[::-1])).any(axis=2)
    if not away.any() or np.quantile(offsets[away], 0.9) > least or _marks(away & (offsets > least)) > _MOST_MARKS:
        reason = "it does not show one thing on a plain ground"
    elif own.sum() < _ALONE * marked.sum() or _largest_piece(own) < _PIECE * leaf.sum():
        reason = "it shows several things, and not one leaf"
    elif own.sum() < _SOLID * leaf.sum():
        reason = "what it shows is not solid"
    elif on_the_frame.mean() > _CUT_OFF:
        reason = "what it shows runs off the picture"
    elif _is_box(leaf):
        reason = "it shows a rectangle"
    else:
        return
    raise ImageError(f"no leaf was found in it: {reason}")


def _marks(mask: Pixels) -> int:
    areas = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
    return int((areas >= _MARK).sum())


def _is_box(leaf: Pixels) -> bool:
    """Judge the body alone, without whatever thin things touch it."""
    radius = int(cv2.distanceTransform(leaf, cv2.DIST_L2, 3).max() / 8)
    body = cv2.morphologyEx(leaf, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2))
    outline = max(cv2.findContours(body, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], key=cv2.contourArea)
    sides = cv2.minAreaRect(outline)[1]
    return bool(max(sides) < _NARROW * min(sides) and cv2.contourArea(outline) > _BOX * np.prod(sides))


def _largest_piece(marked: Pixels) -> float:
    grown = cv2.dilate(marked.astype(np.uint8), np.ones((3, 3), np.uint8))
    outlines = cv2.findContours(grown, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return max(cv2.contourArea(outline) + cv2.arcLength(outline, True) / 2 for outline in outlines)
