"""Smooth the conditional probability table of a finely binned source across neighbouring bins.

A parametric pattern gives a first estimate of the class probabilities in each bin. Each is then multiplied by the
kernel-smoothed ratio of observed to expected counts (after Hjort and Glad 1995). The kernel width and the strength of
the pattern are chosen by leave-one-out likelihood.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from consilience.core.numerics import Floats, Integers

# The candidate kernel widths, in bins, and the candidate strengths of a pattern, in pseudo-counts.
_WIDTHS = np.array([0.1, 0.6, 1.2, 2.5, 5.0, 10.0])
_STRENGTHS = 4.0 ** np.arange(-2, 6)
# A log-normal prior on the strength, centred on 4, decides when there are few rows.
_STRENGTH_PENALTY = np.log(_STRENGTHS / 4) ** 2 / 36


def smooth_levels(counts: Floats, patterns: Sequence[tuple[Floats, float]], levels: int, ordered: int) -> Floats:
    """Return the smoothed table for (classes, states) `counts`, whose states come in blocks of `levels` bins.

    The first `ordered` bins of each block are neighbours. Each of the `patterns` is a candidate table, paired with a
    penalty in nats for its fitted parameters.
    """
    rows = counts.sum(axis=0)
    classes = counts.sum(axis=1, keepdims=True) + 0.5
    distances = np.abs(np.arange(levels)[:, None] - np.arange(levels)).astype(float)
    distances[ordered:, :ordered] = distances[:ordered, ordered:] = np.inf
    # The leave-one-out likelihood removes one row from each non-empty cell.
    label, state = np.nonzero(counts)
    one = np.minimum(counts[label, state], 1)
    best = -np.inf
    chosen = np.ones_like(counts)
    for table, cost in patterns:
        chances = classes * table / (classes * table).sum(axis=0)
        for width in _WIDTHS[: np.searchsorted(_WIDTHS, ordered / 2, side="right")]:
            kernel = np.exp(-((distances / width) ** 2) / 2)
            seen, expected = ((x.reshape(-1, levels) @ kernel).reshape(counts.shape) for x in (counts, chances * rows))
            rest = np.maximum(expected - chances * np.minimum(rows, 1), 0) + _STRENGTHS[:, None, None]
            odds, less = chances * (seen + _STRENGTHS[:, None, None]) / rest, one * (chances / rest)[:, label, state]
            held_out = (odds[:, label, state] - less) / (odds.sum(axis=1)[:, state] - less)
            scores = np.log(np.maximum(held_out, 1e-300)) @ counts[label, state] - cost - _STRENGTH_PENALTY
            if scores.max() > best:
                strength = _STRENGTHS[scores.argmax()]
                best = scores.max()
                chosen = chances * (seen + strength) / (expected + strength)
    table = chosen / chosen.sum(axis=0) * (rows + 1 / len(rows))
    return table / table.sum(axis=1, keepdims=True)


def graded_pattern(counts: Floats, by_answer: Floats, votes: Integers, levels: int) -> Floats:
    """Expand a table `by_answer` over confidence bins, with one fitted shift per bin in the log odds of being right."""
    classes = counts.sum(axis=1, keepdims=True) + 0.5
    rows = counts.sum(axis=0).reshape(-1, levels)
    chances = np.repeat(classes * by_answer / (classes * by_answer).sum(axis=0), levels, axis=1)
    names = votes == np.arange(len(counts))[:, None]
    usual, right = ((x * names).sum(axis=0).reshape(-1, levels) for x in (chances, counts))
    shift = np.zeros(levels)
    for _ in range(8):
        shifted = expit(logit(usual) + shift)
        step = ((right - rows * shifted).sum(axis=0) - shift / 4) / (
            (rows * shifted * (1 - shifted)).sum(axis=0) + 1 / 4
        )
        shift += np.clip(step, -1, 1)
    odds = chances * np.where(names, np.exp(np.tile(shift, len(rows))), 1)
    return odds / odds.sum(axis=0) / classes
