"""Segment a leaf from a plain background."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from consilience.detectors.ground import Ground, find_ground
from consilience.detectors.images import ImageError, Pixels, resized, warped, with_long_side
from consilience.detectors.leaves.light import lit
from consilience.detectors.leaves.plausibility import require_one_leaf

#: Every leaf is scaled to this diameter, in pixels.
SIZE = 640
_PADDING = 24
# The leaf is first looked for in a copy with this longer side.
_ROUGH_SIDE = 400
# A leaf differs from the background by `_OFF_GROUND` standard deviations of its noise and `_LEAST_CONTRAST` grey
# levels.
_OFF_GROUND, _LEAST_CONTRAST = 4.0, 12.0
# A shadow removes up to the fraction `_SHADOW` of the light, and does not change the hue. A leaf whose hue differs from
# the background's by `_COLOURED` can therefore be told from its shadow.
_SHADOW, _COLOURED = 0.35, 10.0
_HUE_WEIGHT = 4.0
# The mask's threshold, as a fraction of the leaf's typical contrast. It is below a half so that pale parts are
# included.
_EDGE = 0.42
_LEAST_PIXELS = 32


def segment(image: Pixels) -> tuple[Pixels, Pixels]:
    """Return the image cropped to the leaf and scaled to `SIZE`, and the mask of the leaf with its stalk."""
    for _ in range(2):
        small = with_long_side(image, _ROUGH_SIDE)
        ground = lit(small, find_ground(small))
        split = _split(small, ground.colour)
        coloured, contrast = _appearance(small, ground, split)
        marked = _contrast(split, coloured) > _EDGE * contrast
        marked = _without_surroundings(marked)
        leaf = filled(_joined(cv2.dilate(marked.astype(np.uint8), np.ones((3, 3), np.uint8))))
        outline = outline_of(leaf)
        scale = np.divide(image.shape[1::-1], small.shape[1::-1])
        if (corners := _sheet(outline)) is None:
            break
        # A rectangle may be a sheet of paper on a table, so look for the leaf inside it.
        image = warped(image, (0.96 * corners + 0.04 * corners.mean(axis=0)) * scale)
    else:
        raise ImageError("no leaf was found in it: it shows a rectangle")
    require_one_leaf(small, ground, marked, leaf, outline)
    if (size := 2 * cv2.minEnclosingCircle(outline)[1] * scale.max()) < _LEAST_PIXELS:
        raise ImageError(f"no leaf was found in it: the largest thing is under {_LEAST_PIXELS} pixels long")
    # The crop has a margin, in case a thin stalk was missed in the small copy.
    low, high = outline.min(axis=(0, 1)) * scale, (outline.max(axis=(0, 1)) + 1) * scale
    (left, top), (right, bottom) = np.clip([low - size / 10, high + size / 10], 0, image.shape[1::-1]).astype(int)
    close = resized(image[top:bottom, left:right], SIZE / size)
    (x, y), (u, v) = np.divide([left, top], scale).astype(int), np.ceil(np.divide([right, bottom], scale)).astype(int)
    colour = cv2.resize(ground.colour[y:v, x:u], close.shape[1::-1])
    score = cv2.GaussianBlur(np.minimum(_contrast(_split(close, colour), coloured), 2 * _EDGE * contrast), (0, 0), 0.8)
    padding = [_PADDING] * 4
    mask = cv2.copyMakeBorder((score > _EDGE * contrast).astype(np.uint8), *padding, cv2.BORDER_CONSTANT)
    padded = cv2.copyMakeBorder(close, *padding, cv2.BORDER_CONSTANT, value=colour[0, 0].tolist())
    return padded, filled(_joined(mask))


def outline_of(mask: Pixels) -> Pixels:
    """Return the outer contour of the largest component of a mask, in OpenCV's layout."""
    return max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=cv2.contourArea)


def filled(mask: Pixels) -> Pixels:
    """Keep the largest component of a mask, and fill its holes."""
    if not mask.any():
        raise ImageError("no leaf was found in it")
    return cv2.drawContours(np.zeros_like(mask), [outline_of(mask)], 0, [1], cv2.FILLED)


def _split(image: Pixels, colour: Pixels) -> tuple[Pixels, Pixels, Pixels]:
    """Return the background's brightness, and each pixel's difference from it in lightness and in hue."""
    brightness = np.sqrt(np.einsum("ijk,ijk->ij", colour, colour))
    offset = image - colour
    lighter = np.einsum("ijk,ijk->ij", offset, colour) / np.maximum(brightness, 1)
    return brightness, lighter, np.sqrt(np.maximum(np.einsum("ijk,ijk->ij", offset, offset) - lighter**2, 0))


def _contrast(split: tuple[Pixels, ...], coloured: bool) -> Pixels:
    brightness, lighter, hue = split
    if coloured:
        return cv2.magnitude(np.maximum(np.maximum(lighter, -lighter - _SHADOW * brightness), 0), _HUE_WEIGHT * hue)
    return cv2.magnitude(lighter, hue)


def _appearance(image: Pixels, ground: Ground, split: tuple[Pixels, ...]) -> tuple[bool, float]:
    """Return whether the foreground differs from the background in hue, and its typical contrast."""
    plain = _contrast(split, coloured=False)
    off = (ground.distance(image) > _OFF_GROUND) & (plain > _LEAST_CONTRAST * np.sqrt(3))
    off = cv2.medianBlur(off.astype(np.uint8), 3) > 0
    if not off.any():
        raise ImageError("no leaf was found in it: nothing stands out from a plain ground")
    # The upper quartile belongs to the leaf even if a shadow is larger.
    coloured = ground.colour.mean() > 3 * _COLOURED and np.quantile(split[2][off], 0.75) > _COLOURED
    scores = _contrast(split, bool(coloured))[off]
    return bool(coloured), float(np.median(scores[scores >= np.quantile(scores, 0.9) / 3]))


def _without_surroundings(marked: Pixels) -> Pixels:
    """Unmark components that enter from the border, such as a thumb or the table, if enough foreground remains."""
    count, pieces, figures, _ = cv2.connectedComponentsWithStats(marked.astype(np.uint8))
    contact = np.bincount(np.concatenate([pieces[0], pieces[-1], pieces[:, 0], pieces[:, -1]]), minlength=count)
    middle = pieces[len(pieces) // 3 : -len(pieces) // 3, pieces.shape[1] // 3 : -pieces.shape[1] // 3]
    extents = figures[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(axis=1)
    free = (contact < extents / 4) | np.isin(range(count), middle)
    free[0] = False
    return free[pieces] if figures[free, cv2.CC_STAT_AREA].sum() > marked.sum() / 20 else marked


def _sheet(outline: Pixels) -> Pixels | None:
    """Return the corners of an outline that has four straight sides. A narrow one must have right angles too."""
    hull = cv2.convexHull(outline).astype(np.float32)
    corners = (cv2.approxPolyN(hull, 4) if len(hull) > 4 else hull).reshape(-1, 2)
    sides = cv2.minAreaRect(hull)[1]
    straight = len(corners) == 4 and cv2.contourArea(outline) > 0.975 * cv2.contourArea(corners)
    if straight and (max(sides) < 3 * min(sides) or cv2.contourArea(outline) > 0.97 * np.prod(sides)):
        return corners
    return None


def _joined(mask: Pixels) -> Pixels:
    """Bridge small gaps between large components, such as leaflets whose thin stalks were too faint to detect."""
    count, pieces, figures, _ = cv2.connectedComponentsWithStats(mask)
    areas = figures[:, cv2.CC_STAT_AREA] * (np.arange(count) > 0)
    large = areas > areas.max() / 50
    if large.sum() < 2:
        return mask
    outlines = [
        outline_of((pieces == piece).astype(np.uint8))[::2, 0] for piece in np.argsort(-areas)[: min(large.sum(), 30)]
    ]
    for at, own in enumerate(outlines):
        tree = KDTree(own)
        for other in outlines[:at]:
            gaps, nearest = tree.query(other, distance_upper_bound=max(mask.shape) / 25)
            if np.isfinite(gaps.min()):
                cv2.line(mask, other[gaps.argmin()].tolist(), own[nearest[gaps.argmin()]].tolist(), [1], 2)
    return mask
