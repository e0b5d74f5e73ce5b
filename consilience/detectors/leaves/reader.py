"""The reader for single leaves on a plain background."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from consilience.detectors.images import Pixels
from consilience.detectors.leaves import outline
from consilience.detectors.leaves.blade import Blade, find_blade
from consilience.detectors.leaves.surface import SURFACE_SIZE, organ, texture
from consilience.detectors.reader import ImageReader, Seen

# Raise this when the meaning of a descriptor changes. A better segmentation does not need a new version.
_VERSION = 1
_SOURCES = {
    "shape": (outline.shape, 95),
    "margin": (outline.margin, 84),
    "base_apex": (outline.ends, 92),
    "texture": (texture, SURFACE_SIZE),
}
_OUTLINE, _STALK, _BASE, _APEX = (0, 114, 178), (213, 94, 0), (230, 159, 0), (204, 121, 167)


class LeafReader(ImageReader):
    """Read one leaf from a silhouette, a scan, or a photograph on a plain background.

    Each source is a vector that is invariant to the leaf's size and rotation: `shape`, which includes the lobes;
    `margin`; `base_apex`; and `texture`, which includes the colour and is missing for a silhouette.

    Parameters
    ----------
    organs : sequence of str, default ()
        Further images in each sample, such as "bark". Each is a close-up, whose colour and texture become a source of
        that name.
    n_jobs : int, default -1
        The number of images read in parallel. -1 uses every core.
    progress : bool, default False
        Show a progress bar on standard error.

    Examples
    --------
    >>> y, x = np.ogrid[-100:100, -100:100]
    >>> silhouette = (x / 30) ** 2 + (y / 80) ** 2 > 1
    >>> LeafReader().transform([silhouette]).filter(like="shape").shape
    (1, 95)
    """

    def __init__(self, organs: Sequence[str] = (), *, n_jobs: int | None = -1, progress: bool = False) -> None:
        self.organs = organs
        self.n_jobs = n_jobs
        self.progress = progress

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of a sample's images: "leaf", and then the `organs`."""
        return "leaf", *self.organs

    def _settings(self) -> dict[str, Any]:
        names = [*_SOURCES, "file", *self.parts]
        if isinstance(self.organs, str) or len(set(names)) < len(names) or "." in "".join(names):
            raise ValueError(f"organs is {self.organs!r}. Give a list of new names without dots, such as ['bark'].")
        return {"version": _VERSION, "organs": list(self.organs)}

    def _columns(self, part: str) -> list[str]:
        sizes = {name: size for name, (_, size) in _SOURCES.items()} if part == "leaf" else {part: SURFACE_SIZE}
        return [f"{name}.{field}" for name, size in sizes.items() for field in range(1, size + 1)]

    def _measure(self, image: Pixels, part: str) -> Seen:
        if part != "leaf":
            return Seen(organ(image), lambda: image)
        blade = find_blade(image)
        return Seen(np.concatenate([describe(blade) for describe, _ in _SOURCES.values()]), lambda: _drawn(blade))


def _drawn(blade: Blade) -> Pixels:
    picture, points = blade.image.copy(), np.column_stack([blade.points.real, blade.points.imag]).astype(np.int32)
    picture[blade.stalk > 0] = _STALK
    cv2.polylines(picture, [points], True, _OUTLINE, 2, cv2.LINE_AA)
    for name, (x, y), colour in [("base", points[0].tolist(), _BASE), ("apex", points[blade.apex].tolist(), _APEX)]:
        cv2.circle(picture, (x, y), 7, colour, cv2.FILLED, cv2.LINE_AA)
        place = x + 12 if x < picture.shape[1] - 70 else x - 66, y + 6
        cv2.putText(picture, name, place, cv2.FONT_HERSHEY_SIMPLEX, 0.7, colour, 2, cv2.LINE_AA)
    return picture
