"""From the reports on training rows to tables and trust, at the first fit and at every later one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from threadpoolctl import threadpool_limits

from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers
from consilience.inference.schedule import smoothed
from consilience.models.trust import tables
from consilience.models.trust.agreement import consensus, soft_counts
from consilience.models.trust.learning import USUAL_FAULT_RATE, Settings, learn
from consilience.models.trust.memory import Memory
from consilience.models.trust.model import Trust
from consilience.models.trust.sample import Replay, Sample, sample_of

Priors = Sequence[tables.TablePrior | None]

# Agreement misleads when sources share their errors. Once there are more labels than this for each class, the rows
# without one fade out.
_FEW_LABELS = 10
# New rows show a change if their loss is above the old rows' by this many standard errors, and this many nats.
_CHANGE_ERRORS, _CHANGE_NATS = 3.0, 0.1
# After a change, the old rows of a class count as this many.
_STALE_ROWS = 1.0


def remember(
    reports: Sequence[Array],
    priors: Priors,
    labels: Integers,
    weights: Floats,
    folds: Integers,
    mix: Floats,
    nu: Floats,
) -> tuple[Memory, Floats]:
    """Count some rows. Return them, and the fault rate to expect of each classifier."""
    classes, known = len(mix), labels >= 0
    shapes = [None if prior is None else (classes, len(prior.votes)) for prior in priors]
    pairs = list(zip(reports, shapes, strict=True))
    counts = [None if shape is None else tables.count(own, labels, weights, shape) for own, shape in pairs]
    class_counts = np.bincount(labels[known], weights[known], classes).astype(float)
    faults = np.full(len(reports), USUAL_FAULT_RATE)
    if not known.all():
        counted = np.where(known, weights, weights * min(1, _FEW_LABELS * classes / max(known.sum(), 1)) ** 2)
        beliefs, faults = consensus(reports, priors, labels, counted, mix, nu)
        beliefs *= (counted * ~known)[:, None]
        class_counts += beliefs.sum(axis=0)
        counts = [
            None if c is None else c + soft_counts(r, beliefs, c.shape[1]) for c, r in zip(counts, reports, strict=True)
        ]
    seen = np.array([np.count_nonzero(tables.is_present(own) & (weights > 0)) for own in reports])
    digest = sha256(np.array([labels, *(own for own in reports if own.ndim == 1)], dtype=np.int32).data).digest()
    return Memory(class_counts, tuple(counts), seen, tuple(reports), labels, folds, weights, weights, (digest,)), faults


@dataclass(frozen=True)
class Experience:
    """A memory, and all that follows from it under some settings. Each part is worked out when first needed."""

    memory: Memory
    priors: Priors
    settings: Settings
    mix: Floats
    expected_faults: Floats

    @cached_property
    def pseudo_counts(self) -> list[Floats | None]:
        pairs = zip(self.priors, self.memory.counts, strict=True)
        return [None if prior is None or counts is None else prior.pseudo_counts(counts) for prior, counts in pairs]

    def _table(self, source: int, left_out: Floats | float = 0.0) -> Floats:
        """A source's table of states. A given fault rate goes on top; a learned one is already in the counts."""
        counts, prior, pseudo_counts = self.memory.counts[source], self.priors[source], self.pseudo_counts[source]
        assert counts is not None
        assert prior is not None
        assert pseudo_counts is not None
        counts = np.maximum(counts - left_out, 0)
        # A bell follows the rows that it was fitted on, so it must not see those left out.
        pseudo_counts = prior.pseudo_counts(counts) if prior.ordered else pseudo_counts
        table = tables.frequencies(counts, pseudo_counts)
        return tables.with_faults(table, np.nan_to_num(self.settings.fault_rate[source]), self.mix)

    def _likelihoods(self, source: int, codes: Integers, left_out: Floats | float = 0.0) -> Floats:
        prior = self.priors[source]
        table = smoothed(self._table(source, left_out), prior.smoothing if prior else 0)
        return np.where(codes[:, None] >= 0, table.T[codes], np.nan)

    @cached_property
    def tables(self) -> list[Floats]:
        return [
            self._table(source) if prior else tables.with_faults(np.eye(len(self.mix)), rate, self.mix)
            for source, (prior, rate) in enumerate(zip(self.priors, self.trust.fault_rate, strict=True))
        ]

    def sample(self, memory: Memory | None = None, *, counted: bool = True) -> Sample:
        """Return the rows of a memory, by default this one. If they were `counted`, each fold is left out in turn."""
        memory = memory or self.memory
        likelihoods = list(memory.reports)
        for source, (codes, counts) in enumerate(zip(memory.reports, memory.counts, strict=True)):
            if counts is not None:
                likelihoods[source] = np.full((len(codes), len(self.mix)), np.nan)
                for fold in np.unique(memory.folds):
                    rows = (memory.folds == fold) & (codes >= 0)
                    own = tables.count(codes[rows], memory.labels[rows], memory.weights[rows], counts.shape)
                    likelihoods[source][rows] = self._likelihoods(source, codes[rows], own * counted)
        return sample_of(likelihoods, self.soft, self.mix, memory.labels, memory.shares)

    def sample_of(self, reports: Sequence[Array | None], rows: int) -> Sample:
        """Return new rows that have no labels. The reports of an absent source are None."""
        likelihoods = []
        for own, table in zip(reports, self._by_state, strict=True):
            if own is None:
                own = np.full((rows, len(self.mix)), np.nan)
            likelihoods.append(own if table is None or own.ndim == 2 else table[own])
        return sample_of(likelihoods, self.soft, self.mix, np.full(rows, MISSING), np.ones(rows))

    @cached_property
    def _by_state(self) -> list[Floats | None]:
        """For each source that has a table, the likelihoods of each state, and last those of a missing one."""
        return [
            None if prior is None else self._likelihoods(source, np.append(np.arange(len(prior.votes)), MISSING))
            for source, prior in enumerate(self.priors)
        ]

    @property
    def soft(self) -> Booleans:
        return np.array([prior is None for prior in self.priors])

    def _rows(self, source: int) -> float:
        counts = self.memory.counts[source]
        return 0.0 if counts is None else float(counts.sum())

    def _learn(self, sample: Sample) -> Trust:
        faults = self.expected_faults.copy()
        for source in np.flatnonzero(~sample.soft).tolist():
            table = self._table(source)
            faults[source] = tables.fault_share(
                table, self.mix, tables.unlikely_cells(table, self.mix, self._rows(source))
            )
        # The matrices are small, and BLAS threads would spend longer waiting for each other than working.
        with threadpool_limits(1, "blas"):
            return learn(sample, self.settings, faults)

    @cached_property
    def trust(self) -> Trust:
        return self._learn(self.sample())

    @cached_property
    def cross_fitted(self) -> dict[int, Trust]:
        """For each fold with labels, the trust that the other folds teach."""
        sample, folds = self.sample(), self.memory.folds
        return {fold: self._learn(sample.take(folds != fold)) for fold in np.unique(folds[sample.labels >= 0])}

    def still_valid(self, new: Memory) -> Floats:
        """Return how much of each class's old weight to keep: all, unless the fusion does clearly worse on new rows."""
        keep = np.ones(len(self.mix))
        old, fresh = (s.take(s.labels >= 0) for s in (self.sample(), self.sample(new, counted=False)))
        if len(fresh.labels) < 2 or len(old.labels) < 2:
            return keep
        before, after = (self._losses(sample) for sample in (old, fresh))
        # Comparing within each class keeps a batch of hard classes from passing for a change.
        totals = np.bincount(old.labels, old.weights, len(keep))
        usual = np.bincount(old.labels, old.weights * before, len(keep)) / np.where(totals > 0, totals, 1)
        excess = (after - usual[fresh.labels])[totals[fresh.labels] > 0]
        if len(excess) > 1:
            error = np.sqrt(max(excess.var(), before.var()) / len(excess) + before.var() / len(before))
            if excess.mean() > max(_CHANGE_ERRORS * error, _CHANGE_NATS):
                # A class that the new rows do not show has nothing to replace its old ones.
                changed = (new.class_counts > 0) & (self.memory.class_counts > 0)
                keep[changed] = np.minimum(_STALE_ROWS * fresh.weights.mean() / self.memory.class_counts[changed], 1)
        return keep

    def _losses(self, sample: Sample) -> Floats:
        log_posterior = Replay(sample, self.trust).log_posterior(sample.present, self.mix)
        return -log_posterior[np.arange(len(sample.labels)), sample.labels]
