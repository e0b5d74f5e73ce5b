"""Correct the perspective of a photographed page."""

import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels, clockwise, warped

#: The corners of a whole picture, as fractions of its width and height.
WHOLE: Pixels = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32)
# A typical phone's focal length, as a fraction of the picture's longer side.
_FOCAL = 0.85


def axes(corners: Floats, size: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return the first and last side, as 3-D vectors, of the parallelogram that projects to each set of `corners`.

    The depths along the corners' rays are chosen so that the diagonals bisect each other. The scale is arbitrary.
    """
    rays = np.concatenate([(corners - np.divide(size, 2)) / (_FOCAL * max(size)), np.ones((len(corners), 4, 1))], 2)
    depths = np.linalg.solve(np.stack([rays[:, 1], -rays[:, 2], rays[:, 3]], axis=2), rays[:, 0, :, None])
    return depths[:, 0] * rays[:, 1] - rays[:, 0], depths[:, 2] * rays[:, 3] - rays[:, 0]


def flattened(image: Pixels, corners: Floats) -> Pixels:
    """Crop a page and rectify it to its true aspect ratio."""
    width, height = np.linalg.norm(axes(clockwise(corners)[None], image.shape[1::-1]), axis=2)[:, 0]
    return warped(image, corners, width / height)
