"""Find the page in a photograph, whatever it lies on.

Straight edges enclose many quadrilaterals. Each gets a weighted sum of `cues`, and so does the whole picture, which
is the page in a scan. The best is the page, if its sum is above 0.
"""

import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.cues import candidates
from consilience.detectors.images import Pixels

# benchmarks/page_weights.py fits these on simulated photographs, and prints them.
QUADRILATERAL = {
    "start": -5.5,
    "cut off": -1.5,
    "sides on the frame": -9.1,
    "edge": 9.4,
    "faintest edge": 4.2,
    "edge past a corner": -15.6,
    "step in colour": 0.1,
    "least step": 3.4,
    "paper inside": -4.5,
    "least paper inside": 2.8,
    "paper outside": -8.2,
    "most paper outside": -0.8,
    "lightness": 1.5,
    "lighter inside": 3.4,
    "skew": -12.3,
    "odd form": -25.4,
    "size": 1.4,
    "text held": 0.1,
    "lines held": 0.0,
    "text cut": -0.9,
    "text tilted": 1.3,
    "face held": 1.4,
    "face left out": -3.5,
    "margin": -3.3,
    "widest margin": 0.5,
}
WHOLE_PICTURE = {
    "start": 2.8,
    "paper inside": -14.8,
    "least paper inside": 4.2,
    "lightness": 8.3,
    "lines held": 2.0,
    "text tilted": -45.5,
    "face held": 3.1,
    "margin": 0.8,
    "widest margin": -32.8,
}


def find_page(image: Pixels, text: Boxes, faces: Boxes) -> Floats | None:
    """Return the page's four corners, or None. They are the picture's own if the page fills it."""
    corners, cues = candidates(image, text, faces)
    scores, whole = (
        np.sum([weight * cues[name] for name, weight in weights.items()], axis=0)
        for weights in (QUADRILATERAL, WHOLE_PICTURE)
    )
    scores[0] = whole[0]
    return corners[scores.argmax()] if scores.max() > 0 else None
