"""Crop away the plain background around a page. This needs no detector, and is accurate to a pixel."""

from collections.abc import Callable

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.perspective import flattened
from consilience.detectors.ground import Ground, find_ground
from consilience.detectors.images import Pixels, shrunk

# The page is looked for in a copy with this longer side.
_SIDE = 640
# A pixel is foreground if it differs from the background by this many standard deviations of its noise.
_OFF_GROUND = 5.0
# The fraction `_EDGED` of a page's outline must be visible, within `_STRAIGHT` pixels of a straight line.
_EDGED, _STRAIGHT = 0.7, 1.5
# Paper with this brightness and no more noise than this cannot be told from a scanner's lid.
_WHITE, _EVEN = 235, 2.0
# Print changes by this many grey levels within three pixels.
_SHARP = 50
# A plain background must make up this fraction of the rim.
_PLAIN = 0.5
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.985


def by_edges(image: Pixels) -> Floats | None:
    """Return the corners of a page that lies alone on a plain background with all its edges visible, or None."""
    return _found(image, _by_edges)


def trimmed(image: Pixels) -> Pixels:
    """Crop white paper to its printed area.

    White paper has no visible edge against a scanner's lid. Cropping it always gives the same result on any background.
    """
    corners = _found(image, _by_print)
    return image if corners is None else flattened(image, corners)


def is_scanned(image: Pixels) -> bool:
    """Tell whether the rim is of one colour, and more evenly lit than it is in any photograph."""
    ground = find_ground(shrunk(image, _SIDE))
    return bool(ground.share >= _PLAIN and max(ground.noise, np.ptp(ground.colour, axis=(0, 1)).max() / 2) <= _EVEN)


def _found(image: Pixels, find: Callable[[Pixels, Ground], Floats | None]) -> Floats | None:
    small = shrunk(image, _SIDE)
    if min(small.shape[:2]) >= 32 and (ground := find_ground(small)).share >= _PLAIN:
        corners = find(small, ground)
        if corners is not None and _LEAST_SHARE < cv2.contourArea(corners) / small[..., 0].size < _MOST_SHARE:
            return corners * np.divide(image.shape[1::-1], small.shape[1::-1])
    return None


def _marked(image: Pixels, ground: Ground) -> Pixels:
    distance = ground.distance(cv2.GaussianBlur(image, (0, 0), 1.2) if ground.noise > _EVEN else image)
    off = distance[distance > _OFF_GROUND]
    # The threshold rises with the contrast, to ignore compression artefacts beside a strong edge.
    least = max(_OFF_GROUND, 0.2 * float(np.median(off)) if len(off) else 0)
    return cv2.medianBlur((distance > least).astype(np.uint8), 3)


def _by_print(image: Pixels, ground: Ground) -> Floats | None:
    if ground.noise > _EVEN or ground.colour.mean() < _WHITE:
        return None
    marked = cv2.medianBlur((ground.distance(image) > _OFF_GROUND).astype(np.uint8), 3)
    return _rectangle(cv2.findNonZero(marked)) if marked.any() else None


def _by_edges(image: Pixels, ground: Ground) -> Floats | None:
    """Return the corners of the foreground, if it is solid and has four straight edges."""
    marked = _marked(image, ground)
    outlines = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    sizes = np.array([cv2.contourArea(cv2.convexHull(outline)) for outline in outlines])
    if not sizes.any():
        return None
    points = np.concatenate([own for own, size in zip(outlines, sizes, strict=True) if size > sizes.max() / 20])
    hull = cv2.convexHull(points)
    steps = cv2.morphologyEx(cv2.medianBlur(image, 3), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    sharp = steps.max(axis=2) > _SHARP
    # Try a rectangle first, which tolerates a hidden corner. A photograph at a slant needs a general quadrilateral.
    for rough in [_rectangle(hull), *(cv2.approxPolyN(hull.astype(np.float32), 4) if len(hull) > 4 else [])]:
        corners = _fitted(np.reshape(rough, (-1, 2)), points[:, 0] + 0.5, marked.shape)
        if corners is not None:
            page = cv2.fillConvexPoly(np.zeros_like(marked), corners.round().astype(np.int32), [1])
            outside = cv2.dilate(page, np.ones((9, 9), np.uint8)) == 0
            border = page > cv2.erode(page, np.ones((11, 11), np.uint8))
            # A panel on a page has four edges too, but it has print outside them.
            bare = marked[outside].sum() < 0.1 * marked.sum() and sharp[outside].sum() <= 0.05 * sharp.sum()
            if bare and marked[border].sum() > _EDGED * border.sum():
                return corners
    return None


def _fitted(rough: Floats, points: Floats, shape: tuple[int, ...]) -> Pixels | None:
    """Refit each side of a `rough` quadrilateral to the nearby `points`. Return the corners if the fit is good."""
    if len(rough) != 4:
        return None
    lines, seen, total = [], 0.0, 0.0
    for start, end in zip(rough, np.roll(rough, -1, axis=0), strict=True):
        length = float(np.linalg.norm(end - start))
        along = (end - start) / max(length, 1)
        normal = np.array([-along[1], along[0]])
        near = points[np.abs((points - start) @ normal) < 3 + 0.01 * max(shape)]
        middle = (start + end) / 2
        # Where the page runs off the image, there is no edge to see.
        if min(*middle, *(np.array(shape[::-1]) - middle)) > 2:
            total += length
            if len(near) > length / 4 > 2:
                along, start = cv2.fitLine(near.astype(np.float32), cv2.DIST_L1, 0, 0.01, 0.01).reshape(2, 2)
                normal = np.array([-along[1], along[0]])
                on_line = near[np.abs((near - start) @ normal) < _STRAIGHT] @ along
                seen += min(3 * len(np.unique(on_line // 3)), length)
        lines.append([*normal, -normal @ start])
    crossings = np.cross(np.roll(lines, 1, axis=0), lines)
    if seen <= _EDGED * total or np.abs(crossings[:, 2]).min() < 0.5:
        return None
    corners = (crossings[:, :2] / crossings[:, 2:]).astype(np.float32)
    return corners if np.abs(corners - rough).max() < 0.05 * max(shape) else None


def _rectangle(points: Pixels) -> Floats:
    """Return the axis-aligned bounding rectangle of some pixels, or a rotated one if that is at least 4% smaller."""
    left, top, width, height = cv2.boundingRect(points)
    centre, (across, down), angle = cv2.minAreaRect(points)
    if (across + 1) * (down + 1) < 0.96 * width * height:
        return cv2.boxPoints((centre, (across + 1, down + 1), angle)) + 0.5
    return np.array([(left, top), (left + width, top), (left + width, top + height), (left, top + height)], np.float32)
