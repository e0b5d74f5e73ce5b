"""A linear opinion pool of the sources, and its correction by labels, in the array API.

With a the Dawid-Skene posterior, and m the vote shares (or the mean of the scores):

    p = w * a + (1 - w) * m                                                               the pool
    c = softmax((1 + alpha) * log p + beta * log(a / p) + m @ M + b + each source's part)  the correction
    answer = g * (u * p + (1 - u) * (s * q + (1 - s) * c)) + (1 - g) * (r * c + (1 - r) * p)

Here q is the posterior of the supervised tables, and g is how well the labelled rows cover this row, from 0 to 1. The
others are mixture weights: s of the supervised tables, u of the uncorrected pool where labels cover the row, and r of
the correction where they do not. With no labels the answer is p.
"""

from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax, safe_log
from consilience.core.records import stored
from consilience.models.learning.selection import coverage, traits

#: This fraction of a vote is spread evenly over the classes, so that a class with no vote stays possible.
SPARE_VOTE: Final = 0.5

# This is added to a probability before its logarithm becomes a feature, so that even 0 can be corrected.
_LEAST_PROBABILITY = 1e-3


class Opinions(NamedTuple):
    """The three (rows, classes) probabilities that use no labels: a, m and p in the module's formula."""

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

    `powers` has alpha and beta, `by_share` is M, and `bias` is b. A source's vote or score for a class adds its
    `by_source` to that class's logit, and a row of `by_cell` to all logits. `by_cell` and `by_share` have no rows if
    they would be too large to learn.
    """

    powers: Any
    by_source: Any
    by_cell: Any
    by_share: Any
    bias: Any

    def logits(self, opinions: Opinions, parts: Any) -> Any:
        """Return the corrected logits. `parts` is the (rows, classes) sum of the sources' contributions."""
        log_pooled, log_ratio = opinions.features()
        logits = (1 + self.powers[0]) * log_pooled + self.powers[1] * log_ratio + self.bias + parts
        return logits + opinions.shares @ self.by_share if self.by_share.shape[0] else logits

    def probabilities(self, opinions: Opinions, parts: Any) -> Any:
        return array_namespace(parts).exp(log_softmax(self.logits(opinions, parts)))


@stored(propensity="traits")
@dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    """The parameters of the module's formula.

    Attributes
    ----------
    weight : float
        w. It falls as the correlation of the sources' errors rises.
    sharpness : float
        The inverse temperature of the pool. It is below 1 for raters whose agreement is close to chance.
    correction : Correction or None
        None if there were no labels.
    propensity : array or None
        The model of which rows are labelled, from which `coverage` gives g. It is None, and g is 1, if the labelled
        rows look like a random sample.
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
        """Return g, how well the labelled rows cover each row."""
        if self.propensity is None:
            return 1.0
        return coverage(self.propensity, traits(opinions.shares, opinions.pooled))

    def answer(self, opinions: Opinions, corrected: Any, by_tables: Any) -> Any:
        """Mix the pool, its correction c, and the posterior q of the supervised tables."""
        covered = self.covered(opinions)
        near = self.table_share * by_tables + (1 - self.table_share) * corrected
        near = self.unrefuted * opinions.pooled + (1 - self.unrefuted) * near
        return covered * near + (1 - covered) * (self.reach * corrected + (1 - self.reach) * opinions.pooled)


def vote_shares(votes: Any, spare: float) -> Any:
    """Normalise (rows, classes) sums of votes, after spreading `spare` votes evenly over the classes."""
    votes = votes + max(spare, 1e-9) / votes.shape[1]
    return votes / array_namespace(votes).sum(votes, axis=1, keepdims=True)
