"""Fit the weights by which a page is found in a photograph, and print them.

    python benchmarks/page_weights.py DATA

The scans of `documents` are pasted into simulated scenes, and no real photograph of a document is used. A softmax over
each picture's quadrilaterals, the whole picture and "no page" is fitted to favour those that overlap the page most.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from joblib import Parallel, delayed
from scenes import roughly_scanned, scene
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from consilience.detectors import PPOCR, YuNet
from consilience.detectors.documents.cues import CANDIDATES, candidates
from consilience.detectors.documents.orientation import faces_in_any_turn
from consilience.detectors.images import read_image

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from pictures import overlap

# These are photographs, and so have no known corners.
NOT_SCANS = {f"other_{number:03}" for number in (2, 3, 4, 9, 23, 24, 25, 26, 27, 38, 39, 40)}
PAPERS = [f"other_{number:03}_front.jpg" for number in (1, 5, 8, 12, 16, 17, 18, 29)]
# The whole picture has no edges, and its shape says little about whether it is a scan.
OF_THE_WHOLE = ["start", "paper inside", "least paper inside", "lightness", "lines held", "text tilted", "face held"]
OF_THE_WHOLE += ["margin", "widest margin", "printed paper inside", "least printed paper inside"]
OF_THE_WHOLE += ["spread of text", "density of text"]
NEVER, INVERSE_TEMPERATURE, PENALTY = -1e4, 30, 0.1


def pictures(data, rng):
    """Yield each picture, with the corners of its page or None."""
    papers = [read_image(data / "documents" / name) for name in PAPERS]
    textures = [read_image(path) for path in sorted((data / "bark").glob("*/*"))[::15]]
    for at, path in enumerate(sorted((data / "documents").glob("*.jpg"))):
        if path.stem[:9] not in NOT_SCANS:
            page = read_image(path)
            for scan in (page, roughly_scanned(rng, page)):
                yield scan, np.float32([(0, 0), (1, 0), (1, 1), (0, 1)]) * scan.shape[1::-1]
            for shown in (page, page, page, page if at % 2 else None):
                yield scene(rng, shown, papers, textures)


def example(image, truth, face, text):
    """Return the cues' names, their values for no page and each candidate, which exist, and how good each is."""
    corners, cues = candidates(image, text.detect(image), faces_in_any_turn(image, face)[0])
    terms = np.zeros((CANDIDATES + 2, len(cues) + len(OF_THE_WHOLE)), np.float32)
    terms[1, len(cues) :] = [cues[name][0] for name in OF_THE_WHOLE]
    terms[2 : len(corners) + 1, : len(cues)] = np.column_stack(list(cues.values()))[1:]
    overlaps = np.zeros(len(terms))
    overlaps[1 : len(corners) + 1] = [0 if truth is None else overlap(own, truth) for own in corners]
    merits = np.where(overlaps > 0.8, INVERSE_TEMPERATURE * (overlaps - overlaps.max()), NEVER)
    merits[0] = NEVER * (overlaps.max() > 0.8)
    return list(cues), terms, NEVER * (np.arange(len(terms)) > len(corners)), merits


def fitted(terms, absent, merits):
    flat = terms.reshape(-1, terms.shape[2])
    scale = np.sqrt((flat**2).sum(axis=0) / (flat != 0).sum(axis=0)).clip(0.05)

    def loss(x):
        scores = terms @ (x / scale).astype(np.float32) + absent
        errors = (softmax(scores, axis=1) - softmax(scores + merits, axis=1)).ravel().astype(np.float32)
        value = (logsumexp(scores, axis=1) - logsumexp(scores + merits, axis=1)).sum()
        return value + PENALTY * x @ x, errors @ flat / scale + 2 * PENALTY * x

    return minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B").x / scale


if __name__ == "__main__":
    cv2.setNumThreads(1)
    data = Path(sys.argv[1])
    detectors = YuNet(models=data / "models"), PPOCR(models=data / "models")
    jobs = (delayed(example)(*picture, *detectors) for picture in pictures(data, np.random.default_rng(0)))
    names, *arrays = zip(*Parallel(-1, prefer="threads")(jobs), strict=True)
    weights = iter(fitted(*map(np.array, arrays)).round(1).tolist())
    print("QUADRILATERAL =", {name: next(weights) for name in names[0]})
    print("WHOLE_PICTURE =", {name: next(weights) for name in OF_THE_WHOLE})
