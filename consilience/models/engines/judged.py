"""Reports that have already been made, with the verdict of time on each."""

from collections.abc import Sequence
from dataclasses import dataclass

from consilience.core.numerics import Floats
from consilience.models.trust.reports import Report


@dataclass(frozen=True)
class Judged:
    """The (sources, rows) `weights` scale the exponents. `probability` is the answer to explain, once it is known."""

    reports: Sequence[Report]
    weights: Floats
    probability: Floats | None = None

    def kept(self, rows: slice) -> list[Report]:
        """Return the reports on some rows. One whose weight is 0 is missing."""
        reports = [type(report)(report.values[rows]) for report in self.reports]
        dropped = self.weights[:, rows] == 0
        for source in dropped.any(axis=1).nonzero()[0]:
            reports[source] = reports[source].without(dropped[source])
        return reports
