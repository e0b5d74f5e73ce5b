"""Prediction sets, by split conformal prediction with the probability of the true class as the conformity score.

Each fold of the validation sample is scored by the model that was trained on the other folds, and the scores are
pooled. A threshold is calibrated for each pattern of missing sources, by hiding those sources in the sample.
"""

from collections.abc import Mapping
from hashlib import sha256

import numpy as np
import pandas as pd

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.messages import Messages

# Beyond this many patterns of missing sources, rows are calibrated together by how many sources they have.
_MAX_PATTERNS = 256
# Calibration rows that lack one of the pattern's sources are used only if fewer rows than this have them all.
_ENOUGH_ROWS = 100
_MAX_REMEMBERED = 10_000
# Patterns are numbered in rounds. Each packs the presence of this many sources into the low bits of an integer.
_BITS = 30


class Calibration:
    """The validation sample, each fold with the one of the `models` trained without it, and a cache of thresholds."""

    def __init__(self, models: Mapping[int, FittedModel], state: TrainingState) -> None:
        kept = state.held_out()
        self._models = list(models.values())
        self._parts = [
            Messages(model.parameters, kept.take((state.rows.folds == fold) & (kept.labels >= 0)))
            for fold, model in models.items()
        ]
        self._labels, weights, self._present = (
            np.concatenate([getattr(part.reports, name) for part in self._parts], axis=-1)
            for name in ("labels", "weights", "present")
        )
        self._weights = weights * (self._models[0].prior / state.class_shares)[self._labels]
        self._found: dict[tuple[bytes, float, bool], Floats] = {}

    def thresholds(self, present: Booleans, coverage: float, *, by_class: bool) -> Floats:
        """Return the least probability that puts a class in the set, for each row of the (sources, rows) `present`.

        The true class reaches it in the fraction `coverage` of the validation sample, with the same sources hidden.
        With `by_class`, each class has its own threshold (Mondrian conformal prediction).
        """
        group, samples = _groups(present, len(self._labels))
        least = np.empty((len(samples), len(self._models[0].prior) if by_class else 1))
        for number, rows in enumerate(samples):
            wanted = present.take(rows, axis=1)
            key = sha256(wanted.data).digest(), coverage, by_class
            if (found := self._found.get(key)) is None:
                if len(self._found) >= _MAX_REMEMBERED:
                    self._found = {}
                found = self._found[key] = self._least(wanted, coverage, by_class)
            least[number] = found
        return least.take(group, axis=0)

    def _least(self, wanted: Booleans, coverage: float, by_class: bool) -> Floats:
        labels = self._labels
        cuts = np.cumsum([len(part.reports.labels) for part in self._parts])[:-1]
        shown = np.split(wanted & self._present, cuts, axis=1)
        scores = np.concatenate(list(map(FittedModel.fused, self._models, self._parts, shown)))
        scores, complete = scores[np.arange(len(labels)), labels], (self._present >= wanted).all(axis=0)
        least = np.empty(len(self._models[0].prior) if by_class else 1)
        for column in range(len(least)):
            among = (labels == column) | (not by_class)
            used = among & complete if (among & complete).sum() >= _ENOUGH_ROWS else among
            least[column] = _lower_bound(scores[used], self._weights[used], coverage)
        return least


def members(probability: Floats, least: Floats) -> Booleans:
    """Mark the classes that reach their thresholds. The most probable one always does."""
    return probability >= np.minimum(least, np.take_along_axis(probability, probability.argmax(axis=1)[:, None], 1))


def _groups(present: Booleans, draws: int) -> tuple[Integers, list[Integers]]:
    """Group the rows by their pattern of present sources, and return one example row of each group.

    With too many patterns, the groups are by the number of present sources, and each has `draws` random examples.
    """
    group = np.zeros(present.shape[1], np.int64)
    incomplete = present[~present.all(axis=1)]
    for start in range(0, len(incomplete), _BITS):
        bits = incomplete[start : start + _BITS]
        group = pd.factorize((group << _BITS) + np.einsum("s,sr->r", 1 << np.arange(len(bits)), bits))[0]
    if (count := group.max(initial=-1) + 1) <= _MAX_PATTERNS:
        examples = np.empty((count, 1), np.intp)
        examples[group, 0] = np.arange(len(group))
        return group, list(examples)
    group, sizes = pd.factorize(present.sum(axis=0), sort=True)
    rng = np.random.default_rng(0)
    return group, [rng.choice(np.flatnonzero(group == number), draws) for number in range(len(sizes))]


def _lower_bound(scores: Floats, weights: Floats, coverage: float) -> float:
    """Return the weighted conformal quantile, in which the new row counts as one more score that may be the lowest.

    With too few rows for the coverage it is 0, so that the set has every class.
    """
    order = np.argsort(-scores)
    needed = coverage * (weights.sum() + weights @ weights / max(weights.sum(), 1e-300))
    rank = np.searchsorted(np.cumsum(weights[order]), needed * (1 - 1e-12))
    # The bound is lowered slightly, so that tied scores stay in the set though the compiled graph rounds differently.
    return float(scores[order[rank]] * (1 - 1e-9)) if rank < len(scores) and weights.any() else 0.0
