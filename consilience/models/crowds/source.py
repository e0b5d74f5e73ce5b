"""A source that holds the answers of many raters, each of whom saw some of the items."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.records import stored_estimator
from consilience.core.wording import require_known, show
from consilience.models.crowds.agreement import Others, Study, agree, normalised
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.constants import USUAL_REPETITION
from consilience.models.crowds.correction import (
    Cells,
    Labelled,
    corrected_pool,
    imputed_classes,
    table_share,
    teaching_rows,
    unlabelled_share,
)
from consilience.models.crowds.panel import Panel, prevalence_of
from consilience.models.crowds.pool import SPARE_VOTE, Opinions, Pool, vote_shares
from consilience.models.crowds.shared_error import effective_share
from consilience.models.data.long_form import Coded, all_answers, holds_answers, triples
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.known import read_known

# Fitting allocates a few dense arrays of (items, classes) and of (distinct rater-answer pairs, classes).
MAX_CROWD_CELLS = 100_000_000
_NO_CLASS = "has the answers {values} in {rows}, which are not classes. Those answers are left out."


@stored_estimator(
    raters="raters_: raters",
    answers="answers_: raters",
    most_raters="most_raters_",
    panel="panel_",
    prevalence="prevalence_: classes",
    correlation="correlation_",
    repetition="repetition_",
    classes="_classes: classes",
    abstentions="_abstentions",
    hedged="_hedged",
    hedged_prior="_hedged_prior: classes",
    pool="_pool",
    taught="_supervised",
    cells="_cells",
)
class Crowd(Source):
    """The answers of many raters, each of whom saw some of the items, as one source.

    The readings are a long table with the columns `item`, `rater` and `answer`. Each item is a row of the fusion, and
    labels or other sources align with it by index. A plain array is accepted beside it only if the items first appear
    in sorted order. A rater may answer an item more than once. A rater who was not in `fit` is treated as a typical
    one.

    Each rater r has a confusion matrix T_r, learned by the EM of Dawid and Skene (1979) under a hierarchical prior.
    With rho the correlation of the raters' errors, an item with n answers a_r has the posterior

        normalise((prevalence * prod_r T_r[:, a_r]) ** (1 / (1 + rho * (n - 1))))

    That is averaged with the vote shares in a linear opinion pool, which any labels correct by a logistic regression.

    Parameters
    ----------
    pseudo_count : mapping from a rater to a (classes, answers) table, optional
        Confusion counts known from elsewhere, as `pandas.crosstab(y, votes)` gives them. They count like labelled
        items.

    Attributes
    ----------
    raters_ : ndarray of shape (raters,)
        The raters' names.
    answers_ : ndarray of shape (raters,)
        The number of answers that each rater gave.
    most_raters_ : int
        The largest number of raters on one item.
    prevalence_ : ndarray of shape (classes,)
        The estimated class distribution.
    correlation_ : float
        rho, from 0 for independent errors to 1 for raters who always make the same errors.
    repetition_ : float
        The same correlation between one rater's repeated answers to an item.

    Examples
    --------
    >>> import pandas as pd, consilience as cs
    >>> answers = pd.DataFrame({
    ...     "item": [1, 1, 1, 2, 2, 2, 3, 3, 3],
    ...     "rater": ["ann", "bo", "cy"] * 3,
    ...     "answer": ["cat", "cat", "cat", "dog", "dog", "cat", "dog", "dog", "dog"],
    ... })
    >>> fusion = cs.BayesFusion({"crowd": cs.Crowd()}).fit({"crowd": answers})
    >>> fusion.predict({"crowd": answers}).tolist()
    ['cat', 'dog', 'dog']
    """

    threadsafe = worded = needs_others = True
    _pool = Pool(weight=1.0)
    #: Set only if there are labels: the confusion matrices learned with them, and the cells of the pool's correction.
    _supervised: Panel | None = None
    _cells: Any = None

    def __init__(self, *, pseudo_count: Mapping[Any, ArrayLike | pd.DataFrame] | None = None) -> None:
        self.pseudo_count = pseudo_count

    def fit(self, readings: Readings, training: Training) -> Self:
        """Learn the raters' confusion matrices and the opinion pool. A fusion's `fit` does this for you.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.
        training : Training
            The classes, and the items' labels and weights.

        Returns
        -------
        Crowd
            This source.
        """
        self.fit_report(readings, training)
        return self

    def fit_report(
        self, readings: Readings, training: Training, others: Others | None = None, start: Floats | None = None
    ) -> Floats:
        """Fit, and report on the training items. The report on a labelled item is out of fold.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.
        training : Training
            The classes, and the items' labels and weights.
        others : callable, optional
            Maps the weighted (items, classes) posterior to the other sources' log likelihoods, in each round of EM.
        start : ndarray of shape (items, classes), optional
            The other sources' votes, which help to initialise EM.

        Returns
        -------
        ndarray of shape (items, classes)
            The likelihoods, as from `report`.
        """
        study = self._study(readings, training)
        answers = study.answers
        weights = training.weights[:, None]
        found = agree(study, others, start)
        study = found.study
        self.answers_ = answers.given(training.weights)
        self.correlation_ = found.correlation
        self.most_raters_ = round(np.bincount(answers.item, 1 / answers.times).max(initial=0))
        self._hedged = study.panel(found.hedged * weights)
        self._hedged_prior = prevalence_of(training.weights @ found.hedged)
        self._pool = found.pool(alone=others is None)
        self._supervised = self._cells = None
        if training.labelled.any() and len(answers.item):
            return self._learn_from_labels(replace(study, labels=training.labels), found.beliefs, training)
        self.panel_ = study.panel(found.beliefs * weights)
        self.prevalence_ = prevalence_of(training.weights @ found.beliefs)
        return self._report(answers)

    def _learn_from_labels(self, study: Study, agreed: Floats, training: Training) -> Floats:
        """Correct the pool, recount the confusion matrices against the corrected posterior, and report out of fold."""
        answers, labels, weights = study.answers, study.labels, study.weights
        self._cells = answers.cells
        opinions, cells = self._opinions(answers), self._cells_of(answers)
        rows = teaching_rows(labels, weights)
        folds = training.fold_numbers(rows)
        labelled = Labelled(opinions.take(rows), cells.take(rows), labels[rows], weights[rows], folds)
        pool, found = corrected_pool(self._pool, opinions, labelled, labels >= 0, weights)
        assert pool.correction is not None
        corrected = pool.correction.probabilities(opinions, cells.parts(pool.correction))
        beliefs = imputed_classes(pool, opinions, corrected, agreed, labels, weights)
        self.panel_ = study.panel(beliefs * weights[:, None])
        self.prevalence_ = prevalence_of(weights @ beliefs)

        chosen = pool.propensity is not None
        study = replace(study, share=unlabelled_share(*study.typical_answers(), answers.classes, chosen=chosen))
        counted = beliefs * study.counted[:, None]
        self._supervised = study.panel(counted)
        by_tables = self._posterior(answers, self._supervised, self.prevalence_)
        for _, held in training.folds(training.labelled):
            others_only = np.isin(np.arange(len(counted)), held, invert=True)
            panel = study.panel(counted * others_only[:, None])
            by_tables[held] = self._posterior(answers, panel, self.prevalence_)[held]
        corrected[rows] = found.held_out
        share = table_share(by_tables[rows], found.held_out, labels[rows], weights[rows])
        self._pool = replace(pool, table_share=share)
        return self._likelihoods(answers, self._pool.answer(opinions, corrected, by_tables))

    @property
    def chosen_(self) -> bool:
        """Whether the labelled items differ from the others by more than a random sample would."""
        return self._pool.propensity is not None

    def report(self, readings: Readings) -> Floats:
        """Combine each item's answers into class likelihoods.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.

        Returns
        -------
        ndarray of shape (items, classes)
            The posterior divided by `prevalence_`, or NaN for an item with no answer.
        """
        return self._report(self.answers_in(readings))

    def answers_in(self, readings: Readings) -> Answers:
        """Encode the answers with the numbering of `fit`.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.

        Returns
        -------
        Answers
            The positions `item`, `rater` and `answer`, each of shape (answers,). New raters follow the `raters_`.
        """
        return self._numbered(readings, *triples(readings))

    def _numbered(self, readings: Readings, item: Integers, raters: Coded, values: Coded) -> Answers:
        answer = values.positions(self._classes)
        rater = raters.positions_however_spelt(self.raters_)
        if (unknown := values.positions(np.array(self.known_values(), dtype=object)) < 0).any():
            rows = np.isin(np.arange(len(readings.values)), item[unknown])
            readings.note(rows, _NO_CLASS, pd.unique(values.values()[unknown])[:100].tolist())
        new, newcomers = pd.factorize(raters.codes[rater < 0])
        rater[rater < 0] = len(self.raters_) + new
        return Answers(
            item=item[answer >= 0],
            rater=rater[answer >= 0],
            answer=answer[answer >= 0],
            items=len(readings.values),
            raters=len(self.raters_) + len(newcomers),
            classes=len(self._classes),
            repetition=self.repetition_,
        )

    def posterior_reports(self, readings: Readings, report: Array, posterior: xr.Dataset) -> Iterator[Array]:
        """Rescale a report by the ratio of each drawn confusion matrix to its posterior mean.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.
        report : ndarray of shape (items, classes)
            The fitted report on those items.
        posterior : Dataset
            The result of `BayesFusion.posterior`.

        Yields
        ------
        ndarray of shape (items, classes)
            The likelihoods under each draw.
        """
        if "confusion" not in posterior:
            yield from super().posterior_reports(readings, report, posterior)
            return
        own = posterior["confusion"].isel(rater=posterior["rater_source"] == readings.name)
        tables = np.concatenate(own.transpose("chain", "draw", ...).to_numpy())
        answers = self.answers_in(replace(readings, ledger=Ledger("Source", None)))
        rater, answer = np.divmod(answers.cells, answers.classes)
        exponent = effective_share(answers.totals, self.correlation_)[:, None]
        for ratios in tables / tables.mean(axis=0):
            logs = np.nan_to_num(np.log(ratios[rater.clip(max=len(ratios) - 1), :, answer]))
            logs[rater >= len(ratios)] = 0
            yield report * np.exp(answers.by_cell @ logs * exponent)

    @classmethod
    def claims(cls, readings: Readings) -> bool:
        """Tell whether an undeclared source is a crowd.

        Parameters
        ----------
        readings : Readings
            The source's training readings.

        Returns
        -------
        bool
            True if they came from a table of items, raters and answers.
        """
        return holds_answers(readings)

    def votes(self, readings: Readings) -> list[Readings]:
        """Return the answers, from which the classes are inferred when there are no labels.

        Parameters
        ----------
        readings : Readings
            The answers, with one row for each item.

        Returns
        -------
        list of Readings
            All the answers twice, so that each counts as a value that two voters have in common.
        """
        return 2 * [all_answers(readings)]

    def obstacle(self, use: Literal["export", "time"]) -> str:
        """Explain why a crowd cannot be exported or fused over time.

        Parameters
        ----------
        use : {"export", "time"}
            What was asked for.

        Returns
        -------
        str
            The end of an error message that begins "Source 'name' is".
        """
        reason = "whose raters are not fixed columns" if use == "export" else "whose answers have no order in time"
        return f"a Crowd, {reason}. Give each rater a column of votes."

    def extended(self, readings: Readings) -> Self:
        """Refuse `partial_fit` with a ValueError, since EM needs all the answers at once.

        Parameters
        ----------
        readings : Readings
            The new answers.
        """
        readings.refuse("is a Crowd, whose raters are learned from all their answers at once. Call fit with them all.")

    @property
    def reports_held_out(self) -> bool:
        """Always True: `fit_report` gives out-of-fold reports."""
        return True

    def known_values(self) -> list[Any]:
        """List the answers that the crowd accepts without a warning.

        Returns
        -------
        list
            The classes, and then any abstentions seen in `fit`.
        """
        return [*self._classes.tolist(), *self._abstentions]

    def known_table(self, classes: Array) -> None:
        """Return None, since a crowd has a table for each rater. Those are in `known_counts`.

        Parameters
        ----------
        classes : ndarray of shape (classes,)
            Not used.
        """

    def known_counts(self) -> dict[int, Floats]:
        """Return `pseudo_count` as arrays in the order of the classes.

        Returns
        -------
        dict
            From a rater's position in `raters_` to counts of shape (classes, answers).
        """
        classes = self._classes.tolist()
        known = {}
        for rater, table in (self.pseudo_count or {}).items():
            counts = read_known(table, classes, classes, f"rater {show(rater)}")
            require_known(counts.columns, classes, noun="class", where=f"The pseudo_count of rater {show(rater)}")
            known[self.raters_.tolist().index(rater)] = counts.reindex(columns=classes, fill_value=0.0).to_numpy()
        return known

    def _study(self, readings: Readings, training: Training) -> Study:
        """Check and encode the answers for EM, which is run without the labels."""
        if not (self.pseudo_count is None or isinstance(self.pseudo_count, Mapping)):
            readings.refuse("is a Crowd, whose pseudo_count maps a rater to a table of counts, as in {'ann': table}.")
        item, raters, values = triples(readings)
        self._classes = training.classes
        distinct = values.distinct
        self._abstentions = distinct[Coded.of(distinct).positions(training.classes) < 0].astype(object)
        if len(distinct) and len(self._abstentions) == len(distinct):
            readings.refuse(f"has answers such as {show(distinct[0])}, none of which is a class. Spell them as in y.")
        if training.labelled.any() and (dropped := [value for value in self._abstentions if value != -1]):
            rows = np.isin(np.arange(len(training.labels)), item[values.positions(np.array(dropped, object)) >= 0])
            readings.note(rows, _NO_CLASS + " If they are classes, list them in classes=.", dropped[:100])
        self.raters_ = raters.distinct.astype(object)
        self.repetition_ = USUAL_REPETITION
        require_known(self.pseudo_count or {}, self.raters_, noun="rater", where="pseudo_count")
        answers = self._numbered(readings, item, raters, values)
        if max(answers.items, len(answers.cells)) * answers.classes > MAX_CROWD_CELLS:
            readings.refuse(
                f"has {answers.items:,} items and {answers.classes:,} classes, which is past the limit of "
                f"{MAX_CROWD_CELLS:,} for their product. Are the answers free text?"
            )
        self.repetition_ = answers.seen_repetition()
        if self.repetition_ != answers.repetition:
            answers = replace(answers, repetition=self.repetition_)
        unlabelled = np.full_like(training.labels, MISSING)
        return Study(answers=answers, labels=unlabelled, weights=training.weights, known=self.known_counts())

    def _report(self, answers: Answers) -> Floats:
        if not len(answers.item) or not len(self._hedged.cells):
            return np.full((answers.items, answers.classes), np.nan)
        opinions, correction = self._opinions(answers), self._pool.correction
        if correction is None or self._supervised is None:
            return self._likelihoods(answers, opinions.pooled)
        corrected = correction.probabilities(opinions, self._cells_of(answers).parts(correction))
        by_tables = self._posterior(answers, self._supervised, self.prevalence_)
        return self._likelihoods(answers, self._pool.answer(opinions, corrected, by_tables))

    def _likelihoods(self, answers: Answers, posterior: Floats) -> Floats:
        return np.where(answers.totals[:, None] > 0, posterior / self.prevalence_, np.nan)

    def _opinions(self, answers: Answers) -> Opinions:
        agreed = self._posterior(answers, self._hedged, self._hedged_prior)
        return self._pool.opinions(agreed, vote_shares(answers.votes, SPARE_VOTE))

    def _posterior(self, answers: Answers, panel: Panel, prior: Floats) -> Floats:
        """Return the Dawid-Skene posterior, tempered for the correlation of errors."""
        rater, answer = np.divmod(answers.cells, answers.classes)
        logs = np.log(panel.likelihoods(np.where(rater < len(self.raters_), rater, -1), answer))
        exponent = effective_share(answers.totals, self.correlation_)[:, None]
        return normalised((np.log(prior) + answers.by_cell @ logs) * exponent)

    def _cells_of(self, answers: Answers) -> Cells:
        """Map the answers to the cells of `fit`. Any other answer, such as a new rater's, enters only the pool."""
        at = np.searchsorted(self._cells, answers.cells).clip(max=len(self._cells) - 1)
        known = self._cells[at] == answers.cells
        moved = csr_array((1.0 * known, (np.arange(len(at)), at)), (len(at), len(self._cells)))
        rater, answer = np.divmod(self._cells, answers.classes)
        return Cells(values=answers.by_cell @ moved, source=rater, named=answer, sources=len(self.raters_))
