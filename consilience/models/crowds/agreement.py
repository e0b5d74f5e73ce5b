"""Learn the raters' tables from their agreement: the EM of Dawid and Skene (1979), under the prior of `Panel`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS
from consilience.models.crowds.answers import Answers, find_rules
from consilience.models.crowds.constants import MAJORITY_ANSWERS
from consilience.models.crowds.panel import Panel, prevalence_of
from consilience.models.crowds.shared_error import effective_share, shared_error

_MAX_ROUNDS = 200
_SETTLED = 3e-4
# EM creeps, so each round goes this much further in the direction of the last. The end is the same.
_MOMENTUM = 0.7

#: From the (items, classes) beliefs, times the items' weights, to the log likelihoods that other sources give.
Others = Callable[[Floats], Floats]


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """Some answers, and whatever else is known.

    Attributes
    ----------
    labels : (items,) integer array
        The true class, or -1.
    weights : (items,) array
        How many items each one counts as.
    known : mapping from a rater to (classes, answers) counts from elsewhere
    single_rules : bool
        Whether a rule may stand among raters who are none.
    prevalence : (classes,) array, optional
        If it is not to be learned.
    """

    answers: Answers
    labels: Integers
    weights: Floats
    known: Mapping[int, Floats] = field(default_factory=dict)
    single_rules: bool = False
    prevalence: Floats | None = None

    @cached_property
    def counted(self) -> Floats:
        """The items' weights in the tables. Agreement can mislead, so it fades as the raters' labels become ample."""
        given = self.answers.given(self.weights)
        labelled = self.labels >= 0
        seen = given @ self.answers.given(self.weights * labelled) / given.sum() if given.any() else labelled.sum()
        fade = min(1, AMPLE_ROWS / 2 * self.answers.classes / max(seen, 1)) ** 2
        return np.where(labelled, self.weights, self.weights * fade)

    @cached_property
    def rules(self) -> Booleans:
        answers = self.answers
        given = answers.by_cell.T @ self.weights
        shape = (answers.raters, answers.classes)
        found = find_rules(answers.cells, given, shape, self.weights.sum(), singly=self.single_rules)
        return found & ~np.isin(np.arange(answers.raters), list(self.known))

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
    def _doubt(self) -> float:
        given = self.answers.given(self.counted * (self.labels < 0))
        return float(given[self.rules].sum() / max(self.answers.given(self.counted).sum(), 1))

    def panel(self, weighted: Floats) -> Panel:
        """Count the raters' answers against some (items, classes) beliefs, which hold the items' weights."""
        classes = self.answers.classes
        counts = np.zeros((len(self._cells), classes))
        counts[self._given] = self.answers.by_cell.T @ weighted
        for rater, known in self.known.items():
            counts[np.searchsorted(self._cells, rater * classes) + np.arange(classes)] += known.T
        return Panel.counted(self._cells, counts, self.rules, _column_sums(weighted), self._doubt)

    def log_likelihoods(self, panel: Panel, exponents: Floats | None = None) -> Floats:
        """Return the (items, classes) log likelihood of each item's answers, were the raters independent."""
        logs = np.log(panel.likelihoods(*np.divmod(self.answers.cells, self.answers.classes)))
        if exponents is not None:
            logs *= exponents[self.answers.cells // self.answers.classes, None]
        return self.answers.by_cell @ logs


@dataclass(frozen=True, kw_only=True, eq=False)
class Agreement:
    """What a `Study` shows.

    Attributes
    ----------
    beliefs : (items, classes) array
        In each item's class, were the raters independent. They give the raters' rates.
    hedged : (items, classes) array
        The same, drawn towards the majority by as much as the raters err together. They give the tables that answer.
    correlation : float
        Of the raters' errors on one item.
    """

    beliefs: Floats
    hedged: Floats
    correlation: float


def agree(
    study: Study, others: Others | None = None, start: Floats | None = None, exponents: Floats | None = None
) -> Agreement:
    """Alternate between the items' classes and the raters' tables.

    The classes keep their names because the search starts from the labels and the votes, with what the `others` say
    at the `start`. A rater whose entry in `exponents` is 0 is learned about, but not listened to.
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
        if study.weights @ np.abs(beliefs - before) @ np.ones(answers.classes) < _SETTLED * study.weights.sum():
            break
    log_prior = np.broadcast_to(log_prior, beliefs.shape)
    correlation = shared_error(answers, panel, before * np.minimum(weights, 1), log_prior, study.weights)
    # Raters who share their errors look right to each other. The plain majority does not rest on their looking so.
    # Agreement takes two answers, so it keeps the square of what one is worth.
    lost = 1 - effective_share(answers.heard, correlation) ** 2
    hedge = np.minimum(lost, MAJORITY_ANSWERS / np.maximum(answers.heard, 1)) * ~labelled
    hedged = beliefs + hedge[:, None] * (answers.majority() - beliefs) if correlation else beliefs
    return Agreement(beliefs=beliefs, hedged=hedged, correlation=correlation)


def normalised(logits: Floats) -> Floats:
    """The softmax of each row. NumPy is slow along short rows, so the work is done on the transpose."""
    values = logits.T.copy()
    values -= values.max(axis=0)
    np.exp(values, out=values)
    return np.ascontiguousarray((values / values.sum(axis=0)).T)


def _column_sums(values: Floats) -> Floats:
    return np.ones(len(values)) @ values


def _first_beliefs(study: Study, start: Floats | None, exponents: Floats | None) -> Floats:
    """Count the votes, each of which is a whole one unless the rater's known counts say what it means."""
    answers = study.answers
    rater, answer = np.divmod(answers.cells, answers.classes)
    meaning = (answer[:, None] == np.arange(answers.classes)).astype(float)
    for at, known in study.known.items():
        counts = known.T[answer[rater == at]] + meaning[rater == at]
        meaning[rater == at] = counts / counts.sum(axis=1, keepdims=True)
    votes = answers.by_cell @ (meaning if exponents is None else meaning * (exponents[rater, None] > 0))
    votes = votes if start is None else votes + start
    return votes / np.maximum(votes.sum(axis=1, keepdims=True), 1)
