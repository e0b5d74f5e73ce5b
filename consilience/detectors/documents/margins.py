"""Cut away the plain ground round a page. This needs no detector, and is exact to a pixel."""

from collections.abc import Callable

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.perspective import flattened
from consilience.detectors.ground import Ground, find_ground
from consilience.detectors.images import Pixels, shrunk

# The page is looked for in a copy with this longer side.
_SIDE = 640
# A pixel is off the ground at this many standard deviations of the ground's grain.
_OFF_GROUND = 5.0
# A page's edge shows along this share of its outline, within so many pixels of a straight line.
_EDGED, _STRAIGHT = 0.7, 1.5
# Paper as white and as even as this cannot be told from a scanner's lid.
_WHITE, _EVEN = 235, 2.0
# Print changes by this many levels within three pixels.
_SHARP = 50
# A plain ground makes up this share of the rim.
_PLAIN = 0.5
_LEAST_SHARE, _MOST_SHARE = 0.02, 0.985


def by_edges(image: Pixels) -> Floats | None:
    """Return the corners of a page that lies alone on a plain ground, and shows all its edges."""
    return _found(image, _by_edges)


def trimmed(image: Pixels) -> Pixels:
    """Crop white paper to what is printed on it.

    On a scanner's white lid, white paper has no edge. The same paper on a dark ground then comes out the same.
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
    # Compression leaves ripples beside a strong edge.
    least = max(_OFF_GROUND, 0.2 * float(np.median(off)) if len(off) else 0)
    return cv2.medianBlur((distance > least).astype(np.uint8), 3)


def _by_print(image: Pixels, ground: Ground) -> Floats | None:
    if ground.noise > _EVEN or ground.colour.mean() < _WHITE:
        return None
    marked = cv2.medianBlur((ground.distance(image) > _OFF_GROUND).astype(np.uint8), 3)
    return _rectangle(cv2.findNonZero(marked)) if marked.any() else None


def _by_edges(image: Pixels, ground: Ground) -> Floats | None:
    """Return the corners of the one thing on the ground, if it is solid and has four straight edges."""
    marked = _marked(image, ground)
    outlines = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    sizes = np.array([cv2.contourArea(cv2.convexHull(outline)) for outline in outlines])
    if not sizes.any():
        return None
    points = np.concatenate([own for own, size in zip(outlines, sizes, strict=True) if size > sizes.max() / 20])
    hull = cv2.convexHull(points)
    steps = cv2.morphologyEx(cv2.medianBlur(image, 3), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    sharp = steps.max(axis=2) > _SHARP
    # A rectangle is found even if the ground hides a corner. Only a photograph at a slant needs more.
    for rough in [_rectangle(hull), *(cv2.approxPolyN(hull.astype(np.float32), 4) if len(hull) > 4 else [])]:
        corners = _fitted(np.reshape(rough, (-1, 2)), points[:, 0] + 0.5, marked.shape)
        if corners is not None:
            page = cv2.fillConvexPoly(np.zeros_like(marked), corners.round().astype(np.int32), [1])
            outside = cv2.dilate(page, np.ones((9, 9), np.uint8)) == 0
            border = page > cv2.erode(page, np.ones((11, 11), np.uint8))
            # A panel on a page has edges too, but also print beside it.
            bare = marked[outside].sum() < 0.1 * marked.sum() and sharp[outside].sum() <= 0.05 * sharp.sum()
            if bare and marked[border].sum() > _EDGED * border.sum():
                return corners
    return None


def _fitted(rough: Floats, points: Floats, shape: tuple[int, ...]) -> Pixels | None:
    """Move each side of a `rough` quadrilateral onto the `points` near it, and return the corners if they fit."""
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
    """Return the upright rectangle round some pixels, unless a turned one is clearly smaller."""
    left, top, width, height = cv2.boundingRect(points)
    centre, (across, down), angle = cv2.minAreaRect(points)
    if (across + 1) * (down + 1) < 0.96 * width * height:
        return cv2.boxPoints((centre, (across + 1, down + 1), angle)) + 0.5
    return np.array([(left, top), (left + width, top), (left + width, top + height), (left, top + height)], np.float32)
