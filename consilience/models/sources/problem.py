"""The rows and sources that a fusion is fitted on, and the limits on their size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.core.readings import Readings
from consilience.models.data.training import Training
from consilience.models.sources.base import Source

MAX_CLASSES = MAX_SOURCES = 5000
# Each source has a table of classes by states, which for a classifier are the classes again.
MAX_TABLE_ENTRIES = 200_000_000


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Aligned training rows, with an unfitted source for each entry of `readings`.

    A source that reports on a node other than the class is fitted with its own entry in `trainings`. If it is a
    classifier, `projections` has the (states, classes) table that converts its likelihoods to those of the class.
    """

    batch: Batch
    readings: dict[str, Readings]
    sources: dict[str, Source]
    training: Training
    trainings: Mapping[str, Training] = field(default_factory=dict)
    projections: Mapping[str, Floats] = field(default_factory=dict)


def require_within_limits(sources: int, classes: int, states: int = 0) -> None:
    if sources > MAX_SOURCES:
        raise ValueError(
            f"There are {sources:,} sources; the limit is {MAX_SOURCES:,}. Group related ones as Features."
        )
    if classes > MAX_CLASSES:
        raise ValueError(f"There are {classes:,} classes; the limit is {MAX_CLASSES:,}. Is the target an identifier?")
    if classes * states > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"The sources' tables would hold {classes * states:,} entries; the limit is {MAX_TABLE_ENTRIES:,}. "
            "Use fewer classes, sources or states."
        )
