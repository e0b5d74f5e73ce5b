"""Descriptors of the colour and texture of a blade, or of another organ such as bark."""

import cv2
import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels, resized, with_long_side
from consilience.detectors.leaves.blade import Blade

SURFACE_SIZE = 72
_QUANTILES = [0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98]
# A surface is described in a copy of this size.
_SIDE = 256
# A silhouette varies by fewer grey levels than this, and a grey image has less chroma than this.
_FLAT = 1.5


def texture(blade: Blade) -> Floats:
    """Describe the inside of a blade. It is rotated first, so that vein directions are relative to its axis."""
    shrink, turn = _SIDE / abs(blade.axis), np.exp(-1j * np.angle(blade.axis))
    shift = _SIDE * 0.6 * (1 + 1j) - blade.centre * shrink * turn
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    image, mask = (
        cv2.warpAffine(resized(values, shrink), matrix, [int(1.2 * _SIDE)] * 2)
        for values in (blade.image, 255 * blade.mask)
    )
    depth = cv2.distanceTransform((mask > 127).astype(np.uint8), cv2.DIST_L2, 3)
    inner = depth >= min(5, depth.max() / 2)
    # A silhouette has no texture. It varies only at holes and at its blurred edge.
    light = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[inner]
    if np.mean(np.abs(light - np.median(light)) < _FLAT) > 0.8:
        return np.full(SURFACE_SIZE, np.nan)
    return _surface(image, inner)


def organ(image: Pixels) -> Floats:
    """Describe a close-up in which one organ fills the frame."""
    small = with_long_side(image, _SIDE)
    return _surface(small, np.ones(small.shape[:2], dtype=bool))


def _surface(image: Pixels, inner: Pixels) -> Floats:
    """Return quantiles of lightness and colour, and gradients and ridges at three scales. Colours are NaN for grey."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB).astype(np.float32)
    light, chroma = lab[..., 0], lab[inner][:, 1:] - 128
    spread = np.quantile(light[inner], _QUANTILES)
    colours = np.append(np.quantile(chroma, [0.1, 0.5, 0.9], axis=0), chroma.std(axis=0))
    parts = [np.log(spread + 10), colours * (np.nan if np.abs(colours).max() < _FLAT else 1)]
    weight = inner.astype(np.float32)
    relief = ((light.clip(spread[0], spread[-1]) - spread[3]) / (spread[3] + 10) * weight).astype(np.float32)
    for scale in (1, 2, 4):
        blurred = cv2.GaussianBlur(relief, (0, 0), scale) / (cv2.GaussianBlur(weight, (0, 0), scale) + 1e-3)
        orders = (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)
        x, y, xx, xy, yy = (cv2.Sobel(blurred, cv2.CV_32F, *order)[inner] for order in orders)
        slope, bulge, ridge = np.hypot(x, y), (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
        sectors = np.minimum(np.arctan2(np.abs(y), np.abs(x)) * 12 / np.pi, 5).astype(int)
        parts += [
            np.log(np.quantile([slope, ridge], [0.25, 0.6, 0.9], axis=1).ravel() + 1e-3),
            np.quantile(bulge, _QUANTILES) / (np.abs(bulge).mean() + 1e-3),
            np.bincount(sectors, slope, 6) / (slope.sum() + 1e-3),
        ]
    return np.concatenate(parts)
