"""Learn the raters' confusion matrices from their agreement, by the EM of Dawid and Skene (1979).

The M-step uses the hierarchical prior of `Panel`. After EM, the correlation of the raters' errors is estimated, and
from it the weight of the Dawid-Skene posterior in the linear opinion pool of `pool.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Final

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.crowds.answers import Answers, find_rules
from consilience.models.crowds.constants import MAJORITY_ANSWERS
from consilience.models.crowds.differences import MOST_CAUTION, agreement_sharpness, caution
from consilience.models.crowds.panel import Panel, prevalence_of
from consilience.models.crowds.pool import SPARE_VOTE, Pool, vote_shares
from consilience.models.crowds.shared_error import effective_share, shared_error

#: If the raters' errors are correlated, the Dawid-Skene posterior has at most this weight in the opinion pool.
MOST_POOL_WEIGHT: Final = 0.85
#: That weight halves when the posterior's decisions have on average this much less of the vote than the majority's.
OVERRULED_VOTES: Final = 0.03
#: The weight is also at most (SHIFTED_SHARE / shift)**2, where `shift` is the total variation distance between the
#: class distributions of the posterior and of the votes. A bias that most raters have causes such a shift.
SHIFTED_SHARE: Final = 0.045
#: Vote shares are underconfident, so the pool is raised to the power 1 + SHARPENING * weight.
SHARPENING: Final = 0.3

_MAX_ROUNDS = 200
_TOLERANCE = 3e-4
# EM converges slowly, so the logits are extrapolated by this fraction of their last change. Fixed points are the same.
_MOMENTUM = 0.7

#: A function from the weighted (items, classes) posterior to the log likelihoods of the sources that are not raters.
Others = Callable[[Floats], Floats]


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """The input of EM: the answers, and whatever else is known.

    Attributes
    ----------
    labels : (items,) integer array
        The true class, or -1.
    weights : (items,) array
        The sample weights.
    known : mapping from a rater to (classes, answers) counts
        Confusion counts that the user supplied.
    single_rules : bool
        Whether labelling rules may occur among ordinary raters.
    prevalence : (classes,) array, optional
        A fixed class distribution. By default it is learned.
    share : float
        The weight of an unlabelled item in the confusion matrices, relative to a labelled one.
    alike : bool
        Whether to shrink all raters strongly towards the typical one, whatever differences they show.
    """

    answers: Answers
    labels: Integers
    weights: Floats
    known: Mapping[int, Floats] = field(default_factory=dict)
    single_rules: bool = False
    prevalence: Floats | None = None
    share: float = 1.0
    alike: bool = False

    @cached_property
    def counted(self) -> Floats:
        """The items' weights in the confusion matrices."""
        return np.where(self.labels >= 0, self.weights, self.weights * self.share)

    def typical_answers(self) -> tuple[float, float]:
        """Return how many labelled and unlabelled items a rater answers, averaged over all the answers."""
        labelled = self.weights * (self.labels >= 0)
        given = self.answers.given(self.weights)
        if not given.any():
            return labelled.sum(), (self.weights - labelled).sum()
        seen = np.average(self.answers.given(labelled), weights=given)
        return float(seen), float(np.average(given, weights=given) - seen)

    @cached_property
    def rules(self) -> Booleans:
        answers = self.answers
        given = answers.by_cell.T @ self.weights
        shape = (answers.raters, answers.classes)
        found = find_rules(answers.cells, given, shape, self.weights.sum(), singly=self.single_rules)
        return found & ~np.isin(np.arange(answers.raters), list(self.known))

    @cached_property
    def caution(self) -> float:
        """The factor on the strength of the raters' shared prior."""
        if self.known or self.rules.any():
            return 1.0
        return MOST_CAUTION if self.alike else caution(self.answers, self.labels, self.weights)

    @cached_property
    def _cells(self) -> Integers:
        classes = self.answers.classes
        return np.unique(
            np.concatenate([self.answers.cells, *(at * classes + np.arange(classes) for at in self.known)])
        )

    @cached_property
    def _given(self) -> Integers:
        return np.searchsorted(self._cells, self.answers.cells)

    @cached_property
    def _unverified(self) -> float:
        """The fraction of all answers that labelling rules give on unlabelled items."""
        given = self.answers.given(self.counted * (self.labels < 0))
        return float(given[self.rules].sum() / max(self.answers.given(self.counted).sum(), 1))

    def panel(self, weighted: Floats) -> Panel:
        """The M-step: count the answers against an (items, classes) posterior that includes the items' weights."""
        classes = self.answers.classes
        counts = np.zeros((len(self._cells), classes))
        counts[self._given] = self.answers.by_cell.T @ weighted
        for rater, known in self.known.items():
            counts[np.searchsorted(self._cells, rater * classes) + np.arange(classes)] += known.T
        return Panel.counted(self._cells, counts, self.rules, _column_sums(weighted), self._unverified, self.caution)

    def log_likelihoods(self, panel: Panel, exponents: Floats | None = None) -> Floats:
        """Return the (items, classes) log likelihood of each item's answers, assuming independent raters."""
        logs = np.log(panel.likelihoods(*np.divmod(self.answers.cells, self.answers.classes)))
        if exponents is not None:
            logs *= exponents[self.answers.cells // self.answers.classes, None]
        return self.answers.by_cell @ logs


@dataclass(frozen=True, kw_only=True, eq=False)
class Agreement:
    """The result of EM on a `study`.

    Attributes
    ----------
    beliefs : (items, classes) array
        The posterior of each item's class, assuming independent raters. The raters' reported rates come from it.
    hedged : (items, classes) array
        That posterior, shrunk towards the majority vote as far as errors are correlated. The confusion matrices that
        predict come from it.
    correlation : float
        The correlation of the raters' errors on one item.
    """

    study: Study
    beliefs: Floats
    hedged: Floats
    correlation: float

    def pool(self, *, alone: bool) -> Pool:
        """Return the opinion pool, before any correction by labels.

        If errors are correlated, the Dawid-Skene posterior gets less weight the further it departs from the votes. If
        the raters are the only sources (`alone`) and no counts are known, the pool is also flattened when their
        agreement is close to chance.
        """
        study = self.study
        sharpness = (
            agreement_sharpness(study.answers, study.weights)
            if alone and not (study.known or study.rules.any())
            else 1.0
        )
        if not self.correlation:
            return Pool(weight=1.0, sharpness=sharpness)
        weight = self._weight()
        return Pool(weight=weight, sharpness=sharpness * (1 + SHARPENING * weight))

    def _weight(self) -> float:
        study, answers = self.study, self.study.answers
        counted = self.hedged * study.weights[:, None]
        logits = np.log(prevalence_of(_column_sums(counted))) + study.log_likelihoods(study.panel(counted))
        agreed = normalised(logits * effective_share(answers.totals, self.correlation)[:, None])
        answered = study.weights * (answers.totals > 0)
        lost = answers.votes.max(axis=1) - answers.votes[np.arange(answers.items), agreed.argmax(axis=1)]
        overruled = np.average(lost / np.maximum(answers.totals, 1), weights=answered)
        shift = np.abs(np.average(agreed - vote_shares(answers.votes, SPARE_VOTE), axis=0, weights=answered)).sum() / 2
        return float(min(MOST_POOL_WEIGHT / (1 + overruled / OVERRULED_VOTES), (SHIFTED_SHARE / (shift + 1e-9)) ** 2))


def agree(
    study: Study, others: Others | None = None, start: Floats | None = None, exponents: Floats | None = None
) -> Agreement:
    """Run EM, alternating between the items' classes and the raters' confusion matrices.

    It starts from the labels and the votes, with the other sources' votes in `start`, which prevents label switching. A
    rater whose entry in `exponents` is 0 gets a confusion matrix but does not enter the posterior.
    """
    answers = study.answers
    weights = study.counted[:, None]
    labelled = study.labels >= 0
    truth = np.eye(answers.classes)[study.labels[labelled]]
    beliefs = _first_beliefs(study, start, exponents)
    beliefs[labelled] = truth
    logits = None
    for _ in range(_MAX_ROUNDS):
        weighted = beliefs * weights
        panel = study.panel(weighted)
        prevalence = prevalence_of(_column_sums(weighted))
        log_prior = np.log(prevalence if study.prevalence is None else study.prevalence)
        log_prior = log_prior if others is None else log_prior + others(weighted)
        earlier = logits
        logits = log_prior + study.log_likelihoods(panel, exponents)
        before = beliefs
        beliefs = normalised(logits if earlier is None else logits + _MOMENTUM * (logits - earlier))
        beliefs[labelled] = truth
        if study.weights @ np.abs(beliefs - before) @ np.ones(answers.classes) < _TOLERANCE * study.weights.sum():
            break
    if not (study.alike or labelled.any()) and _has_lost_a_class(study, panel, prevalence):
        return agree(replace(study, alike=True), others, start, exponents)
    log_prior = np.broadcast_to(log_prior, beliefs.shape)
    correlation = shared_error(answers, panel, before * np.minimum(weights, 1), log_prior, study.weights)
    # Raters with correlated errors confirm each other, so EM overrates them. The majority vote does not use their
    # rates. Agreement takes a pair of answers, so the posterior keeps the square of one answer's effective weight.
    lost = 1 - effective_share(answers.totals, correlation) ** 2
    hedge = np.minimum(lost, MAJORITY_ANSWERS / np.maximum(answers.totals, 1)) * ~labelled
    hedged = beliefs + hedge[:, None] * (answers.majority() - beliefs) if correlation else beliefs
    return Agreement(study=study, beliefs=beliefs, hedged=hedged, correlation=correlation)


def _has_lost_a_class(study: Study, panel: Panel, prevalence: Floats) -> bool:
    """Tell whether EM has turned a class into a cluster of errors: far commoner than its votes, and seldom named."""
    voted = prevalence_of(study.weights @ study.answers.votes)
    return bool(((panel.typical_hits < 1 / len(voted)) & (prevalence > 2 * voted)).any())


def normalised(logits: Floats) -> Floats:
    """Return the softmax of each row. NumPy is slow along short rows, so the work is done on the transpose."""
    values = logits.T.copy()
    values -= values.max(axis=0)
    np.exp(values, out=values)
    return np.ascontiguousarray((values / values.sum(axis=0)).T)


def _column_sums(values: Floats) -> Floats:
    return np.ones(len(values)) @ values


def _first_beliefs(study: Study, start: Floats | None, exponents: Floats | None) -> Floats:
    """Initialise the posterior with the vote shares. A rater with known counts spreads each vote as they suggest."""
    answers = study.answers
    rater, answer = np.divmod(answers.cells, answers.classes)
    meaning = (answer[:, None] == np.arange(answers.classes)).astype(float)
    for at, known in study.known.items():
        counts = known.T[answer[rater == at]] + meaning[rater == at]
        meaning[rater == at] = counts / counts.sum(axis=1, keepdims=True)
    votes = answers.by_cell @ (meaning if exponents is None else meaning * (exponents[rater, None] > 0))
    votes = votes if start is None else votes + start
    return votes / np.maximum(votes.sum(axis=1, keepdims=True), 1)
