"""Collect the sources' reports on recordings, and estimate each source's health by filtering or smoothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import NamedTuple, Self

import numpy as np

from consilience.core import chunks
from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.core.records import stored
from consilience.models.model import FittedModel
from consilience.models.time import step, sweeps
from consilience.models.time.chain import Chain
from consilience.models.time.fingerprints import fingerprints
from consilience.models.trust.reports import Likelihoods, Report, Reports, States


@stored(belief="1 classes", health="1 classes sources 3", evidence="1 sources classes", run="sources", marks="sources")
@dataclass(kw_only=True)
class StreamState:
    """The filter's state in one recording: a `step.State`, with the marks of the last readings and the last time."""

    belief: Floats
    health: Floats
    evidence: Floats
    run: Integers
    marks: Integers
    time: float = np.nan

    @classmethod
    def blank(cls, chain: Chain) -> Self:
        first = step.first_state(chain)
        zeros = np.zeros(len(chain.response), dtype=np.int64)
        return cls(belief=first.belief, health=first.health, evidence=first.evidence, run=zeros - 1, marks=zeros)


class Observed(NamedTuple):
    """The sources' reports on some rows.

    `present`, `kinds` (see `step.kind_of`) and `marks` (see `fingerprints`) are (rows, sources). `evidence` has the
    (classifiers, rows, classes) likelihood ratios of each classifier as the only source.
    """

    reports: Sequence[Report]
    present: Booleans
    kinds: Integers
    marks: Integers
    evidence: Floats


class Links(NamedTuple):
    """For each row, whether it begins a recording, and the (rows, 1) links of class and health to the row before.

    The `label` link of a duplicate record is NaN, and the sweeps skip it. `new` marks the (rows, sources) readings of
    all other records.
    """

    begins: Booleans
    new: Booleans
    label: Floats
    health: Floats


class Monitor:
    """The health filter of a model's sources."""

    def __init__(self, model: FittedModel, chain: Chain) -> None:
        self.model = model
        self.chain = chain
        trust = model.trust
        self._classifiers = np.flatnonzero(trust.is_classifier)
        self._calibration = trust.take(self._classifiers)
        self._width = len(model.sources) * len(model.classes)
        self._chunk_rows = max(chunks.CHUNK_VALUES // (4 * self._width), 1)
        # A lookup table of each state's evidence. Its rows are those of `chain.repeats`, and a last flat one for a
        # missing report.
        self._evidence = np.ones((len(chain.repeats) + 1, len(model.classes)))
        for source, (table, first) in enumerate(zip(model.parameters.tables, chain.repeat_rows, strict=True)):
            if table is not None:
                each = Reports.of([States(np.arange(len(table)))], [table], trust.class_shares)
                evidence = step.evidence_alone(trust.take([source]), each.probabilities, each.present)
                self._evidence[first : first + len(table)] = evidence[0]

    def observe(self, batch: Batch) -> Observed:
        model = self.model
        shape = (batch.rows, len(self.model.sources))
        kinds, marks = np.empty(shape, np.int32), np.zeros(shape, np.int64)
        likelihoods, evidence = np.empty((2, len(self._classifiers), batch.rows, len(model.classes)))
        scored = dict(zip(self._classifiers.tolist(), likelihoods, strict=True))

        def work(rows: slice) -> None:
            for at, (name, source) in enumerate(model.sources.items()):
                report = model.report(at, name, batch, rows)
                if at in scored:
                    scored[at][rows] = report.values
                    kinds[rows, at] = report.values.argmax(axis=1)
                else:
                    kinds[rows, at] = report.values
                if name in batch.columns:
                    marks[rows, at] = fingerprints(source, report, batch, name, rows)
            if scored:
                evidence[:, rows] = self._calibrated(likelihoods[:, rows])
                missing = np.isnan(likelihoods[:, rows, 0])
                kinds[rows, self._classifiers] = np.where(missing.T, MISSING, kinds[rows, self._classifiers])

        chunks.for_chunks(work, batch.rows, 4 * self._width, threaded=batch.rows > 1 and model.is_threadsafe(batch))
        reports = [Likelihoods(scored[at]) if at in scored else States(codes) for at, codes in enumerate(kinds.T)]
        return Observed(reports, kinds >= 0, kinds, marks, evidence)

    def links(self, observed: Observed, steps: Floats, stretches: Sequence[tuple[slice, StreamState]]) -> Links:
        """Return the rows' links. A duplicate record has the time stamp and the readings of the one before."""
        links = Links(np.isinf(steps), observed.present, *step.links(self.chain, steps[:, None]))
        if steps.all():
            return links
        duplicate = (steps == 0) & observed.present.any(axis=1)
        for rows, state in stretches:
            before = state.marks.copy(), state.run.copy()
            runs = sweeps.count_runs(observed.marks[rows], observed.present[rows], links.begins[rows], *before)
            duplicate[rows] &= runs.all(axis=1)
        links.label[duplicate] = np.nan
        return links._replace(new=observed.present & ~duplicate[:, None])

    def filtered(self, observed: Observed, links: Links, rows: slice, state: StreamState, health: Floats) -> None:
        """Filter some `rows` into `health`, starting from the `state` and updating it in place."""
        for part in self._chunks(rows):
            runs = sweeps.count_runs(observed.marks[part], links.new[part], links.begins[part], state.marks, state.run)
            inputs = self._filter_inputs(observed, links, part, runs, state.evidence)
            sweeps.filter_health(self.chain, self.model.trust.class_shares, inputs, state.health, health[part, None])
            state.evidence = inputs.evidence[-1].copy()

    def smoothed(self, observed: Observed, links: Links) -> Floats:
        """Return the (rows, sources, 3) health given whole recordings. The two passes run in parallel."""
        blank = StreamState.blank(self.chain)
        shares = self.model.trust.class_shares
        runs = sweeps.count_runs(observed.marks, links.new, links.begins, blank.marks, blank.run)
        parts = list(self._chunks(slice(0, len(runs))))
        health = np.empty((*runs.shape, 3))
        swept_once = set[int]()
        lock = Lock()

        def sweep(directions: slice) -> None:
            backwards = bool(directions.start)
            chain = self.chain.backwards() if backwards else self.chain
            joint = blank.health.copy()
            for part in reversed(parts) if backwards else parts:
                last_row = slice(part.start - 1, part.start)
                before = self._evidence_alone(observed, last_row) if part.start else blank.evidence
                inputs = self._filter_inputs(observed, links, part, runs[part], before)
                found = np.empty_like(health[part])
                sweeps.filter_health(chain, shares, inputs, joint, found[:, None], backwards=backwards)
                with lock:
                    is_second = part.start in swept_once
                    health[part] = sweeps.smooth_health(self.chain, health[part], found) if is_second else found
                    swept_once.add(part.start)

        chunks.for_chunks(sweep, 2, chunks.CHUNK_VALUES, threaded=len(parts) > 1)
        return health

    def _chunks(self, rows: slice) -> Iterator[slice]:
        for start in range(rows.start, rows.stop, self._chunk_rows):
            yield slice(start, min(start + self._chunk_rows, rows.stop))

    def _calibrated(self, likelihoods: Floats) -> Floats:
        """Return the classifiers' evidence. Their rows are stacked, so that one call serves them all."""
        stacked = Likelihoods(likelihoods.reshape(-1, likelihoods.shape[2]))
        reports = Reports.of([stacked], [None], self.model.trust.class_shares)
        present = reports.present.reshape(likelihoods.shape[:2])
        return np.asarray(
            step.evidence_alone(self._calibration, reports.probabilities.reshape(likelihoods.shape), present)
        )

    def _filter_inputs(
        self, observed: Observed, links: Links, rows: slice, runs: Integers, before: Floats
    ) -> sweeps.HealthEvidence:
        evidence = np.concatenate([before, self._evidence_alone(observed, rows)])
        kinds = np.maximum(observed.kinds[rows, None], 0)
        return sweeps.HealthEvidence(evidence[:, None], kinds, runs[:, None], links.label[rows], links.health[rows])

    def _evidence_alone(self, observed: Observed, rows: slice) -> Floats:
        entries = np.where(observed.present[rows], observed.kinds[rows] + self.chain.repeat_rows, -1)
        evidence = self._evidence.take(entries, axis=0)
        if len(self._classifiers):
            evidence[:, self._classifiers] = observed.evidence[:, rows].swapaxes(0, 1)
        return evidence
