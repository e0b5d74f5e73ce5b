"""What a fusion stores of its training rows: counts over all of them, and the validation sample.

The validation sample is a bounded sample of the rows, with the sources' out-of-fold reports.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Final, Self

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import stored
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.tables import TablePrior
from consilience.models.trust.reports import Report, States

#: The validation sample has about this many (row, source, class) cells, which limits the time to learn trust.
KEPT_CELLS: Final = 1_500_000
#: The lower and upper bounds on its number of rows.
KEPT_ROWS: Final = 500, 10_000


@stored(
    class_counts="classes",
    rows_seen="sources",
    reports="sources",
    labels="rows <classes",
    **dict.fromkeys(("folds", "weights", "stands_for"), "rows"),
)
@dataclass(frozen=True, kw_only=True)
class TrainingRows:
    """The counts and the validation sample, which are enough to learn trust again.

    Attributes
    ----------
    counts : mapping from the position of each discrete source to its (classes, states) counts
    rows_seen : (sources,) integer array
        The number of rows in which each source reported.
    reports : for each source, its held-out reports on the sample
    labels, folds : (rows,) integer arrays
        A row with no label has -1.
    weights, stands_for : (rows,) arrays
        What each row added to the counts, and the total weight of the training rows that it represents.
    digests : tuple
        Hashes of the first and the latest batch that were counted, so that they can be recognised.
    numbers : mapping from the position of a numeric source to its (rows, fields) readings
        A fitted fusion stores them only if a term reads them.
    """

    class_counts: Floats
    counts: dict[int, Floats]
    rows_seen: Integers
    reports: tuple[Report, ...]
    labels: Integers
    folds: Integers
    weights: Floats
    stands_for: Floats
    digests: tuple[bytes, ...]
    numbers: dict[int, Floats] = field(default_factory=dict)

    def take(self, rows: Array) -> Self:
        """Select some rows of the sample. The counts are unchanged."""
        kept = {name: getattr(self, name)[rows] for name in ("labels", "folds", "weights", "stands_for")}
        kept["numbers"] = {at: values[rows] for at, values in self.numbers.items()}
        return replace(self, reports=tuple(replace(one, values=one.values[rows]) for one in self.reports), **kept)

    def counted(self, source: int, rows: Array) -> Floats:
        """Return what some rows of the sample added to a source's counts."""
        states = States(self.reports[source].values[rows])
        return states.counts(self.labels[rows], self.weights[rows], self.counts[source].shape)

    def with_counts(self, more: Mapping[int, Floats]) -> Self:
        return replace(self, counts={at: counts + more.get(at, 0) for at, counts in self.counts.items()})

    def split(self, count: int) -> tuple[Self, Self]:
        """Split off the last `count` rows of the sample, together with what they added to the counts."""
        last = np.arange(len(self.labels)) >= len(self.labels) - count
        counts = {at: self.counted(at, last) for at in self.counts}
        class_counts = np.bincount(self.labels[last], self.weights[last], len(self.class_counts)).astype(float)
        seen = np.array([np.count_nonzero(report.present[last]) for report in self.reports])
        earlier = replace(
            self.take(~last),
            counts={at: np.maximum(total - counts[at], 0) for at, total in self.counts.items()},
            class_counts=np.maximum(self.class_counts - class_counts, 0),
            rows_seen=self.rows_seen - seen,
        )
        return earlier, replace(self.take(last), counts=counts, class_counts=class_counts, rows_seen=seen, digests=())

    def without(self, fold: int) -> Self:
        """Remove one fold from the sample and from the sources' counts."""
        counts = {at: np.maximum(total - self.counted(at, self.folds == fold), 0) for at, total in self.counts.items()}
        return replace(self.take(self.folds != fold), counts=counts)

    def bounded(self, seed: int) -> Self:
        """Thin the sample by priority sampling (Duffield et al. 2007), which keeps weighted sums unbiased."""
        limit = most_kept(len(self.reports), len(self.class_counts))
        stands_for = self.stands_for
        # Labelled rows are kept first, because only they inform the exponents. Rare classes are oversampled, so that
        # they do not vanish.
        boost = np.where(self.labels >= 0, (self.class_counts[self.labels] + 1) ** -0.5, 1)
        priority = boost * stands_for / (1 - np.random.default_rng(seed).random(len(stands_for)))
        order = np.lexsort((-priority, self.labels < 0))
        order = order[stands_for[order] > 0]
        if len(order) > limit:
            thinned = (self.labels < 0) == (self.labels[order[limit]] < 0)
            stands_for = np.where(thinned, np.maximum(stands_for, priority[order[limit]] / boost), stands_for)
        return replace(self, stands_for=stands_for).take(np.sort(order[:limit]))

    def faded(self, keep: float) -> Self:
        """Scale the weight of all rows by `keep`."""
        scaled = {name: getattr(self, name) * keep for name in ("class_counts", "weights", "stands_for")}
        return replace(self, counts={source: counts * keep for source, counts in self.counts.items()}, **scaled)

    def forgetting(self, stale: Booleans, classes: Booleans) -> Self:
        """Forget the `stale` sources' reports in the rows of some `classes`. The other sources keep those rows.

        The stale counts of each such class are scaled down to the weight of one row.
        """
        rows = (self.labels < 0) | classes[self.labels]
        counts = dict(self.counts)
        reports = list(self.reports)
        for source in np.flatnonzero(stale).tolist():
            reports[source] = reports[source].without(rows)
            if source in counts:
                totals = np.maximum(counts[source].sum(axis=1, keepdims=True), 1)
                counts[source] = counts[source] * np.where(classes[:, None], 1 / totals, 1)
        forgotten = replace(self, counts=counts, reports=tuple(reports))
        return forgotten.take(np.any([report.present for report in reports], axis=0))

    def __add__(self, new: "TrainingRows") -> "TrainingRows":
        pairs = zip(self.reports, new.reports, strict=True)
        by_row = ("labels", "folds", "weights", "stands_for")
        numbers = {
            at: np.vstack(
                [own.numbers.get(at, np.full((len(own.labels), like.shape[1]), np.nan)) for own in (self, new)]
            )
            for at, like in (self.numbers | new.numbers).items()
        }
        return TrainingRows(
            numbers=numbers,
            class_counts=self.class_counts + new.class_counts,
            counts={source: counts + new.counts[source] for source, counts in self.counts.items()},
            rows_seen=self.rows_seen + new.rows_seen,
            reports=tuple(replace(old, values=np.concatenate([old.values, more.values])) for old, more in pairs),
            digests=self.digests[:1] + (new.digests or self.digests[1:]),
            **{name: np.append(getattr(self, name), getattr(new, name)) for name in by_row},
        )


def with_numbers(rows: TrainingRows, sources: Mapping[str, Source], readings: Mapping[str, Readings]) -> TrainingRows:
    """Add the readings of the numeric sources to rows that have just been counted."""
    found = {
        at: source.numbers(readings[name])
        for at, (name, source) in enumerate(sources.items())
        if name in readings and source.follows_report("numbers") and not source.recognises
    }
    return replace(rows, numbers={at: values for at, values in found.items() if values is not None})


def most_kept(sources: int, classes: int) -> int:
    """Return the largest size of the validation sample."""
    return int(np.clip(KEPT_CELLS // (sources * classes), *KEPT_ROWS))


def count_rows(reports: Sequence[Report], priors: dict[int, TablePrior], training: Training) -> TrainingRows:
    """Store all the rows' reports, and count the rows that have a label."""
    labels, weights = training.labels, training.weights
    classes = len(training.classes)
    states = {source: States(reports[source].values) for source in priors}
    counts = {at: states[at].counts(labels, weights, (classes, len(prior.votes))) for at, prior in priors.items()}
    folds = np.zeros(len(labels), dtype=np.intp)
    folds[weights > 0] = training.fold_numbers(np.flatnonzero(weights > 0))
    reported = [report.present for report in reports]
    for source, prior in priors.items():
        if prior.silent:
            reported[source] &= reports[source].values < len(prior.votes) - 1
    return TrainingRows(
        class_counts=np.bincount(labels[labels >= 0], weights[labels >= 0], classes).astype(float),
        counts=counts,
        rows_seen=np.array([np.count_nonzero(present & (weights > 0)) for present in reported]),
        reports=tuple(reports),
        labels=labels,
        folds=folds,
        weights=weights,
        stands_for=weights,
        digests=(sha256(np.array([labels, *(one.values for one in states.values())], np.int32).data).digest(),),
    )
