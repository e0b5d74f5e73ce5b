"""The features ("cues") by which `page.py` scores each candidate quadrilateral."""

import cv2
import numpy as np

from consilience.core.numerics import Floats, Integers
from consilience.detectors.documents.boxes import Boxes
from consilience.detectors.documents.edges import FRAME, Edges, colours, cross, sampled
from consilience.detectors.documents.perspective import WHOLE, axes
from consilience.detectors.images import Pixels, with_long_side

CANDIDATES = 300
# The page is looked for in a copy with this longer side.
_SIDE = 640
# The aspect ratios of a bank or identity card, of a passport page or A4 sheet, and of a US Letter sheet.
_ASPECTS = np.array([85.6 / 53.98, 125 / 88, 11 / 8.5])
# Colours are sampled `_BESIDE` pixels to either side of an edge. A difference saturates at `_DIFFERENT` grey levels.
_BESIDE, _DIFFERENT = 5, 25.0


def candidates(image: Pixels, text: Boxes, faces: Boxes) -> tuple[Floats, dict[str, Floats]]:
    """Return the corners of the candidate pages, with the whole picture first, and each cue's value for each."""
    whole, image = image, colours(with_long_side(image, _SIDE))
    scale = np.divide(image.shape[1::-1], whole.shape[1::-1])
    text, faces = text.moved(scale), faces.moved(scale)
    edges, weights = Edges(image, text), _weights(text)
    corners, sides = edges.quadrilaterals(text.centres, weights, CANDIDATES)
    return corners / scale, {
        "start": np.ones(len(corners)),
        **_of_edges(edges, corners, sides),
        **_of_colours(image, corners, sides, text, weights),
        **_of_form(corners, edges.size),
        **_of_print(corners, text, weights, faces),
    }


def _weights(text: Boxes) -> Floats:
    """Weight each text box by its length, so that a lone letter, as on a keyboard, counts for little. They sum to 1."""
    short, long = np.sort(np.linalg.norm(np.diff(text.corners[:, :3], axis=1), axis=2), axis=1).T
    weights = long - 0.9 * short
    return weights / max(weights.sum(), 1)


def _of_edges(edges: Edges, corners: Floats, sides: Integers) -> dict[str, Floats]:
    """Measure whether the sides are visible edges that end at the corners. Sides on the picture's frame are skipped."""
    ends, free = np.roll(corners, -1, axis=1), sides >= FRAME
    lengths, more = np.linalg.norm(ends - corners, axis=2), 0.2 * (ends - corners)
    shown = edges.seen(sides, corners, ends) / lengths
    beyond = (edges.seen(sides, corners - more, corners) + edges.seen(sides, ends, ends + more)) / (0.4 * lengths)
    return {
        "cut off": ~free.all(axis=1) * 1.0,
        "sides on the frame": (~free).mean(axis=1),
        "edge": (shown * free).mean(axis=1),
        "faintest edge": np.where(free, shown, 1).min(axis=1),
        "edge past a corner": (beyond * free).mean(axis=1),
    }


def _of_colours(image: Pixels, corners: Floats, sides: Integers, text: Boxes, weights: Floats) -> dict[str, Floats]:
    """Measure whether the paper's colour stops at the sides. It would continue past a ruled line or a panel."""
    image, free = cv2.medianBlur(image, 5), sides >= FRAME
    steps = np.roll(corners, -1, axis=1) - corners
    inward = steps[..., ::-1] * (-1, 1) / np.linalg.norm(steps, axis=2, keepdims=True)
    inward *= np.sign(cross(steps[:, 0], steps[:, 1]))[:, None, None]
    along = corners[:, :, None] + np.linspace(0.06, 0.94, 12)[:, None] * steps[:, :, None]
    inner, outer, far = (sampled(image, along + _BESIDE * depth * inward[:, :, None]) for depth in (1, -1, -4))
    middle = corners.mean(axis=1)[:, None, None]
    paper = sampled(image, np.concatenate([middle + share * (along[:, :, ::3] - middle) for share in (0.3, 0.7)], 2))
    paper = paper.reshape(len(corners), 1, -1, 3)

    def differing(first: Floats, second: Floats) -> Floats:
        return np.minimum(np.sqrt(np.einsum("...k,...k", first - second, first - second)) / _DIFFERENT, 1)

    def like(paper: Floats, values: Floats) -> Floats:
        alike = 1 - differing(values[:, :, ::2, None], paper[:, :, None])
        return np.sqrt(alike.mean(axis=3)).mean(axis=2)

    step, inside, outside = differing(inner, outer).mean(axis=2), like(paper, inner), like(paper, far) * free
    written = np.zeros_like(inside)
    if len(text):
        # The corners of the longest text lines sample the paper's colour, independently of the candidate.
        printed = sampled(image, text.corners[np.argsort(-weights)[:8]]).reshape(1, 1, -1, 3)
        written = like(printed / 2, inner / 2)
    usual = np.sqrt(1 - differing(paper, paper.swapaxes(1, 2)).mean(axis=2)).mean(axis=1)
    return {
        "step in colour": (step * free).mean(axis=1),
        "least step": np.where(free, step, 1).min(axis=1),
        "paper inside": inside.mean(axis=1) - usual,
        "least paper inside": inside.min(axis=1) - usual,
        "printed paper inside": written.mean(axis=1),
        "least printed paper inside": written.min(axis=1),
        "paper outside": outside.mean(axis=1),
        "most paper outside": outside.max(axis=1),
        "lightness": np.median(paper[:, 0, :, 0], axis=1) / max(np.quantile(image[::8, ::8, 0], 0.95), 1),
        "lighter inside": (np.tanh((inner - outer)[..., 0] / _DIFFERENT).mean(axis=2) * free).mean(axis=1),
    }


def _of_form(corners: Floats, size: tuple[int, ...]) -> dict[str, Floats]:
    """Measure the size, and how far each candidate is from a rectangle in 3-D with a standard aspect ratio."""
    first, last = axes(corners, size)
    width, height = np.linalg.norm([first, last], axis=2)
    odd = np.abs(np.abs(np.log(width / height))[:, None] - np.log(_ASPECTS)).min(axis=1)
    return {
        "skew": np.abs((first * last).sum(axis=1)) / (width * height),
        "odd form": np.minimum(odd, 0.15),
        "size": np.log(Boxes(corners, width).areas / np.prod(size)),
    }


def _of_print(corners: Floats, text: Boxes, weights: Floats, faces: Boxes) -> dict[str, Floats]:
    """Measure whether a candidate contains a face and most of the text, and whether the text is aligned with it."""
    flatten = np.array([cv2.getPerspectiveTransform(own, WHOLE) for own in corners.astype(np.float32)])
    points = np.concatenate([text.corners, faces.corners]).reshape(-1, 2)
    flat = np.column_stack([points, np.ones(len(points))]) @ flatten.swapaxes(1, 2)
    # The corners of each box in each candidate's coordinates, as fractions of its width and height.
    flat = (flat[..., :2] / flat[..., 2:]).reshape(len(corners), len(points) // 4, 4, 2)
    held = (np.abs(flat.mean(axis=2) - 0.5) < 0.5).all(axis=2)
    within = np.abs(flat - 0.5).max(axis=3) < 0.515
    cut = within.any(axis=2) & ~within.all(axis=2)
    low = np.where(held[..., None], flat.min(axis=2), 0.5).min(axis=1, initial=0.5).clip(0)
    high = np.where(held[..., None], flat.max(axis=2), 0.5).max(axis=1, initial=0.5).clip(max=1)
    gaps = np.hstack([low, 1 - high])
    lines, own = flat[:, : len(text)], held[:, : len(text)] * weights
    directions = np.diff(lines[:, :, :3], axis=2) @ [1, 1j]
    longer = np.where(np.abs(directions[..., 0]) > np.abs(directions[..., 1]), directions[..., 0], directions[..., 1])
    tilt = np.minimum(np.abs(np.sin(2 * np.angle(longer))), 0.3)
    shares = (own / own.sum(axis=1, keepdims=True).clip(1e-3))[..., None]
    variances = (shares * (lines**2).mean(axis=2)).sum(axis=1) - (shares * lines.mean(axis=2)).sum(axis=1) ** 2
    has_face = (held & ~cut)[:, len(text) :].any(axis=1)
    return {
        "text held": own.sum(axis=1),
        "lines held": np.log1p(held[:, : len(text)].sum(axis=1).clip(max=12)),
        "text cut": np.sqrt(cut[:, : len(text)] @ weights),
        "text tilted": (tilt * own).sum(axis=1) / own.sum(axis=1).clip(1e-3),
        "face held": has_face * 1.0,
        "face left out": ~has_face * float(len(faces) > 0),
        "margin": gaps.mean(axis=1),
        "widest margin": gaps.max(axis=1),
        "spread of text": np.sqrt(variances.min(axis=1).clip(0)),
        "density of text": np.sqrt(held[:, : len(text)] @ text.areas / Boxes(corners, gaps[:, 0]).areas),
    }
