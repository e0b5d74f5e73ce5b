"""What a fusion keeps of its training rows: counts over all of them, and the reports of a bounded sample."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from consilience.core.numerics import Array, Floats, Integers

# The sample has as many rows as give about this many (row, source, class) cells, within these bounds.
SAMPLE_CELLS = 1_500_000
SAMPLE_ROWS = 500, 10_000


@dataclass(frozen=True)
class Memory:
    """Enough of the training rows to learn trust again.

    Attributes
    ----------
    class_counts : (classes,) array
    counts : for each source, its (classes, states) counts, or None if it reports likelihoods
    rows_seen : (sources,) integer array
    reports : for each source, its held-out reports on the sample
    labels, folds : (sample,) integer arrays
        A row with no label has -1.
    weights : (sample,) array
        What each row added to the counts.
    shares : (sample,) array
        The weight of all the rows that it stands for.
    digests : tuple
        Fingerprints of the first and the latest batch that were counted, by which to know them again.
    """

    class_counts: Floats
    counts: tuple[Floats | None, ...]
    rows_seen: Integers
    reports: tuple[Array, ...]
    labels: Integers
    folds: Integers
    weights: Floats
    shares: Floats
    digests: tuple[bytes, ...]

    def bounded(self, seed: int) -> Self:
        """Thin the sample by priority sampling (Duffield et al. 2007), which keeps weighted sums unbiased."""
        limit = sample_size(len(self.counts), len(self.class_counts))
        # Labelled rows go first: only they can teach the exponents.
        priority = self.shares / (1 - np.random.default_rng(seed).random(len(self.shares)))
        order = np.lexsort((-priority, self.labels < 0))
        order = order[self.shares[order] > 0]
        keep, shares = np.sort(order[:limit]), self.shares
        if len(order) > limit:
            thinned = (self.labels < 0) == (self.labels[order[limit]] < 0)
            shares = np.where(thinned, np.maximum(shares, priority[order[limit]]), shares)
        rows = {name: getattr(self, name)[keep] for name in ("labels", "folds", "weights")}
        return replace(self, reports=tuple(reports[keep] for reports in self.reports), shares=shares[keep], **rows)

    def faded(self, keep: Floats) -> Self:
        """Scale the weight of each class's rows by `keep`."""
        by_row = np.where(self.labels >= 0, keep[self.labels], keep.min())
        return replace(
            self,
            class_counts=self.class_counts * keep,
            counts=tuple(None if counts is None else counts * keep[:, None] for counts in self.counts),
            weights=self.weights * by_row,
            shares=self.shares * by_row,
        )

    def __add__(self, new: "Memory") -> "Memory":
        return Memory(
            self.class_counts + new.class_counts,
            tuple(None if a is None or b is None else a + b for a, b in zip(self.counts, new.counts, strict=True)),
            self.rows_seen + new.rows_seen,
            tuple(map(np.concatenate, zip(self.reports, new.reports, strict=True))),
            np.append(self.labels, new.labels),
            np.append(self.folds, new.folds),
            np.append(self.weights, new.weights),
            np.append(self.shares, new.shares),
            self.digests[:1] + new.digests,
        )


def sample_size(sources: int, classes: int) -> int:
    return int(np.clip(SAMPLE_CELLS // (sources * classes), *SAMPLE_ROWS))
