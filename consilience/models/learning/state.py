"""The training state: what `partial_fit` and the analyses need in addition to the fitted model."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from consilience.core.numerics import Floats
from consilience.core.records import are_positions, stored
from consilience.inference.schedule import smoothed
from consilience.models.data.settings import Settings
from consilience.models.learning.rows import TrainingRows
from consilience.models.sources import tables
from consilience.models.trust.reports import Likelihoods, Reports


def _counts_fit_priors(state: "TrainingState") -> bool:
    shapes = {at: (len(state.class_shares), len(prior.votes)) for at, prior in state.priors.items()}
    in_range = (are_positions(state.rows.reports[at].values, states) for at, (_, states) in shapes.items())
    scored = {at: report.values.shape[1] for at, report in enumerate(state.rows.reports) if at not in shapes}
    if any(width != len(state.projections.get(at, state.class_shares)) for at, width in scored.items()):
        return False
    return shapes == {at: counts.shape for at, counts in state.rows.counts.items()} and all(in_range)


@stored(class_counts="classes", class_shares="classes", nu="sources")
@dataclass(frozen=True, kw_only=True)
class Imputed:
    """What the unlabelled rows added to a state, recorded so that it can be subtracted and estimated again.

    Attributes
    ----------
    counts, class_counts
        Expected counts. Those of `TrainingRows` include `class_counts` in full, and the fraction `share` of `counts`.
    class_shares : (classes,) array
        The class distribution under which the sources were fitted.
    nu : (sources,) array
        The exponents that the classifiers' agreement suggests.
    caution : float
        The factor that scales the strength of the raters' shared prior.
    chosen : bool
        Whether the labelled rows differ from the others by more than a random sample would.
    pool : a term, or None
        Only the package `crowds` reads it.
    """

    counts: dict[int, Floats]
    class_counts: Floats
    class_shares: Floats
    nu: Floats
    share: float = 1.0
    caution: float = 1.0
    chosen: bool = False
    pool: Any = None


@stored("TrainingState", _counts_fit_priors, class_shares="classes", expected_faults="sources")
@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The training rows, with the priors and the settings from which a model is learned.

    `priors` maps the position of each discrete source to the prior of its table. `expected_faults` has the fault rates
    from which learning starts.
    """

    rows: TrainingRows
    priors: dict[int, tables.TablePrior]
    settings: Settings
    class_shares: Floats
    expected_faults: Floats
    #: The (states, classes) table of each classifier that reports on a node other than the class.
    projections: dict[int, Floats] = field(default_factory=dict)
    imputed: Imputed | None = None
    #: The number of rows at the end of the sample that came in updates too small to be tested for a change.
    pending: int = 0
    #: What `adapt` found, if it made this state. Only the package `shift` reads it.
    adaptation: Any = None

    @property
    def chosen(self) -> bool:
        """Whether the labelled rows show selection bias."""
        return self.imputed is not None and self.imputed.chosen

    def without_imputed(self) -> Self:
        """Return the state with the counts of the labelled rows alone."""
        if (imputed := self.imputed) is None:
            return self
        counts = {at: np.maximum(own - imputed.share * imputed.counts[at], 0) for at, own in self.rows.counts.items()}
        rows = replace(
            self.rows, counts=counts, class_counts=np.maximum(self.rows.class_counts - imputed.class_counts, 0)
        )
        priors = {at: replace(prior, borrowed=None, nu=1.0) for at, prior in self.priors.items()}
        return replace(self, rows=rows, priors=priors, class_shares=imputed.class_shares, imputed=None)

    def frequencies(self, source: int, left_out: Floats | float = 0.0) -> Floats:
        """Return a source's smoothed (classes, states) frequencies, with some of its counts `left_out`."""
        return self.priors[source].table(np.maximum(self.rows.counts[source] - left_out, 0))

    def table(self, source: int, left_out: Floats | float = 0.0) -> Floats:
        """Return the frequencies with any given fault rate mixed in. A learned fault rate is already in the counts."""
        given = np.nan_to_num(self.settings.fault_rate[source])
        return tables.with_faults(self.frequencies(source, left_out), given, self.class_shares)

    def held_out(self, rows: TrainingRows | None = None, *, counted: bool = True) -> Reports:
        """Return the reports on `rows`, by default the validation sample.

        If the rows were `counted` in the tables, each fold is looked up in tables that leave that fold out.
        """
        rows = rows or self.rows
        likelihoods, by_source = list(rows.reports), list(rows.reports)
        for source, prior in self.priors.items():
            report = rows.reports[source]
            values = np.full((len(rows.labels), len(self.class_shares)), np.nan)
            if prior.silent:
                report = by_source[source] = report.without(report.values == len(prior.votes) - 1)
            for fold in np.unique(rows.folds):
                held = (rows.folds == fold) & report.present
                table = self.table(source, rows.counted(source, rows.folds == fold) * counted)
                values[held] = smoothed(table, prior.smoothing).T[report.values[held]]
            likelihoods[source] = Likelihoods(values)
        reports = Reports.of(likelihoods, list(map(self.projections.get, range(len(likelihoods)))), self.class_shares)
        return replace(
            reports,
            by_source=tuple(by_source),
            numbers=rows.numbers,
            labels=rows.labels,
            weights=rows.stands_for,
            folds=rows.folds if counted else None,
        )
