"""The metric by which a report ranks the models, and the significance of differences in it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.experiments.folds import Prediction

# If one class has the _DOMINANT fraction of the rows, all others are rare. Otherwise, among at most _FEW_CLASSES, a
# class is rare if its fraction is below _RARE.
_DOMINANT, _RARE, _FEW_CLASSES = 0.75, 0.05, 5
_MOST_RARE, BLOCKS = 20, 20
# A difference is significant beyond this many standard errors, and negligible below this absolute size.
SIGNIFICANT, NEGLIGIBLE = 2.0, 0.005


class Decisions(NamedTuple):
    """What a report keeps of a prediction: the decision, its probability, and the probability of each rare class."""

    decision: Integers
    confidence: Floats
    rare: Floats

    @classmethod
    def of(cls, answer: Prediction, rare: Integers) -> Self:
        decision = answer.order[:, 0].copy()
        return cls(decision, answer.probability[np.arange(len(decision)), decision], answer.probability[:, rare])

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Difference(NamedTuple):
    """The lead of one model over another, with its standard error."""

    size: float
    error: float

    @property
    def is_significant(self) -> bool:
        """Whether the lead is both more than negligible and statistically significant."""
        return self.size > max(SIGNIFICANT * self.error, NEGLIGIBLE)


def rare_classes(counts: Integers) -> Integers:
    """Return the indices of the classes that accuracy would overlook, the largest first."""
    shares = counts / counts.sum()
    if shares.max() >= _DOMINANT:
        limit = shares.max()
    elif np.count_nonzero(counts) <= _FEW_CLASSES:
        limit = _RARE
    else:
        limit = 0
    is_rare = (counts > 0) & (shares < limit)
    order = np.argsort(-counts, kind="stable")
    return order[is_rare[order]][:_MOST_RARE]


@dataclass(frozen=True)
class RankingMetric:
    """Accuracy or, if there are `rare` classes, their mean average precision, pooled over all out-of-fold rows.

    `kept` has the masks for the jackknife: first all rows, and then the rows that remain without each block in turn.
    """

    truth: Integers
    rare: Integers
    kept: Booleans

    @classmethod
    def of(cls, truth: Integers, rare: Integers, groups: Integers | None) -> Self:
        units = np.argsort(np.argsort(truth, kind="stable")) if groups is None else np.unique_inverse(groups)[1]
        blocks = units % BLOCKS
        return cls(truth, rare, np.vstack([np.ones(len(truth), dtype=bool), blocks != np.unique(blocks)[:, None]]))

    @property
    def name(self) -> str:
        return "average precision" if len(self.rare) else "accuracy"

    def score(self, decisions: Decisions) -> float:
        return float(self._scores(decisions, self.kept[:1])[0])

    def difference(self, first: Decisions, second: Decisions) -> Difference:
        whole, *parts = self._scores(first, self.kept) - self._scores(second, self.kept)
        return Difference(float(whole), float(np.sqrt((len(parts) - 1) * np.var(parts))))

    def _scores(self, decisions: Decisions, kept: Booleans) -> Floats:
        if not len(self.rare):
            return (kept & (decisions.decision == self.truth)).sum(axis=1) / kept.sum(axis=1)
        each = [
            average_precision(self.truth == label, decisions.rare[:, at], kept) for at, label in enumerate(self.rare)
        ]
        return np.mean(each, axis=0)


def catches(wanted: Booleans, score: Floats, kept: Booleans) -> tuple[Floats, Integers, Integers]:
    """Return the distinct scores in falling order, and the true and all positives at each, for every mask in `kept`."""
    order = np.argsort(-score, kind="stable")
    ends = np.flatnonzero(np.diff(score[order], append=-np.inf))
    return score[order][ends], (kept & wanted)[:, order].cumsum(axis=1)[:, ends], kept[:, order].cumsum(axis=1)[:, ends]


def average_precision(wanted: Booleans, score: Floats, kept: Booleans) -> Floats:
    _, hits, alarms = catches(wanted, score, kept)
    precision = hits / np.maximum(alarms, 1)
    return (np.diff(hits, axis=1, prepend=0) * precision).sum(axis=1) / np.maximum(hits[:, -1], 1)
