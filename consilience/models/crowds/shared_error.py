"""How far raters err together, as they do on hard items."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from consilience.core.numerics import Array, Floats
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.constants import SHARING_GAIN, UNSEEN_SHARING
from consilience.models.crowds.panel import Panel, sums_by

# The correlation is one number, and this many (answer, class) pairs settle it.
_MOST_CELLS = 60_000


def effective_share(heard: Array, correlation: float) -> Floats:
    """Return what each of an item's `heard` answers is worth, if their errors have this correlation.

    >>> effective_share(np.array([1, 2, 5]), 0.25).tolist()
    [1.0, 0.8, 0.5]
    """
    return 1 / (1 + correlation * np.maximum(heard - 1, 0))


def shared_error(answers: Answers, panel: Panel, counted: Floats, log_prior: Floats, weights: Floats) -> float:
    """Return the correlation of errors under which the other raters best predict each answer.

    `counted` is the (items, classes) belief that each item added to the `panel`; it is taken out again, or the tables
    would remember the answer. `log_prior` has whatever else is known of each item's class.
    """
    own = answers.times * answers.weight
    others = answers.heard[answers.item] - own
    usable = np.flatnonzero((others > 1) & ~panel.rules[answers.rater] & (weights[answers.item] > 0))
    if not len(usable):
        return 0.0

    share = min(1.0, _MOST_CELLS / (len(usable) * answers.classes))
    chosen = np.random.default_rng(0).random(answers.items) < share
    chosen[answers.item[usable[0]]] = True
    rows = np.flatnonzero(chosen[answers.item])
    item, rater, weight = answers.item[rows], answers.rater[rows], answers.weight[rows]
    held_out = panel.likelihoods(rater, answers.answer[rows], without=counted[item] * weight[:, None])
    logs = np.log(held_out) * weight[:, None]
    visit = answers.visit[rows]
    own_logs = logs if answers.times.max() == 1 else sums_by(visit, logs, 0)[visit]
    rest = sums_by(item, logs, 0).take(item, axis=0) - own_logs
    scored = np.isin(rows, usable, kind="table") * weight * weights[item]
    # NumPy is slow along short rows, so the classes come first from here on. Single precision is ample.
    parts = rest, log_prior[item], held_out, others[rows]
    said, prior, chances, company = (np.ascontiguousarray(part.T, np.float32) for part in parts)

    def loss(correlation: float) -> float:
        belief = softmax(prior + said * effective_share(company, float(correlation)), axis=0)
        return float(-scored @ np.log((belief * chances).sum(axis=0)))

    best = minimize_scalar(loss, bounds=(0, 1 / UNSEEN_SHARING), options={"xatol": 0.005})
    return UNSEEN_SHARING * float(best.x) if best.fun < loss(0) - SHARING_GAIN else 0.0
