"""Follow the ground under a leaf through uneven light and soft shadows."""

import cv2
import numpy as np

from consilience.detectors.ground import Ground
from consilience.detectors.images import Pixels, with_long_side

# In a copy with this longer side, light changes slowly, and even a blurred leaf begins within a pixel or two.
_SIDE, _NEAR = 128, 1.5
# The ground goes on where the colour differs from that nearby by less than this many levels of 255.
_GRADUAL = 12.0


def lit(image: Pixels, rim: Ground) -> Ground:
    """Spread the ground inwards from the `rim` for as long as its colour changes gradually, and on under the leaf."""
    small = with_long_side(image, _SIDE).astype(np.float32)
    known = _lengths(small - cv2.resize(rim.colour, small.shape[1::-1])) < max(_GRADUAL, rim.noise)
    known[2:-2, 2:-2] = False
    if not known.any():
        return rim
    for _ in range(_SIDE):
        nearby, weight = _mean_nearby(small, known)
        more = (weight > 0.02) & ~known & (_lengths(small - nearby) < _GRADUAL)
        if not more.any():
            break
        known |= more
    # The pixels next to the leaf hold some of it.
    clear = cv2.erode(known.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    colour = _spread(small, clear if clear.any() else known)
    share = np.concatenate([known[0], known[-1], known[:, 0], known[:, -1]]).mean()
    return Ground(cv2.resize(colour, image.shape[1::-1]), rim.covariance, max(rim.share, float(share)))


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
