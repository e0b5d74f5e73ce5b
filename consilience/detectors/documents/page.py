"""Find the page in a photograph, on any background.

The candidates are the quadrilaterals that straight edges enclose, and the whole picture, which is the page in a scan.
Each is scored by a weighted sum of its `cues`. The best one is the page, if its score is above 0.
"""

import numpy as np

from consilience.core.numerics import Floats
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.cues import candidates
from consilience.detectors.images import Pixels

# benchmarks/page_weights.py fits these on simulated photographs, and prints them.
QUADRILATERAL = {
    "start": -5.1,
    "cut off": -1.7,
    "sides on the frame": -8.4,
    "edge": 8.7,
    "faintest edge": 4.1,
    "edge past a corner": -16.4,
    "step in colour": 0.7,
    "least step": 3.4,
    "paper inside": -4.8,
    "least paper inside": 0.5,
    "printed paper inside": 0.2,
    "least printed paper inside": 4.1,
    "paper outside": -8.0,
    "most paper outside": -1.0,
    "lightness": 1.7,
    "lighter inside": 3.2,
    "skew": -12.2,
    "odd form": -25.0,
    "size": 1.9,
    "text held": 0.2,
    "lines held": -0.2,
    "text cut": -0.7,
    "text tilted": 1.5,
    "face held": 1.9,
    "face left out": -4.1,
    "margin": 0.6,
    "widest margin": -3.1,
    "spread of text": -9.5,
    "density of text": 1.4,
}
WHOLE_PICTURE = {
    "start": -1.4,
    "paper inside": -24.8,
    "least paper inside": 1.2,
    "lightness": 2.3,
    "lines held": 1.8,
    "text tilted": -47.7,
    "face held": 4.3,
    "margin": -12.5,
    "widest margin": -25.7,
    "printed paper inside": 3.1,
    "least printed paper inside": 7.0,
    "spread of text": -13.0,
    "density of text": 17.8,
}
# The whole picture is ruled out if a good candidate covers under `_SMALL` of it but holds `_MOST_TEXT` of its text.
_SMALL, _MOST_TEXT = 0.6, 0.75


def find_page(image: Pixels, text: Boxes, faces: Boxes) -> Floats | None:
    """Return the page's four corners, or None. They are the picture's own if the page fills it."""
    corners, cues = candidates(image, text, faces)
    scores, whole = (
        np.sum([weight * cues[name] for name, weight in weights.items()], axis=0)
        for weights in (QUADRILATERAL, WHOLE_PICTURE)
    )
    scores[0] = -np.inf
    best = scores.argmax()
    inset = scores[best] > 0 and np.exp(cues["size"][best]) < _SMALL and cues["text held"][best] > _MOST_TEXT
    scores[0] = -np.inf if inset else whole[0]
    return corners[scores.argmax()] if scores.max() > 0 else None
