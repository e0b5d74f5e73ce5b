"""Update a fitted fusion with new rows, allowing for selection bias and for sources that have changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Ledger, Readings
from consilience.core.wording import listing
from consilience.models.constants import AMPLE_ROWS, MOST_SHARE, NOTABLE_SHARE
from consilience.models.crowds.unlabelled import with_unlabelled_rows
from consilience.models.data.inputs import all_readings
from consilience.models.data.settings import Settings
from consilience.models.data.training import Training, shares_of
from consilience.models.learning.changes import Comparison, compare
from consilience.models.learning.refitting import refitted
from consilience.models.learning.rows import TrainingRows, count_rows, with_numbers
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import (
    SELF_SUFFICIENT_ROWS,
    after_a_change,
    extended,
    held_out_reports,
    training_of,
    with_blank_source,
    with_chosen_rows,
)
from consilience.models.model import FittedModel
from consilience.models.registry import SOURCES
from consilience.models.shift.adaptation import Adapter, Fitted, unadapted, with_more_labels, with_prior
from consilience.models.shift.batches import obstacle, view_of
from consilience.models.shift.detection import sample
from consilience.models.shift.fading import without_fading
from consilience.models.sources.base import Source
from consilience.models.sources.kinds import infer_kind, reconsidered
from consilience.models.sources.problem import Problem
from consilience.models.time.learning import carried_over, learn_chain, merged_chains
from consilience.models.time.recordings import Recordings
from consilience.models.trust.reports import Report, report_of

#: With each update, at most this many earlier rows that looked non-randomly selected are tested again.
RETESTED_ROWS: Final = 100


class Learner(NamedTuple):
    """The estimator's settings and learning steps. `fixed` means that a structure fixes the sources' states."""

    settings: Callable[[list[str], int], Settings]
    learn: Callable[[TrainingState, Mapping[str, Source]], Fitted]
    prior: Callable[[TrainingState], Floats]
    declared: Mapping[str, Source]
    fixed: bool


def problem_of(model: FittedModel, batch: Batch, training: Training) -> Problem:
    """Return the problem of an update: the model's sources, and their readings along with those of any new source."""
    readings = all_readings(batch, list(dict.fromkeys([*model.sources, *map(str, batch.columns)])))
    return Problem(batch=batch, readings=readings, sources=dict(model.sources), training=training)


def updated(
    learner: Learner,
    model: FittedModel,
    state: TrainingState,
    problem: Problem,
    recordings: Recordings | None = None,
    forget: float | str = "auto",
) -> Fitted:
    """Implement `Fusion.partial_fit`. What `adapt` learned is kept, unless there are enough labels to replace it."""
    if (adaptation := state.adaptation) is None:
        return Update(learner, model, problem, recordings).applied(state, forget)
    has_new_source = len(problem.readings) > len(model.sources)
    if adaptation.origin and not (problem.batch.rows >= SELF_SUFFICIENT_ROWS or has_new_source or recordings):
        new = count_rows(held_out_reports(model.sources, problem.batch), state.priors, problem.training)
        return with_more_labels(model, state, new, learner.learn)
    origin, origin_state = unadapted(model, state)
    later, state = Update(learner, origin, problem, recordings).applied(origin_state, forget)
    if adaptation.origin or np.array_equal(model.prior, adaptation.prior):
        return later, state
    return with_prior(later, model.prior), replace(state, adaptation=replace(adaptation, prior=later.prior))


def adapted(learner: Learner, model: FittedModel, state: TrainingState, batch: Batch, labels: Integers) -> Fitted:
    """Implement `Fusion.adapt`. `labels` has -1 for a row without a label."""
    if problem := obstacle(model):
        raise ValueError(problem)

    def update(model: FittedModel, state: TrainingState) -> Fitted:
        labelled = batch.take(np.flatnonzero(labels >= 0))
        training = training_of(model, state, labelled, pd.Series(model.classes[labels[labels >= 0]], labelled.index))
        return updated(learner, model, state, problem_of(model, labelled, training))

    return Adapter(learner.learn, update, partial(view_of, batch=batch, labels=labels)).adapted(model, state)


@dataclass
class Update:
    """One update of a `model` with the rows of a `problem`, whose `readings` may have further sources."""

    learner: Learner
    model: FittedModel
    problem: Problem
    recordings: Recordings | None = None

    def applied(self, state: TrainingState, forget: float | str) -> Fitted:
        """Return the updated model and state. `Fusion.partial_fit` describes `forget`."""
        model, problem = self.model, self.problem
        unknown = self._unknown(state)
        known = {name: readings for name, readings in problem.readings.items() if name not in unknown}
        sources, later = extended(model.sources, state.without_imputed(), known, model.classes)
        known_batch = replace(
            problem.batch, columns={n: c for n, c in problem.batch.columns.items() if n not in unknown}
        )
        reports = held_out_reports(sources, known_batch)
        old, pending = later.rows.split(later.pending)
        new = self._counted(reports, later, sources, skip=unknown)
        comparison = self._compared(replace(later, rows=old), pending + new)

        fresh = {name: self._fitted_anew(name) for name in unknown}
        if forget != 0:
            fresh |= self._refitted(sources, reports, comparison, later.rows.rows_seen, skip=unknown)
        for name, (source, report) in fresh.items():
            sources[name] = source
            at = list(sources).index(name)
            later = with_blank_source(later, at, source, model.classes)
            numbers = {other: values for other, values in later.rows.numbers.items() if other != at}
            later = replace(later, rows=replace(later.rows, numbers=numbers))
            reports[at : at + 1] = [report]
        if fresh:
            old, pending = later.rows.split(later.pending)
            new = self._counted(reports, later, sources, skip=[])
        stale = np.append(comparison.stale, np.zeros(len(sources) - len(model.sources), bool))
        stale |= [name in fresh and name not in unknown for name in sources]
        later = self._merged(later, old, pending + new, comparison, stale, forget)

        settings = self.learner.settings(list(sources), state.settings.seed)
        is_timed = model.chain is not None or self.recordings is not None
        settings = replace(settings, changed=later.settings.changed, fading=settings.fading and not is_timed)
        later = replace(later, settings=settings)
        if not fresh and self._may_wait(state, later, sources):
            return self._with_new_counts(later, sources)
        if state.imputed:
            later = with_unlabelled_rows(later, sources, model.classes)
        updated, later = self.learner.learn(later, sources)
        chain = carried_over(model, updated) if len(sources) == len(model.sources) else None
        if self.recordings:
            # The chain is learned from the new recordings only, but with the tables that all rows give.
            rows = replace(new, counts={at: np.maximum(own, new.counts[at]) for at, own in later.rows.counts.items()})
            learned = learn_chain(updated, replace(later, rows=rows), problem.batch, self.recordings)
            chain = merged_chains(chain, learned, new.class_counts.sum() / max(later.rows.class_counts.sum(), 1))
        return replace(updated, reader=model.reader, chain=chain), later

    def _counted(
        self, reports: list[Report], state: TrainingState, sources: Mapping[str, Source], skip: list[str]
    ) -> TrainingRows:
        """Count the new rows, and store their raw numbers if the covariance term may need them."""
        rows = count_rows(reports, state.priors, self.problem.training)
        if not state.settings.joint or self.model.chain or self.recordings:
            return rows
        return with_numbers(
            rows, sources, {name: own for name, own in self.problem.readings.items() if name not in skip}
        )

    def _unknown(self, state: TrainingState) -> list[str]:
        """Name the sources that are new, or that have so far reported in too few rows to be fitted on."""
        seen = dict(zip(self.model.sources, state.rows.rows_seen, strict=True))
        present = {name: readings.present().sum() for name, readings in self.problem.readings.items()}
        new = [name for name in present if name not in seen]
        if new and self.learner.fixed:
            raise ValueError(f"X has the new source {listing(new)}, which the structure lacks. Add it, and call fit.")
        if new and self.model.chain and not self.recordings:
            raise ValueError(f"X has the new source {listing(new)}. Give sequences too, so that its health is learned.")
        if self.learner.fixed:
            return []
        is_categorical = {name: source.states_ and not source.ordered for name, source in self.model.sources.items()}
        few = [name for name, rows in seen.items() if rows < (1 if is_categorical[name] else AMPLE_ROWS)]
        return [name for name in few if present[name] > 2 * seen[name]] + new

    def _fitted_anew(self, name: str) -> tuple[Source, Report]:
        """Fit a source on the new rows only, and return it with its held-out reports."""
        readings, training = self.problem.readings[name], self.problem.training
        if name in self.learner.declared:
            source = clone(self.learner.declared[name])
        else:
            source = infer_kind(readings, training.classes, SOURCES)
            source = reconsidered(source, readings, training.classes, training.labels)
        if source.needs_others:
            readings.refuse(
                f"is a {type(source).__name__}, which is learned together with the other sources. Call fit with it."
            )
        return source, report_of(source.fit_report(readings, training))

    def _compared(self, earlier: TrainingState, new: TrainingRows) -> Comparison:
        """Test the new rows for changed sources and for selection bias, if there are enough of them."""
        parameters = replace(without_fading(self.model.parameters), prior=earlier.class_shares)
        sources = len(self.model.sources)
        if len(new.labels) < AMPLE_ROWS:
            return Comparison(np.zeros(sources, bool), np.zeros(sources, bool), False, np.empty(0))
        old = earlier.held_out()
        old = old.take(np.flatnonzero((old.labels >= 0) & (earlier.rows.weights > 0)))
        # Small batches that each looked like selection bias may together show a change, so the latest are tested again.
        latest = np.flatnonzero((earlier.rows.weights == 0) & (earlier.rows.labels >= 0))[-RETESTED_ROWS:]
        rows = earlier.rows.take(latest) + new
        rows = replace(rows, stands_for=np.append(np.full(len(latest), new.stands_for.mean()), new.stands_for))
        return compare(
            parameters, old.take(sample(len(old.labels))), earlier.held_out(rows, counted=False), len(latest)
        )

    def _refitted(
        self, sources: Mapping[str, Source], reports: list[Report], found: Comparison, seen: Array, skip: list[str]
    ) -> dict[str, tuple[Source, Report]]:
        """Try to refit each source that has weakened, finds the rows out of distribution, or saw far fewer rows."""
        training = self.problem.training
        shown = np.bincount(training.labels, minlength=len(training.classes))
        if self.learner.fixed or shown.min() < 2:
            return {}
        fresh = {}
        for at, (name, source) in enumerate(sources.items()):
            readings = self.problem.readings[name]
            if name in skip or not (present := readings.present()).any():
                continue
            unfamiliar_share = _unfamiliar(self.model.sources[name], readings)[present].mean()
            if found.weaker[at] or unfamiliar_share > NOTABLE_SHARE or present.sum() > 2 * seen[at]:
                stale = found.stale[at] or unfamiliar_share > MOST_SHARE
                if better := refitted(source, reports[at], readings, training, stale=stale):
                    fresh[name] = better
        return fresh

    def _merged(
        self,
        state: TrainingState,
        old: TrainingRows,
        new: TrainingRows,
        found: Comparison,
        stale: Booleans,
        forget: float | str,
    ) -> TrainingState:
        """Merge the old and the new rows, forgetting or reweighting some as the comparison and `forget` require."""
        forgets = bool(stale.any()) if isinstance(forget, str) else forget > 0
        if forgets:
            rows = after_a_change(old, new, stale) if isinstance(forget, str) else old.faded(1.0 - forget) + new
            priors = {at: replace(prior, borrowed=None) for at, prior in state.priors.items()}
            settings = replace(state.settings, changed=state.settings.changed or bool(stale.any()))
            return replace(state, rows=rows, priors=priors, settings=settings, pending=0)
        # Without calibration the model is plain naive Bayes, which counts all rows directly.
        if found.chosen and state.settings.calibrate:
            return replace(state, rows=with_chosen_rows(old, new, found.posterior), pending=0)
        return replace(state, rows=old + new, pending=len(new.labels) * (len(new.labels) < AMPLE_ROWS))

    def _may_wait(self, state: TrainingState, later: TrainingState, sources: Mapping[str, Source]) -> bool:
        """Tell whether the update is so small that relearning the trust can wait for more rows."""
        is_small = 0 < later.pending < NOTABLE_SHARE * len(later.rows.labels)
        pairs = zip(sources.values(), self.model.sources.values(), strict=True)
        has_same_states = all(new.states_ == old.states_ for new, old in pairs)
        is_plain = not (self.learner.fixed or state.imputed or self.recordings)
        return is_small and has_same_states and is_plain and later.settings.calibrate

    def _with_new_counts(self, state: TrainingState, sources: Mapping[str, Source]) -> Fitted:
        """Update the tables and the prior, and keep the trust as it is."""
        shares = shares_of(state.rows.class_counts, shrink=True)
        tables = {self.model.leaves[at]: state.table(at) for at in state.priors}
        model = self.model.with_tables(tables | {0: self.learner.prior(replace(state, class_shares=shares))})
        return replace(model, sources=sources, chain=model.chain and model.chain.with_prior(model.prior)), state


def _unfamiliar(source: Source, readings: Readings) -> Booleans:
    """Mark the readings that are out of distribution for a source."""
    readings = replace(readings, ledger=Ledger("Source", None, quiet=True))
    if source.recognises:
        return np.less(*source.recognition(readings))
    return ~report_of(source.report(readings)).present & (source.ordered or source.needs_labels)
