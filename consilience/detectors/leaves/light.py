"""Follow the ground under a leaf through uneven light and shadows."""

import cv2
import numpy as np

from consilience.detectors.ground import Ground
from consilience.detectors.images import Pixels, with_long_side

# In a copy with this longer side, light changes slowly, and even a blurred leaf begins within a pixel or two.
_SIDE, _NEAR = 128, 1.5
# The ground goes on where the colour differs from that nearby by less than this share of the picture's sharpest step,
# within these levels of 255.
_GRADUAL, _LEVELS = 0.2, (4.0, 12.0)
# It stops where five pixels span this share of that step, as they do where a leaf's own shadow leads up to it.
_STEEP = 0.3
# A hard shadow leaves at least this share of the light, and covers this share of the rim, which no leaf does.
_DEEPEST, _WIDE = 0.35, 0.1


def lit(image: Pixels, rim: Ground) -> Ground:
    """Spread the ground inwards from the `rim` for as long as its colour changes gradually, and on under the leaf."""
    small = with_long_side(image, _SIDE).astype(np.float32)
    steps = _lengths(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8)))
    calm = steps < _STEEP * steps.max()
    gradual = float(np.clip(_GRADUAL * steps.max(), *_LEVELS))
    known = calm & _seeds(small, cv2.resize(rim.colour, small.shape[1::-1]), max(gradual, rim.noise))
    if not known.any():
        return rim
    for _ in range(_SIDE):
        nearby, weight = _mean_nearby(small, known)
        more = (weight > 0.02) & calm & ~known & (_lengths(small - nearby) < gradual)
        if not more.any():
            break
        known |= more
    colour = _spread(small, known)
    return Ground(cv2.resize(colour, image.shape[1::-1]), rim.covariance, rim.share)


def _seeds(image: Pixels, colour: Pixels, tolerance: float) -> Pixels:
    """Mark the pixels of the rim that have the ground's `colour`, or its hue on the other side of a shadow's edge."""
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
    """Smooth what is `known`, and fill the rest from ever coarser copies."""
    nearby, weight = _mean_nearby(image, known)
    reached = weight > 1e-3
    if reached.all():
        return nearby
    coarse = cv2.resize(_spread(nearby[::2, ::2], reached[::2, ::2]), image.shape[1::-1])
    trust = np.minimum(4 * weight, 1)[..., None]
    return trust * nearby + (1 - trust) * coarse


def _lengths(offsets: Pixels) -> Pixels:
    return np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets) / 3)
