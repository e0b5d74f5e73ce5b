"""What one call may put in the place of the fitted exponents, or of the sources' own reports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from consilience.core.numerics import Floats
from consilience.inference.tempering import Normalisation
from consilience.models.trust.reports import Report


@dataclass(frozen=True)
class WeightedReports:
    """Reports that have already been made. The (sources, rows) `weights` scale their exponents.

    `probability` is the answer to explain, if it is known already.
    """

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


class Overrides(NamedTuple):
    """Per-call overrides: the exponents, whether to use the terms, and reports weighted by the health filter."""

    nu: Any = None
    normalise: Normalisation | None = None
    terms: bool = True
    weighted: WeightedReports | None = None
