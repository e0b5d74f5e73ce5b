"""A model of the plain background ("ground") on which a leaf or a page lies."""

from typing import NamedTuple

import cv2
import numpy as np

from consilience.detectors.images import Pixels, with_long_side

# The rim is the image's border, as wide as this fraction of the shorter side. It is measured in a copy whose longer
# side has `_SIDE` pixels.
_RIM, _SIDE = 0.015, 200
# A floor on the background's noise, in grey levels, because compression adds about this much.
_LEAST_NOISE = 1.0
_OUTLIER = 3.5


class Ground(NamedTuple):
    """The background's `colour` at each pixel, and the `covariance` of its noise.

    `share` is the fraction of the image's rim that fits this model.
    """

    colour: Pixels
    covariance: Pixels
    share: float

    @property
    def noise(self) -> float:
        return float(np.sqrt(np.trace(self.covariance) / 3))

    def distance(self, image: Pixels) -> Pixels:
        """Return each pixel's Mahalanobis distance from the background."""
        return _lengths(image - self.colour, self.covariance)


def find_ground(image: Pixels) -> Ground:
    """Fit a smoothly varying colour to the rim by robust regression, since the subject may cover part of the rim."""
    small = with_long_side(image, _SIDE).astype(np.float32)
    height, width = small.shape[:2]
    rim, thick = np.ones((height, width), dtype=bool), max(1, round(_RIM * min(height, width)))
    rim[thick:-thick, thick:-thick] = False
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    terms = np.stack([np.ones_like(x), x, y, x * y, x * x + y * y], axis=-1)
    colours, own = small[rim], terms[rim]
    offsets = np.linalg.norm(colours - np.median(colours, axis=0), axis=1)
    fits = offsets <= np.median(offsets)
    # A ridge penalty keeps a fit to part of the rim from extrapolating wildly.
    penalty = np.diag([0, 1, 1, 1, 1]) * 0.002 * len(colours)
    for _ in range(6):
        weights = np.linalg.solve(own[fits].T @ own[fits] + penalty, own[fits].T @ colours[fits])
        residuals = colours - own @ weights
        covariance = residuals[fits].T @ residuals[fits] / fits.sum() + _LEAST_NOISE**2 * np.eye(3)
        fits = _lengths(residuals[None], covariance)[0] < _OUTLIER
    colour = cv2.resize((terms @ weights).clip(0, 255).astype(np.float32), image.shape[1::-1])
    return Ground(colour, covariance, float(fits.mean()))


def _lengths(offsets: Pixels, covariance: Pixels) -> Pixels:
    whitened = cv2.transform(offsets.astype(np.float32), np.linalg.inv(np.linalg.cholesky(covariance)))
    return np.sqrt(np.einsum("ijk,ijk->ij", whitened, whitened))
