"""A source that holds the answers of many raters, each of whom saw some of the items."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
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

# Learning holds a few arrays with a number for each class and item, or each class and distinct (rater, answer).
MAX_CROWD_CELLS = 100_000_000
_NO_CLASS = "has the answers {values} in {rows}, which are no class. Those answers are left out."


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
    taught="_taught",
    cells="_cells",
)
class Crowd(Source):
    """Answers in the long form: a table with the columns `item`, `rater` and `answer`.

    Each item is a row of the fusion, and labels or other sources align with it by index. A plain array is taken only
    if the items first appear in sorted order. A rater may answer an item more than once.
    One who was not there in `fit` is trusted like a typical rater. With T_r the table of rater r, and
    rho the correlation of the raters' errors, an item with n answers a_r has

        a = normalise((prevalence * prod_r T_r[:, a_r]) ** (1 / (1 + rho * (n - 1))))

    That is pooled with the shares of the votes and corrected by any labels, just as for columns of votes.

    Parameters
    ----------
    pseudo_count : mapping from a rater to a table, optional
        Counts known from elsewhere, with a row for each true class and a column for each answer.

    Attributes
    ----------
    raters_ : array
    answers_ : array
        How many answers each rater gave.
    most_raters_ : int
        On any one item.
    prevalence_ : array
    correlation_ : float
        rho, from 0 for raters who err independently to 1 for raters who always err together.
    repetition_ : float
        The same for one rater's repeated answers to an item.
    chosen_ : bool
        Whether the labelled items differ from the others by more than a random sample would.
    """

    threadsafe = worded = needs_others = True
    _pool = Pool(weight=1.0)
    #: With labels: the tables that they taught, and the cells of the pool's correction.
    _taught: Panel | None = None
    _cells: Any = None

    def __init__(self, *, pseudo_count: Any = None) -> None:
        self.pseudo_count = pseudo_count

    def fit(self, readings: Readings, training: Training) -> Self:
        self.fit_report(readings, training)
        return self

    def fit_report(
        self, readings: Readings, training: Training, others: Others | None = None, start: Floats | None = None
    ) -> Floats:
        """Fit, with whatever `others` say of the same rows. A labelled row's report is made without its own fold."""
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
        self._taught = self._cells = None
        if training.labelled.any() and len(answers.item):
            return self._learn_from_labels(replace(study, labels=training.labels), found.beliefs, training)
        self.panel_ = study.panel(found.beliefs * weights)
        self.prevalence_ = prevalence_of(training.weights @ found.beliefs)
        return self._report(answers)

    def _learn_from_labels(self, study: Study, agreed: Floats, training: Training) -> Floats:
        """Correct the pool, count the raters' tables against the corrected beliefs, and report out of fold."""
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
        self._taught = study.panel(counted)
        by_tables = self._posterior(answers, self._taught, self.prevalence_)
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
        return self._pool.propensity is not None

    def report(self, readings: Readings) -> Floats:
        return self._report(self.answers_in(readings))

    def answers_in(self, readings: Readings) -> Answers:
        """Number the answers as they were in `fit`. New raters come after the `raters_`."""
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

    def posterior_reports(self, readings: Readings, report: Array, posterior: Any) -> Iterator[Array]:
        """Its reports move as its raters' tables do round their mean."""
        if "confusion" not in posterior:
            yield from super().posterior_reports(readings, report, posterior)
            return
        own = posterior["confusion"].isel(rater=posterior["rater_source"] == readings.name)
        tables = np.concatenate(own.transpose("chain", "draw", ...).to_numpy())
        answers = self.answers_in(replace(readings, ledger=Ledger("Source", None)))
        rater, answer = np.divmod(answers.cells, answers.classes)
        exponent = effective_share(answers.heard, self.correlation_)[:, None]
        for ratios in tables / tables.mean(axis=0):
            logs = (
                np.nan_to_num(np.log(ratios[rater.clip(max=len(ratios) - 1), :, answer]))
                * (rater < len(ratios))[:, None]
            )
            yield report * np.exp(answers.by_cell @ logs * exponent)

    @classmethod
    def claims(cls, readings: Readings) -> bool:
        return holds_answers(readings)

    def votes(self, readings: Readings) -> list[Readings]:
        """A crowd counts as two voters, so that whatever it says is shared."""
        return 2 * [all_answers(readings)]

    def obstacle(self, use: Literal["export", "time"]) -> str:
        reason = "whose answers are no fixed columns" if use == "export" else "which has no time"
        return f"a Crowd, {reason}. Give each rater a column of votes."

    def extended(self, readings: Readings) -> Self:
        readings.refuse("is a Crowd, whose raters are learned from all their answers at once. Call fit with them all.")

    @property
    def reports_held_out(self) -> bool:
        return True

    def known_values(self) -> list[Any]:
        """Return the answers that it knows: the classes, and any abstentions."""
        return [*self._classes.tolist(), *self._abstentions]

    def known_table(self, classes: Array) -> None:
        """A crowd has no states. What is known of its raters is in `known_counts`."""

    def known_counts(self) -> dict[int, Floats]:
        """Return the (classes, answers) counts that were given, by the rater's position."""
        classes = self._classes.tolist()
        known = {}
        for rater, table in (self.pseudo_count or {}).items():
            counts = read_known(table, classes, classes, f"rater {show(rater)}")
            require_known(counts.columns, classes, noun="class", where=f"The pseudo_count of rater {show(rater)}")
            known[self.raters_.tolist().index(rater)] = counts.reindex(columns=classes, fill_value=0.0).to_numpy()
        return known

    def _study(self, readings: Readings, training: Training) -> Study:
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
        if correction is None or self._taught is None:
            return self._likelihoods(answers, opinions.pooled)
        corrected = correction.probabilities(opinions, self._cells_of(answers).parts(correction))
        by_tables = self._posterior(answers, self._taught, self.prevalence_)
        return self._likelihoods(answers, self._pool.answer(opinions, corrected, by_tables))

    def _likelihoods(self, answers: Answers, posterior: Floats) -> Floats:
        return np.where(answers.heard[:, None] > 0, posterior / self.prevalence_, np.nan)

    def _opinions(self, answers: Answers) -> Opinions:
        agreed = self._posterior(answers, self._hedged, self._hedged_prior)
        return self._pool.opinions(agreed, vote_shares(answers.votes, SPARE_VOTE))

    def _posterior(self, answers: Answers, panel: Panel, prior: Floats) -> Floats:
        rater, answer = np.divmod(answers.cells, answers.classes)
        logs = np.log(panel.likelihoods(np.where(rater < len(self.raters_), rater, -1), answer))
        exponent = effective_share(answers.heard, self.correlation_)[:, None]
        return normalised((np.log(prior) + answers.by_cell @ logs) * exponent)

    def _cells_of(self, answers: Answers) -> Cells:
        """Put the answers in the cells of `fit`. Any other answer, such as a new rater's, counts only in the pool."""
        at = np.searchsorted(self._cells, answers.cells).clip(max=len(self._cells) - 1)
        known = self._cells[at] == answers.cells
        moved = csr_array((1.0 * known, (np.arange(len(at)), at)), (len(at), len(self._cells)))
        rater, answer = np.divmod(self._cells, answers.classes)
        return Cells(values=answers.by_cell @ moved, source=rater, named=answer, sources=len(self.raters_))
