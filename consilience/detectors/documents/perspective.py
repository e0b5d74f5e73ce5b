"""Undo the slant at which a phone saw a page."""

import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.images import Pixels, clockwise, warped

#: The corners of a picture, in shares of its width and height.
WHOLE: Pixels = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float32)
# A phone's focal length, as a share of the picture's longer side.
_FOCAL = 0.85


def axes(corners: Floats, size: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return the first and the last side, in space, of each parallelogram that shows with these `corners`.

    Their scale is arbitrary. The rays through the corners are stretched until both diagonals have the same middle.
    """
    rays = np.concatenate([(corners - np.divide(size, 2)) / (_FOCAL * max(size)), np.ones((len(corners), 4, 1))], 2)
    depths = np.linalg.solve(np.stack([rays[:, 1], -rays[:, 2], rays[:, 3]], axis=2), rays[:, 0, :, None])
    return depths[:, 0] * rays[:, 1] - rays[:, 0], depths[:, 2] * rays[:, 3] - rays[:, 0]


def flattened(image: Pixels, corners: Floats) -> Pixels:
    """Cut out a page, in the proportions that it has when it is seen from straight above."""
    width, height = np.linalg.norm(axes(clockwise(corners)[None], image.shape[1::-1]), axis=2)[:, 0]
    return warped(image, corners, width / height)
