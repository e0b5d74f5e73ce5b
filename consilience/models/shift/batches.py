"""Compare a batch of new rows with the training rows: for `adapt`, for `to_label`, and for the warning in `predict`."""

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Final

import numpy as np

from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Array, Integers
from consilience.core.readings import Ledger
from consilience.core.wording import listing, show
from consilience.models.constants import NOTABLE_SHARE
from consilience.models.learning.rows import most_kept
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import held_out_reports
from consilience.models.model import FittedModel
from consilience.models.shift.adaptation import View, rows_of, unadapted
from consilience.models.shift.cotraining import representatives
from consilience.models.shift.detection import MOST_ROWS, Baseline, Finding, posterior_of, sample
from consilience.models.trust.reports import Reports

#: Prediction compares any batch of at least this many rows with the training rows.
LONG_BATCH: Final = 1000
#: That comparison uses a sample of this many rows.
WATCHED_ROWS: Final = 250
#: `to_label` chooses among at most this many rows, or ten for each requested label if that is more.
MOST_CANDIDATES: Final = 5000
#: It clusters the rows by their standardised reports and their posterior. This is the weight of the posterior.
GUESS_WEIGHT: Final = 0.7

#: How the warning begins, and how it ends.
UNLIKE = "These rows are unlike those of training"
ADVICE = "The answers may be overconfident. Use the fusion that adapt(X) returns."


class ShiftWarning(UserWarning):
    """A batch differs enough from the training rows that `adapt` would change its answers."""


def view_of(model: FittedModel, state: TrainingState, batch: Batch, labels: Integers, most: int = MOST_ROWS) -> View:
    """Return the sources' reports on a sample of the rows, together with a sample of the labelled rows."""
    labelled = np.flatnonzero(labels >= 0)
    rows = np.union1d(labelled[sample(len(labelled), most)], sample(batch.rows, most))
    part = batch if len(rows) == batch.rows else batch.take(rows)
    counted = rows_of(held_out_reports(model.sources, part), labels[rows], model, state)
    return View(model, state, replace(counted, numbers=model.numbers(part, slice(0, part.rows))))


def rows_to_label(model: FittedModel, state: TrainingState, batch: Batch, count: int) -> Integers:
    """Implement `Fusion.to_label`."""
    if problem := _crowd_obstacle(model):
        raise ValueError(problem)
    most = max(MOST_CANDIDATES, 10 * count)
    view = view_of(*unadapted(model, state), batch, np.full(batch.rows, MISSING), most)
    has_report = view.reports.present.any(axis=0)
    if not has_report.any():
        return np.empty(0, dtype=np.intp)
    posterior = view.soft_labels() if view.finding.shift == "sources" and view.is_worth_cotraining() else view.posterior
    spread = np.sqrt(view.features.var(axis=0).sum()) or 1
    described = np.hstack([view.features / spread, GUESS_WEIGHT * posterior])
    return sample(batch.rows, most)[has_report][representatives(described[has_report], count)]


class Watch:
    """Compares batches with a fusion's training rows, whose statistics it computes once, on first use."""

    def __init__(self, model: FittedModel, state: TrainingState) -> None:
        self._model, self._state = model, state

    @cached_property
    def baseline(self) -> Baseline:
        return Baseline.of(self._model, self._state)

    def remarks(self, batch: Batch, fewest: int = LONG_BATCH, finding: Finding | None = None) -> list[ShiftWarning]:
        """Return a warning if the batch has at least `fewest` rows and `adapt` would change its answers.

        A caller that has the `finding` of `changes` can pass it, so that the sources need not report again.
        """
        model, state = self._model, self._state
        if batch.rows < fewest or not state.settings.calibrate or not len(state.rows.labels) or obstacle(model):
            return []
        if finding is None:
            _, finding = self._examine(_quiet(batch), WATCHED_ROWS)
        # `adapt` has already warned of any drifted sources that it did not relearn.
        known = state.adaptation.moved if state.adaptation and not state.adaptation.origin else ()
        if moved := [name for name in compress(model.sources, finding.moved) if name not in known]:
            return [ShiftWarning(f"{UNLIKE}: the reports of {listing(moved)} have drifted. {ADVICE}")]
        if finding.shift == "classes" and finding.changed_decisions > NOTABLE_SHARE:
            return [ShiftWarning(f"{UNLIKE}: they have a different class distribution. {ADVICE}")]
        return []

    def changes(self, batch: Batch) -> tuple[dict[str, Array], Finding]:
        """Return the per-source variables that `summary(X)` adds, and the finding."""
        if not batch.rows or not len(self._state.rows.labels):
            raise ValueError("To look for changes, both X and the rows given to fit must hold at least one row.")
        model = self._model
        reports, finding = self._examine(batch, most_kept(len(model.sources), len(model.classes)))
        return self.baseline.new_faults(reports, finding.mix) | {"moved": finding.moved}, finding

    def _examine(self, batch: Batch, most: int) -> tuple[Reports, Finding]:
        """Return the reports on a sample of at most `most` rows, and how they differ from training."""
        model, part = self._model, batch.take(sample(batch.rows, most))
        part.ledger.quiet = batch.ledger.quiet
        reports = model.reports(part)
        finding = self.baseline.examine(reports, posterior_of(model, reports))
        if finding.shift == "sources" and not _crowd_obstacle(model):
            # A classifier is overconfident on its own training rows, which looks like drift. Held-out reports do not.
            view = view_of(model, self._state, _quiet(part), np.full(part.rows, MISSING))
            return view.reports, self.baseline.examine(view.reports, view.posterior)
        return reports, finding


def obstacle(model: FittedModel) -> str | None:
    """Say why a model cannot be adapted, if it cannot."""
    if model.declared is not None:
        return "The class has parents, whose tables determine its prior, so this fusion cannot adapt. Use partial_fit."
    return _crowd_obstacle(model)


def _crowd_obstacle(model: FittedModel) -> str | None:
    """Say which source cannot give held-out reports on a new batch, if there is one."""
    for name, source in model.sources.items():
        if source.needs_others:
            return f"Source {show(name)} is a Crowd, whose raters are learned from all their answers at once. Call fit."
    return None


def _quiet(batch: Batch) -> Batch:
    return replace(batch, ledger=Ledger("Source", batch.ledger.index, quiet=True), reports={})
