"""The straight edges in a picture, and the quadrilaterals that they enclose."""

import cv2
import numpy as np

from consilience.core.numerics import Floats, Integers
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.images import Pixels

_MOST_LINES = 32
# In pixels: the shortest line segment, the furthest that a segment may be from its line, and a page's shortest side.
_SHORTEST, _STRAY, _LEAST_SIDE = 14, 2.0, 40
# An edge is fully visible where the colour changes by this many grey levels per pixel.
_CLEAR = 3.0
# A segment's contrast is capped at this many grey levels.
_STRONG = 30
# Perspective allows opposite sides a cosine above `_PARALLEL`, and adjacent sides a cosine below `_ACROSS`.
_PARALLEL, _ACROSS = np.cos(np.radians(28)), np.cos(np.radians(55))
# How far a corner may lie outside the picture, as a fraction of its size.
_OVERHANG = 0.15
#: The first four lines are the picture's frame: its top, right, bottom and left.
FRAME = 4


def colours(image: Pixels) -> Pixels:
    """Convert to CIELAB with both chroma channels doubled, because pale paper differs little from a table."""
    return (cv2.cvtColor(image, cv2.COLOR_RGB2LAB) * (1, 2, 2) - (0, 128, 128)).astype(np.float32)


def sampled(image: Pixels, points: Floats) -> Floats:
    """Return the three channels at `points` of any shape, whose last axis is x and y."""
    places = (points - 0.5).reshape(len(points), -1, 2).astype(np.float32)
    values = cv2.remap(image, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return values.reshape(*points.shape[:-1], 3)


class Edges:
    """The longest straight lines of a picture in `colours`, leaving out those of its `text`.

    Attributes
    ----------
    lines : (lines, 3) array
        A line is a x + b y + c = 0, where (a, b) has the length 1.
    """

    def __init__(self, image: Pixels, text: Boxes) -> None:
        self.size = width, height = image.shape[1::-1]
        frame = [(0, 1, 0), (1, 0, -width), (0, 1, -height), (1, 0, 0)]
        self.lines = np.array([*frame, *_best(*_joined(image, _segments(image, text)))], dtype=float)
        self._along = self.lines[:, [1, 0]] * (1, -1)
        self._reach = int(np.hypot(width, height))
        self._totals = self._shown(image).cumsum(axis=1)

    def seen(self, lines: Integers, start: Floats, end: Floats) -> Floats:
        """Return the length of visible edge, in pixels, on each of the `lines` between `start` and `end`."""
        first, last = (self._total(lines, point) for point in (start, end))
        return np.abs(last - first)

    def quadrilaterals(self, held: Floats, weights: Floats, most: int) -> tuple[Floats, Integers]:
        """Return the corners and the side lines of the `most` promising quadrilaterals, with the frame first.

        A quadrilateral scores well if its sides are visible and it contains the points `held`, whose `weights` sum to
        1.
        """
        normals = self.lines[:, :2]
        cosines = normals @ normals.T
        first, second = np.nonzero(np.triu(np.abs(cosines) > _PARALLEL, 1))
        beyond = self.lines[:, 2:] + normals @ held.T > 0
        between = (beyond[first] != beyond[second]) == (cosines[first, second] > 0)[:, None]
        share = (between * weights) @ between.T if len(held) else np.ones((len(first),) * 2)
        across = np.abs(cosines) < _ACROSS
        across = across[first] & across[second]
        one, other = np.nonzero(np.triu(across[:, first] & across[:, second] & (share > 0.15)))
        sides = np.column_stack([first[one], first[other], second[one], second[other]])

        crossings = np.cross(self.lines[:, None], self.lines)
        crossings = crossings[..., :2] / np.where(np.abs(crossings[..., 2:]) < 0.1, 0.1, crossings[..., 2:])
        corners = crossings[sides, np.roll(sides, 1, axis=1)]
        ends = np.roll(corners, -1, axis=1)
        steps = ends - corners
        lengths, turns = np.linalg.norm(steps, axis=2), cross(steps, np.roll(steps, -1, axis=1))
        valid = (lengths.min(axis=1) > _LEAST_SIDE) & (np.abs(np.sign(turns).sum(axis=1)) == 4)
        valid &= (np.abs(corners / self.size - 0.5) < 0.5 + _OVERHANG).all(axis=(1, 2))
        shown = np.where(sides < FRAME, 0.55, self.seen(sides, corners, ends) / lengths.clip(1))
        score = shown.mean(axis=1) + shown.min(axis=1) / 3 + share[one, other] / 2
        best = np.flatnonzero(valid & (sides.max(axis=1) >= FRAME))
        best = best[np.argsort(-score[best], kind="stable")[:most]]
        whole = Boxes.upright([0, 0, *self.size], [1]).corners
        return np.concatenate([whole, corners[best]]), np.concatenate([[np.arange(FRAME)], sides[best]])

    def _total(self, lines: Integers, points: Floats) -> Floats:
        along = (self._along[lines] * points).sum(axis=-1)
        return self._totals[lines, ((along + self._reach) / 2).astype(int).clip(0, self._reach - 1)]

    def _shown(self, image: Pixels) -> Floats:
        """Return the length of visible, parallel edge in each two-pixel step along each line."""
        normals = self.lines[:, None, :2]
        steps = np.arange(-self._reach, self._reach, 2)[:, None]
        points = steps * self._along[:, None] - self.lines[:, None, 2:] * normals
        blurred = cv2.GaussianBlur(image, (0, 0), 1)
        slopes = [cv2.Sobel(blurred, cv2.CV_32F, *order, scale=1 / 8) for order in [(1, 0), (0, 1)]]
        x, y = (sampled(slope, points) for slope in slopes)
        a, b = normals[..., :1], normals[..., 1:]
        across, along = np.linalg.norm(a * x + b * y, axis=2), np.linalg.norm(b * x - a * y, axis=2)
        inside = ((points > 0) & (points < self.size)).all(axis=2)
        return 2 * ((across - 2.5 * along) / _CLEAR).clip(0, 1) * inside


def cross(first: Floats, second: Floats) -> Floats:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _segments(image: Pixels, text: Boxes) -> Floats:
    """Return the end points of the line segments in all three channels, except those inside text."""
    detector = cv2.createLineSegmentDetector(cv2.LSD_REFINE_STD, scale=0.6, quant=1.0)
    found = [detector.detect(channel)[0] for channel in cv2.split(image.clip(0, 255).astype(np.uint8))]
    segments = np.concatenate([np.empty((0, 2, 2)), *(own.reshape(-1, 2, 2) + 0.8 for own in found if own is not None)])
    segments = segments[np.linalg.norm(segments[:, 1] - segments[:, 0], axis=1) > _SHORTEST]
    written = np.zeros(image.shape[:2], np.uint8)
    for corners in text.corners:
        cv2.fillConvexPoly(written, corners.round().astype(np.int32), [1])
    written = cv2.erode(written, np.ones((3, 3), np.uint8))
    x, y = np.clip(segments.mean(axis=1), 0, np.subtract(image.shape[1::-1], 1)).astype(int).T
    return segments[written[y, x] == 0]


def _joined(image: Pixels, segments: Floats) -> tuple[Floats, Floats]:
    """Join collinear segments, such as those on both sides of a thumb. Return the lines and a score for each."""
    if not len(segments):
        return np.empty((0, 3)), np.empty(0)
    steps = segments[:, 1] - segments[:, 0]
    lengths = np.linalg.norm(steps, axis=1)
    places = segments[:, :1] + np.linspace(0.1, 0.9, 5)[:, None] * steps[:, None]
    aside = (3 * steps[:, ::-1] * (1, -1) / lengths[:, None])[:, None]
    contrast = np.linalg.norm(np.mean(sampled(image, places + aside) - sampled(image, places - aside), axis=1), axis=1)
    # One long segment is better evidence than many short ones, as from a keyboard. Wood grain has little contrast.
    scores = lengths**1.5 * np.minimum(contrast, _STRONG)
    free, lines, totals = np.ones(len(segments), dtype=bool), [], []
    for seed in np.argsort(-scores)[: 16 * _MOST_LINES]:
        if not free[seed]:
            continue
        centre, along = segments[seed].mean(axis=0), steps[seed] / lengths[seed]
        own = free & (np.abs(cross(along, segments - centre)).max(axis=1) < _STRAY)
        free &= ~own
        ends, weights = segments[own].reshape(-1, 2), np.repeat(lengths[own] ** 2, 2)
        centre = np.average(ends, axis=0, weights=weights)
        normal = np.linalg.eigh((ends - centre).T * weights @ (ends - centre))[1][:, 0]
        lines.append(np.append(normal, -normal @ centre))
        totals.append(scores[own].sum())
    return np.array(lines), np.array(totals)


def _best(lines: Floats, scores: Floats) -> Floats:
    """Keep the best lines in the dominant direction and as many others, which wood grain would otherwise displace."""
    order = np.argsort(-scores)
    doubled = (lines[order, :2] @ [1, 1j]) ** 2
    main = (doubled * np.conj(doubled[:_MOST_LINES].sum())).real > 0
    return lines[np.append(order[main][:_MOST_LINES], order[~main][:_MOST_LINES])]
