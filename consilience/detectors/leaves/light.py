"""Estimate the background behind a leaf under uneven light and shadows, by region growing."""

import cv2
import numpy as np

from consilience.detectors.ground import Ground
from consilience.detectors.images import Pixels, with_long_side

# The work is done in a copy with this longer side, where lighting changes slowly and even a blurred leaf edge spans
# only a pixel or two. `_NEAR` is the standard deviation of the local mean, in pixels.
_SIDE, _NEAR = 128, 1.5
# A pixel joins the background if it differs from the local mean by less than this fraction of the picture's sharpest
# step. That threshold is clipped to `_LEVELS`, in grey levels.
_GRADUAL, _LEVELS = 0.2, (4.0, 12.0)
# Growth stops where the colour changes by this fraction of the sharpest step within five pixels, as it does in the
# leaf's own shadow.
_STEEP = 0.3
# A hard shadow keeps at least the fraction `_DEEPEST` of the light. Unlike a leaf, it covers `_WIDE` of the rim or
# more.
_DEEPEST, _WIDE = 0.35, 0.1


def lit(image: Pixels, rim: Ground) -> Ground:
    """Grow the background inwards from the `rim` while its colour changes gradually, and inpaint it under the leaf."""
    small = with_long_side(image, _SIDE).astype(np.float32)
    steps = _lengths(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)))
    smooth = steps < _STEEP * steps.max()
    gradual = float(np.clip(_GRADUAL * steps.max(), *_LEVELS))
    known = smooth & _seeds(small, cv2.resize(rim.colour, small.shape[1::-1]), max(gradual, rim.noise))
    if not known.any():
        return rim
    for _ in range(_SIDE):
        nearby, weight = _mean_nearby(small, known)
        more = (weight > 0.02) & smooth & ~known & (_lengths(small - nearby) < gradual)
        if not more.any():
            break
        known |= more
    colour = _spread(small, known)
    return Ground(cv2.resize(colour, image.shape[1::-1]), rim.covariance, rim.share)


def _seeds(image: Pixels, colour: Pixels, tolerance: float) -> Pixels:
    """Mark the rim pixels that have the background's `colour`, or that have its hue and lie in a hard shadow."""
    rim = np.ones(image.shape[:2], dtype=bool)
    rim[2:-2, 2:-2] = False
    same = rim & (_lengths(image - colour) < tolerance)
    light = image.sum(axis=2) / np.maximum(colour.sum(axis=2), 1)
    shaded = rim & ~same & (_lengths(image - light[..., None] * colour) < tolerance)
    shaded &= (light > _DEEPEST) & (light < 1 / _DEEPEST)
    return same | shaded if shaded.sum() > _WIDE * rim.sum() else same


def _mean_nearby(image: Pixels, known: Pixels) -> tuple[Pixels, Pixels]:
    weight = known.astype(np.float32)
    total, weight = (cv2.GaussianBlur(own, (7, 7), _NEAR) for own in (image * weight[..., None], weight))
    return total / np.maximum(weight, 1e-6)[..., None], weight


def _spread(image: Pixels, known: Pixels) -> Pixels:
    """Smooth the `known` pixels, and fill in the rest from an image pyramid."""
    nearby, weight = _mean_nearby(image, known)
    reached = weight > 1e-3
    if reached.all():
        return nearby
    coarse = cv2.resize(_spread(nearby[::2, ::2], reached[::2, ::2]), image.shape[1::-1])
    blend = np.minimum(4 * weight, 1)[..., None]
    return blend * nearby + (1 - blend) * coarse


def _lengths(offsets: Pixels) -> Pixels:
    return np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets) / 3)
