"""Check that a picture shows one leaf on a plain background, and not bark, a document or several leaves."""

import cv2
import numpy as np

from consilience.detectors.ground import Ground
from consilience.detectors.images import ImageError, Pixels

# In a plain background, 90% of the pixels differ from its colour by less than this fraction of the leaf's contrast.
_PLAIN = 0.3
# A background counts as printed if it has more than `_MOST_MARKS` marks of at least `_MARK` pixels.
_MOST_MARKS, _MARK = 30, 12
# The leaf must hold the fraction `_ALONE` of all foreground pixels, and `_SOLID` of its area must be foreground.
_ALONE, _SOLID = 0.6, 0.5
# The largest connected piece must be this fraction of the leaf. That admits separate leaflets, but not printed letters.
_PIECE = 0.25
# The largest fraction of the outline that may run along the picture's border.
_CUT_OFF = 0.2
# A shape that fills the fraction `_BOX` of its bounding rectangle is rejected, unless it is a needle: at least
# `_NARROW` times as long as wide.
_NARROW, _BOX = 3, 0.88


def require_one_leaf(image: Pixels, ground: Ground, marked: Pixels, leaf: Pixels, outline: Pixels) -> None:
    """Raise an `ImageError` unless the mask `leaf`, with this `outline`, is plausibly one leaf.

    `marked` is the mask of all foreground pixels.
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
    """Tell whether a mask is a rectangle, ignoring any thin parts attached to it."""
    radius = int(cv2.distanceTransform(leaf, cv2.DIST_L2, 3).max() / 8)
    body = cv2.morphologyEx(leaf, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2))
    outline = max(cv2.findContours(body, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0], key=cv2.contourArea)
    sides = cv2.minAreaRect(outline)[1]
    return bool(max(sides) < _NARROW * min(sides) and cv2.contourArea(outline) > _BOX * np.prod(sides))


def _largest_piece(marked: Pixels) -> float:
    grown = cv2.dilate(marked.astype(np.uint8), np.ones((3, 3), np.uint8))
    outlines = cv2.findContours(grown, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return max(cv2.contourArea(outline) + cv2.arcLength(outline, True) / 2 for outline in outlines)
