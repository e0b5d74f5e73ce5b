"""Decode the output layouts of the common YOLO exporters, and refuse any other."""

import numpy as np
from scipy.special import expit

from consilience.core.numerics import Floats

# YOLOv3's anchors, as widths and heights in input pixels, go with these strides.
_ANCHORS = (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326)
_STRIDES = [32, 16, 8]
# An output is transposed, with one box in each column, if it has more columns than this and more columns than rows.
_MOST_FIELDS = 100
# The fields to keep from a face model's output, by its number of fields. The others are five landmarks.
_BESIDE_LANDMARKS = {15: [*range(5)], 16: [*range(5), 15], 20: [*range(5)], 21: [*range(6)]}


def scored_rows(outputs: list[Floats], size: tuple[int, int], anchors: Floats | None, channels_last: bool) -> Floats:
    """Return rows of centre x, centre y, width, height and the score of the first class, in pixels of the input.

    `size` is the input's width and height, and `channels_last` its layout.
    """
    decoded = [own[0] for own in outputs if own.ndim == 3]
    corners = [own[0, :, 0] for own in outputs if own.ndim == 4 and own.shape[2:] == (1, 4)]
    if len(decoded) == len(corners) == 1 and len(decoded[0]) == len(corners[0]):
        rows = _from_corners(corners[0], decoded[0][:, 0])
    elif len(decoded) == 1:
        rows = _from_decoded(decoded[0], size)
    elif all(own.ndim == 4 for own in outputs):
        return _from_heads([own[0] for own in outputs], size, anchors, channels_last)
    else:
        raise _unknown(outputs)
    # If no centre exceeds 2, the coordinates are fractions of the input and not pixels.
    return rows * [*size, *size, 1] if rows[:, :2].max(initial=0) <= 2 else rows


def _unknown(outputs: list[Floats]) -> ValueError:
    return ValueError(
        f"its outputs have the shapes {[own.shape for own in outputs]}, which exporters decode in different ways. "
        "Export it with the decoding included."
    )


def _from_corners(corners: Floats, scores: Floats) -> Floats:
    low, high = corners[:, :2], corners[:, 2:4]
    return np.column_stack([(low + high) / 2, high - low, scores])


def _from_heads(heads: list[Floats], size: tuple[int, int], anchors: Floats | None, channels_last: bool) -> Floats:
    """Decode raw heads. One head's shape can be ambiguous, so the axis order is the one that fits all heads."""
    width, height = size
    orders = [[head.transpose(1, 2, 0) for head in heads], heads][:: -1 if channels_last else 1]
    fitting = [
        sorted(order, key=np.size)
        for order in orders
        if len({head.shape[2] for head in order}) == 1
        and all(head.shape[0] * width == head.shape[1] * height and width % head.shape[1] == 0 for head in order)
    ]
    if not fitting:
        raise _unknown(heads)
    strides = [width // head.shape[1] for head in fitting[0]]
    pairs = np.array(_ANCHORS) if anchors is None else anchors
    each, channels = len(pairs) // len(heads), fitting[0][0].shape[2]
    if anchors is None and strides != _STRIDES:
        raise ValueError(
            f"its raw heads have the strides {strides}, so their anchors are not YOLOv3's. Give anchors=, or export it "
            "with the decoding included."
        )
    if len(pairs) % len(heads) or channels % each or channels < 6 * each:
        raise ValueError(
            f"its {len(heads)} raw heads of {channels} channels do not suit {len(pairs)} anchors. Give anchors=, or "
            "export it with the decoding included."
        )
    # The largest anchors belong to the coarsest grid.
    by_head = sorted(pairs.reshape(len(heads), each, 2), key=lambda own: -own.prod(axis=1).sum())
    rows = []
    for head, own, stride in zip(fitting[0], by_head, strides, strict=True):
        cells = head.reshape(*head.shape[:2], each, -1)
        places = np.indices(head.shape[:2])[::-1].transpose(1, 2, 0)[:, :, None]
        centres, sides = (expit(cells[..., :2]) + places) * stride, own * np.exp(cells[..., 2:4].clip(max=20))
        scores = expit(cells[..., 4:6]).prod(axis=-1, keepdims=True)
        rows.append(np.concatenate([centres, sides, scores], axis=-1).reshape(-1, 5))
    return np.concatenate(rows)


def _from_decoded(output: Floats, size: tuple[int, int]) -> Floats:
    if output.shape[1] == 6 and _is_suppressed(output):
        return _from_corners(output, output[:, 4] * (output[:, 5] == 0))
    by_column = output.shape[1] > max(len(output), _MOST_FIELDS) or not _has_scores(_without_landmarks(output))
    rows = _without_landmarks(output.T if by_column else output)
    if not _has_scores(rows):
        raise ValueError(f"its output of the shape {output.shape} does not hold boxes with scores from 0 to 1.")
    # Later models have one box in each cell instead of three, and their objectness is absent or constant.
    cells = sum((size[0] // stride) * (size[1] // stride) for stride in _STRIDES)
    later = (len(rows) == cells or (by_column and len(rows) != 3 * cells)) and not (rows[:, 4] == 1).all()
    return np.column_stack([rows[:, :4], rows[:, 4] * (1 if later or rows.shape[1] == 5 else rows[:, 5])])


def _without_landmarks(rows: Floats) -> Floats:
    return rows if _has_scores(rows) else rows[:, _BESIDE_LANDMARKS.get(rows.shape[1], slice(None))]


def _has_scores(rows: Floats) -> bool:
    return rows.shape[1] > 4 and bool(((rows[:, 4:] >= 0) & (rows[:, 4:] <= 1)).all())


def _is_suppressed(rows: Floats) -> bool:
    """Tell whether rows are left, top, right, bottom, score and class, as after non-maximum suppression."""
    ordered, classes = (rows[:, 2:4] >= rows[:, :2]).all(), rows[:, 5]
    return bool(ordered and _has_scores(rows[:, :5]) and (classes % 1 == 0).all() and (classes != 1).any())
