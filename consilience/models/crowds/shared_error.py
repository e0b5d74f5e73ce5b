"""Estimate the correlation of the raters' errors, which arises because some items are hard for everyone."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from consilience.core.numerics import Array, Floats
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.constants import SHARING_GAIN, UNSEEN_SHARING
from consilience.models.crowds.panel import Panel, sums_by

# The correlation is a single number, so a subsample of this many (answer, class) pairs is enough.
_MOST_CELLS = 60_000


def effective_share(count: Array, correlation: float) -> Floats:
    """Return the effective weight of each of `count` answers whose errors are correlated: 1 over the design effect.

    >>> effective_share(np.array([1, 2, 5]), 0.25).tolist()
    [1.0, 0.8, 0.5]
    """
    return 1 / (1 + correlation * np.maximum(count - 1, 0))


def shared_error(answers: Answers, panel: Panel, counted: Floats, log_prior: Floats, weights: Floats) -> float:
    """Return the correlation of errors under which the other raters best predict each held-out answer.

    `counted` is the (items, classes) posterior that each item added to the `panel`. It is subtracted again, so that
    each answer is predicted by leave-one-out matrices. `log_prior` has all other evidence about each item's class.
    """
    own = answers.times * answers.weight
    others = answers.totals[answers.item] - own
    usable = np.flatnonzero((others > 1) & ~panel.rules[answers.rater] & (weights[answers.item] > 0))
    if not len(usable):
        return 0.0

    share = min(1.0, _MOST_CELLS / (len(usable) * answers.classes))
    sampled = np.random.default_rng(0).random(answers.items) < share
    sampled[answers.item[usable[0]]] = True
    rows = np.flatnonzero(sampled[answers.item])
    item, rater, weight = answers.item[rows], answers.rater[rows], answers.weight[rows]
    held_out = panel.likelihoods(rater, answers.answer[rows], without=counted[item] * weight[:, None])
    logs = np.log(held_out) * weight[:, None]
    visit = answers.visit[rows]
    own_logs = logs if answers.times.max() == 1 else sums_by(visit, logs, 0)[visit]
    rest = sums_by(item, logs, 0).take(item, axis=0) - own_logs
    scored = np.isin(rows, usable, kind="table") * weight * weights[item]
    # NumPy is slow along short rows, so the class axis comes first from here on. Single precision is enough.
    parts = rest, log_prior[item], held_out, others[rows]
    other_logs, prior, likelihoods, other_counts = (np.ascontiguousarray(part.T, np.float32) for part in parts)

    def loss(correlation: float) -> float:
        belief = softmax(prior + other_logs * effective_share(other_counts, float(correlation)), axis=0)
        return float(-scored @ np.log((belief * likelihoods).sum(axis=0)))

    best = minimize_scalar(loss, bounds=(0, 1 / UNSEEN_SHARING), options={"xatol": 0.005})
    return UNSEEN_SHARING * float(best.x) if best.fun < loss(0) - SHARING_GAIN else 0.0
