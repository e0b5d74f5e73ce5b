"""Descriptors of a blade's outline that are invariant to its size and rotation."""

import cv2
import numpy as np
from scipy.signal import find_peaks

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels
from consilience.detectors.leaves.blade import POINTS, Blade, evenly, lean, on_sides, smoothed, turns

_QUANTILES = [0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98]
# The least length and depth of a tooth, as fractions of the diameter. Finer detail is lost in a small image.
_FINEST, _GRAIN = 0.005, 0.0004


def shape(blade: Blade) -> Floats:
    """Describe the blade's overall shape and its lobes."""
    points = evenly(smoothed(blade.upright, 6), 512)
    plane = _plane(points)
    hull = cv2.convexHull(plane)
    area, around = cv2.contourArea(plane), cv2.arcLength(hull, True)
    moments = cv2.moments(plane)
    spread = np.linalg.eigvalsh([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / area
    radii, length, width = np.abs(points), np.ptp(points.real), np.ptp(points.imag)
    sizes = [area, around, cv2.arcLength(plane, True), length, width, *spread, radii.max(), radii.mean(), radii.std()]
    fills = [1.005 - area / cv2.contourArea(hull), area / length / width, area**2 / spread.prod()]
    harmonics = np.abs(np.fft.rfft(radii / radii.mean()))[1:17] / len(points)
    bends = [np.quantile(turns(points, np.arange(512), step), _QUANTILES) for step in (8, 16, 32, 64, 128)]
    depth = cv2.distanceTransform(blade.mask, cv2.DIST_L2, 5)[blade.mask > 0][::5] / abs(blade.axis)
    edges = hull[:, 0] @ [1, 1j]
    along = np.exp(1j * np.angle(np.roll(edges, -1) - edges))
    bays = np.abs(((points[:, None] - edges) / along).imag).min(axis=1)
    sinuses = np.sort(np.append(bays[find_peaks(bays, prominence=0.005)[0]], np.zeros(10)))[::-1][:10]
    # The width of each slice across the axis. The profile is made symmetric below, in case base and apex are confused.
    slices = np.linspace(points.real.min(), points.real.max(), 17)[:, None]
    widths = np.diff((np.minimum(points.real, slices) * np.gradient(points.imag)).sum(axis=1)) / area * 16
    return np.concatenate(
        [
            np.log(np.abs([*sizes, *fills]) + 1e-6),
            np.sqrt(harmonics),
            *bends,
            np.log(np.quantile(depth, [0.25, 0.5, 0.75, 0.9, 1])),
            np.sqrt(sinuses),
            (widths + widths[::-1])[:8],
            np.abs(widths - widths[::-1])[:8],
        ]
    )


def margin(blade: Blade) -> Floats:
    """Describe the teeth and waves of the sides, by the differences between successive smoothings of the outline."""
    points, sides = blade.upright, on_sides(blade.apex)
    step = np.abs(np.diff(points)).mean()
    scales = _FINEST * 2 ** (np.arange(8) * 2 / 3) / step
    curves = [smoothed(points, scale) for scale in scales]
    # How far along each side a point is, from 0 at the base to 1 at the apex.
    place = np.interp(np.arange(POINTS), [0, blade.apex, POINTS], [0, 1, 0])
    thirds = np.minimum(3 * place, 2).astype(int)[sides]
    parts: list[Floats] = []
    for fine, coarse, scale in zip(curves, curves[1:], scales, strict=False):
        outward = -((fine - coarse) * np.exp(-1j * np.angle(np.gradient(coarse)))).imag
        detail = (outward - smoothed(outward, 4 * scale).real)[sides] / _GRAIN
        energy = np.log1p(np.bincount(thirds, detail**2, 3) / np.bincount(thirds, minlength=3).clip(1))
        teeth = find_peaks(detail, prominence=2)[1]["prominences"]
        leaning = lean(points, blade.apex, scale, 4 * scale)
        tooth_count = np.minimum(teeth / 2 - 1, 1).sum()
        skew = (detail**3).mean() / ((detail**2).mean() + 1) ** 1.5
        parts += [
            np.log1p(np.quantile(detail, _QUANTILES[:3] + _QUANTILES[4:]) ** 2),
            np.array([energy[1], energy[0] + energy[2], abs(energy[2] - energy[0]), abs(leaning)]),
            np.array([np.sqrt(tooth_count), skew]),
        ]
    return np.concatenate(parts)


def ends(blade: Blade) -> Floats:
    """Describe the base and the apex, by how sharply the outline turns at each and how much blade surrounds it."""
    points = blade.upright
    step = np.abs(np.diff(points)).mean()
    reaches = np.array([0.01, 0.02, 0.035, 0.06, 0.1, 0.16, 0.25, 0.4])
    steps = np.clip(reaches / step, 1, POINTS // 3).astype(int)
    inside = (np.argwhere(blade.mask[::2, ::2]) @ [2j, 2] - blade.centre) / blade.axis
    both = []
    for end in (0, blade.apex):
        distances = np.abs(inside - points[end])
        near = np.array([np.count_nonzero(distances < reach) for reach in reaches[1:]])
        shares = near * 4 / (np.pi * (reaches[1:] * abs(blade.axis)) ** 2)
        flanks = [turns(points, (end + side * steps[1:]) % POINTS, steps[1:]) for side in (1, -1)]
        both.append(np.concatenate([turns(points, end, steps), shares, sum(flanks), [abs(points[end])]]))
    # Without a stalk the two ends may be confused. Their minimum and maximum are unaffected by that.
    return np.concatenate([*both, np.min(both, axis=0), np.max(both, axis=0)])


def _plane(points: Pixels) -> Pixels:
    return np.column_stack([points.real, points.imag]).astype(np.float32)
