"""The cautious pool of the sources, and its correction by labels, in the array API.

With a the posterior from agreement alone, and m the shares of the votes (or the mean of the scores):

    p = w * a + (1 - w) * m                                                              the pool
    c = softmax((1 + alpha) * log p + beta * log(a / p) + m @ M + b + each source's part)  the correction
    answer = g * (u * p + (1 - u) * (s * q + (1 - s) * c)) + (1 - g) * (r * c + (1 - r) * p)

Here g is how well labels cover the row, q the answer of the tables that the labels taught, s its share, r the
correction's reach beyond the labelled rows, and u what an unrefuted pool keeps. With no labels the answer is p.
"""

from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax, safe_log
from consilience.core.records import stored
from consilience.models.learning.selection import coverage, traits

#: So much of a vote is spread over the classes, so that a class with no vote stays possible.
SPARE_VOTE: Final = 0.5

# Probabilities are raised by this before their logarithm becomes a feature, so that no certainty is beyond correction.
_LEAST_PROBABILITY = 1e-3


class Opinions(NamedTuple):
    """Three (rows, classes) probabilities that owe nothing to labels: a, m and p above."""

    agreed: Any
    shares: Any
    pooled: Any

    def features(self) -> tuple[Any, Any]:
        """Return log p and log(a / p)."""
        log_pooled = safe_log(self.pooled + _LEAST_PROBABILITY)
        return log_pooled, safe_log(self.agreed + _LEAST_PROBABILITY) - log_pooled

    def take(self, rows: Any) -> "Opinions":
        return Opinions(*(part[rows] for part in self))


@stored(powers="powers", by_source="voices", by_cell="free_cells classes", by_share="free classes", bias="classes")
@dataclass(frozen=True, kw_only=True, eq=False)
class Correction:
    """A multinomial logistic regression of the label on the reports, with the log of the pool as its offset.

    A cell is one source's word for one class. Its part is `by_source` on that class, plus its row of `by_cell`.
    `by_cell` and `by_share` (M) have no rows if they would be too large to learn.
    """

    powers: Any
    by_source: Any
    by_cell: Any
    by_share: Any
    bias: Any

    def logits(self, opinions: Opinions, parts: Any) -> Any:
        """`parts` is the (rows, classes) sum of the sources' parts."""
        log_pooled, log_ratio = opinions.features()
        logits = (1 + self.powers[0]) * log_pooled + self.powers[1] * log_ratio + self.bias + parts
        return logits + opinions.shares @ self.by_share if self.by_share.shape[0] else logits

    def probabilities(self, opinions: Opinions, parts: Any) -> Any:
        return array_namespace(parts).exp(log_softmax(self.logits(opinions, parts)))


@stored(propensity="traits")
@dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    """The numbers of the formula above.

    Attributes
    ----------
    weight : float
        w, which falls as the sources share more of their errors.
    sharpness : float
        A power on the pool. It is below 1 for raters who hardly agree more than guessers would.
    correction : Correction or None
    propensity : array or None
        From which `coverage` gives g. None, for g = 1, if the labelled rows look like a random sample.
    reach, table_share, unrefuted : float
        r, s and u.
    """

    weight: float
    sharpness: float = 1.0
    correction: Correction | None = None
    propensity: Any = None
    reach: float = 0.0
    table_share: float = 0.0
    unrefuted: float = 0.0

    def opinions(self, agreed: Any, shares: Any) -> Opinions:
        pooled = self.weight * agreed + (1 - self.weight) * shares
        if self.sharpness != 1:
            pooled = array_namespace(pooled).exp(log_softmax(self.sharpness * safe_log(pooled)))
        return Opinions(agreed, shares, pooled)

    def covered(self, opinions: Opinions) -> Any:
        if self.propensity is None:
            return 1.0
        return coverage(self.propensity, traits(opinions.shares, opinions.pooled))

    def answer(self, opinions: Opinions, corrected: Any, by_tables: Any) -> Any:
        covered = self.covered(opinions)
        near = self.table_share * by_tables + (1 - self.table_share) * corrected
        near = self.unrefuted * opinions.pooled + (1 - self.unrefuted) * near
        return covered * near + (1 - covered) * (self.reach * corrected + (1 - self.reach) * opinions.pooled)


def vote_shares(votes: Any, spare: float) -> Any:
    """Turn (rows, classes) sums of votes into shares. With no vote, they are equal."""
    votes = votes + max(spare, 1e-9) / votes.shape[1]
    return votes / array_namespace(votes).sum(votes, axis=1, keepdims=True)
