"""Smooth the table of a source whose states are fine levels, along the levels.

A simple pattern says how likely each class is in each level. The counts then correct it, each by the ratio of seen to
expected rows among its neighbours (after Hjort and Glad 1995). How many neighbours, and how many rows the pattern is
worth, are chosen by leaving each row out in turn.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit

from consilience.core.numerics import Floats, Integers

# The widths of the neighbourhood, in levels, and the rows that a pattern may be worth in each.
_WIDTHS = np.array([0.1, 0.6, 1.2, 2.5, 5.0, 10.0])
_WORTH = 4.0 ** np.arange(-2, 6)
# Few rows cannot choose, so lean towards a pattern that is worth a few.
_LEAN = np.log(_WORTH / 4) ** 2 / 36


def smooth_levels(counts: Floats, patterns: Sequence[tuple[Floats, float]], levels: int, ordered: int) -> Floats:
    """Return the table of (classes, states) `counts`, whose states come in runs of `levels`.

    The first `ordered` of each run are neighbours. Each of the `patterns` is a table, and the log probability that it
    costs to fit it.
    """
    rows = counts.sum(axis=0)
    classes = counts.sum(axis=1, keepdims=True) + 0.5
    distances = np.abs(np.arange(levels)[:, None] - np.arange(levels)).astype(float)
    distances[ordered:, :ordered] = distances[:ordered, ordered:] = np.inf
    # Only cells with rows in them are judged, and one row is taken out of each.
    label, state = np.nonzero(counts)
    one = np.minimum(counts[label, state], 1)
    best = -np.inf
    chosen = np.ones_like(counts)
    for table, cost in patterns:
        chances = classes * table / (classes * table).sum(axis=0)
        for width in _WIDTHS[: np.searchsorted(_WIDTHS, ordered / 2, side="right")]:
            kernel = np.exp(-((distances / width) ** 2) / 2)
            seen, expected = ((x.reshape(-1, levels) @ kernel).reshape(counts.shape) for x in (counts, chances * rows))
            rest = np.maximum(expected - chances * np.minimum(rows, 1), 0) + _WORTH[:, None, None]
            odds, less = chances * (seen + _WORTH[:, None, None]) / rest, one * (chances / rest)[:, label, state]
            held_out = (odds[:, label, state] - less) / (odds.sum(axis=1)[:, state] - less)
            scores = np.log(np.maximum(held_out, 1e-300)) @ counts[label, state] - cost - _LEAN
            if scores.max() > best:
                worth = _WORTH[scores.argmax()]
                best = scores.max()
                chosen = chances * (seen + worth) / (expected + worth)
    table = chosen / chosen.sum(axis=0) * (rows + 1 / len(rows))
    return table / table.sum(axis=1, keepdims=True)


def graded_pattern(counts: Floats, by_answer: Floats, votes: Integers, levels: int) -> Floats:
    """Spread a table `by_answer` over levels of confidence, each of which moves the odds that an answer is right."""
    classes = counts.sum(axis=1, keepdims=True) + 0.5
    rows = counts.sum(axis=0).reshape(-1, levels)
    chances = np.repeat(classes * by_answer / (classes * by_answer).sum(axis=0), levels, axis=1)
    names = votes == np.arange(len(counts))[:, None]
    usual, right = ((x * names).sum(axis=0).reshape(-1, levels) for x in (chances, counts))
    shift = np.zeros(levels)
    for _ in range(8):
        moved = expit(logit(usual) + shift)
        step = ((right - rows * moved).sum(axis=0) - shift / 4) / ((rows * moved * (1 - moved)).sum(axis=0) + 1 / 4)
        shift += np.clip(step, -1, 1)
    odds = chances * np.where(names, np.exp(np.tile(shift, len(rows))), 1)
    return odds / odds.sum(axis=0) / classes
