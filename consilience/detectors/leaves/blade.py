"""Separate a leaf's blade from its stalk, and find its base and apex."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from consilience.core.numerics import Booleans, Floats
from consilience.detectors.images import Pixels
from consilience.detectors.leaves.segmentation import SIZE, filled, outline_of, segment

POINTS = 2048
# A stalk is thinner than the fraction `_THIN` of the blade's thickest part, and `_THINNEST` of the leaf's size.
_THIN, _THINNEST = 0.3, 0.04
# The number of candidate directions for the axis, and of rays that test its symmetry.
_RAYS = 180
# The apex is the point furthest ahead of the stalk, with this penalty on its distance from the axis.
_OFF_AXIS = 0.15
# The fraction of a typical leaf's area that is asymmetric even about its true axis.
_USUAL_ASYMMETRY = 0.01
# The weights of a linear score for an end being the base. Each applies to the outline's turning angle over that number
# of points. A base is blunt, narrows to the stump of its stalk, and is broad further out.
_BASE_TURNS = {8: -0.5, 32: 0.5, 64: 0.5, 128: -1.0, 256: -1.0}


@dataclass(frozen=True)
class Blade:
    """A leaf without its stalk.

    Attributes
    ----------
    image, mask, stalk : arrays
        The part of the image round the leaf, and the masks of blade and stalk in it.
    points : (POINTS,) complex array
        The outline as x + iy in pixels, equally spaced, and running clockwise on the screen from the base.
    apex : int
        The index of the apex in `points`.
    centre, axis : complex
        The centroid, and the direction from base to apex, with the length of the blade's diameter.
    """

    image: Pixels
    mask: Pixels
    stalk: Pixels
    points: Pixels
    apex: int
    centre: complex
    axis: complex

    @property
    def upright(self) -> Pixels:
        """The outline centred on the origin, with a diameter of 1 and the apex along the real axis."""
        return (self.points - self.centre) / self.axis


def find_blade(image: Pixels) -> Blade:
    image, whole = segment(image)
    stalk = _stalk(whole)
    mask = filled(whole - stalk)
    outline = outline_of(mask)
    moments = cv2.moments(outline)
    centre = complex(moments["m10"], moments["m01"]) / max(moments["m00"], 1)
    points = evenly(smoothed(outline[::-1, 0] @ [1, 1j], 1.2), POINTS)
    joint = np.argwhere(cv2.dilate(stalk, np.ones((3, 3), np.uint8)) & mask) @ [1j, 1]
    base, apex = _ends(mask, points, centre, joint.mean() if len(joint) else None)
    direction = points[apex] - points[base]
    axis = 2 * cv2.minEnclosingCircle(outline)[1] * np.exp(1j * np.angle(direction))
    return Blade(image, mask, stalk, np.roll(points, -base), (apex - base) % POINTS, centre, complex(axis))


def smoothed(points: Pixels, steps: float) -> Pixels:
    """Smooth a closed curve with a Gaussian whose standard deviation is `steps` points."""
    return np.fft.ifft(np.fft.fft(points) * np.exp(-2 * (np.pi * steps * np.fft.fftfreq(len(points))) ** 2))


def evenly(points: Pixels, count: int) -> Pixels:
    """Resample a closed curve in equal steps, from its first point."""
    closed = np.append(points, points[0])
    along = np.append(0, np.abs(np.diff(closed)).cumsum())
    return np.interp(np.linspace(0, along[-1], count, endpoint=False), along, closed)


def turns(points: Pixels, at: Any, steps: Any) -> Floats:
    """Return the outline's turning angle `at` a point, between the chords to the points `steps` before and after."""
    return np.angle((points[(at + steps) % len(points)] - points[at]) * np.conj(points[at] - points[at - steps]))


def lean(points: Pixels, apex: int, fine: float, coarse: float) -> float:
    """Return the skewness of the margin's slope between two scales. It is positive if teeth lean towards the apex."""
    slope = np.angle(np.gradient(smoothed(points, fine)) * np.conj(np.gradient(smoothed(points, coarse))))
    towards = np.where(np.arange(POINTS) < apex, slope, -slope)[on_sides(apex)]
    return float((towards**3).mean() / ((towards**2).mean() + 0.01) ** 1.5)


def on_sides(apex: int) -> Booleans:
    """Mark the points that are near neither end, on an outline that starts at the base."""
    return np.abs(np.arange(POINTS)[:, None] - [0, apex, POINTS]).min(axis=1) > POINTS / 25


def _stalk(mask: Pixels) -> Pixels:
    """Mark the longest thin part that has a free end and does not taper. A long tip or a tooth would taper."""
    depth = cv2.distanceTransform(mask, cv2.DIST_L2, 5)
    radius = min(_THIN * depth.max(), _THINNEST * SIZE / 2)
    beyond = cv2.distanceTransform((depth < radius).astype(np.uint8), cv2.DIST_L2, 5) - radius
    # The midrib of a compound leaf is thin too. The second threshold isolates the end that has no leaflets.
    for cut in (1.5, 1.5 * radius):
        count, parts, figures, _ = cv2.connectedComponentsWithStats(((beyond > cut) & (mask > 0)).astype(np.uint8))
        scores = {}
        for part in 1 + np.argsort(-figures[1:count, cv2.CC_STAT_AREA])[:8]:
            left, top, width, height = figures[part, :4]
            window = np.s_[top : top + height, left : left + width]
            reach, thickness = (values[window][parts[window] == part] for values in (beyond, depth))
            length = reach.max()
            tip, middle = (thickness[reach > share * length].max() for share in (0.7, 0.3))
            scores[part] = (length - cut) / (2 * radius) * min(tip / middle, 1) ** 3 * (length > 3 * middle)
        if scores and max(scores.values()) > 1:
            stalk = (parts == max(scores, key=scores.__getitem__)).astype(np.uint8)
            if filled(mask - stalk).sum() > 0.97 * (mask - stalk).sum():
                return stalk
    return np.zeros_like(mask)


def _ends(mask: Pixels, points: Pixels, centre: complex, joint: complex | None) -> tuple[int, int]:
    """Return the indices of the base and the apex. The base is at the stalk's `joint`, if there is one."""
    if joint is not None:
        base = int(np.abs(points - joint).argmin())
        ahead = (points - centre) * np.exp(-1j * np.angle(centre - points[base]))
        return base, _sharpest_near(points, int(np.argmax(ahead.real - _OFF_AXIS * np.abs(ahead.imag))))
    axis = _mirror_axis(mask, points - centre, centre)
    first, second = (_end_towards(points - centre, direction) for direction in (axis, -axis))
    return (first, second) if _is_base(points, first, second) else (second, first)


def _mirror_axis(mask: Pixels, points: Pixels, centre: complex) -> complex:
    """Return the blade's axis of greatest symmetry. Of two equally symmetric axes, the longer is preferred."""
    radius = np.abs(points).max()
    flags = cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS
    polar = cv2.warpPolar(255 * mask, (128, _RAYS), (centre.real, centre.imag), radius, flags) / 255
    polar = gaussian_filter1d(polar, 1.5, axis=0, mode="wrap") * np.sqrt(np.arange(128))
    overlap = np.fft.irfft((np.fft.rfft(polar, axis=0) ** 2).sum(axis=1), _RAYS) / (polar**2).sum()
    directions = np.exp(1j * np.pi * np.arange(_RAYS) / _RAYS)
    along = (points[::8, None] / directions).real
    return directions[np.argmin((1 - overlap + _USUAL_ASYMMETRY) / np.ptp(along, axis=0))]


def _end_towards(points: Pixels, direction: complex) -> int:
    """Return the index of the tip or notch in about this direction, on an outline centred on the origin."""
    turned = points * np.exp(-1j * np.angle(direction))
    off = np.abs(np.angle(turned))
    crossings = np.flatnonzero((turned.real > 0) & (turned.imag * np.roll(turned.imag, 1) <= 0))
    return _sharpest_near(points, crossings[turned.real[crossings].argmax()] if len(crossings) else off.argmin())


def _sharpest_near(points: Pixels, start: int) -> int:
    steps = np.arange(-POINTS // 12, POINTS // 12)
    near = (start + steps) % POINTS
    bend = np.abs(points - smoothed(points, POINTS / 50))[near]
    return int(near[np.argmax(bend * np.exp(-((steps / (POINTS / 14)) ** 2)))])


def _is_base(points: Pixels, first: int, second: int) -> bool:
    """Tell whether `first` is the base, from the shapes of both ends and because teeth lean towards the apex."""
    steps, weights = np.array(list(_BASE_TURNS)), np.array(list(_BASE_TURNS.values()))
    rolled, apex = np.roll(points, -first), (second - first) % POINTS
    teeth = sum(lean(rolled, apex, fine, coarse) for fine, coarse in [(2, 12), (8, 50)])
    return bool((turns(points, first, steps) - turns(points, second, steps)) @ weights + teeth / 2 > 0)
