"""The numbers that turn reports into a posterior, as plain arrays that any array API library can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.core.records import stored
from consilience.models.trust.reports import Reports

if TYPE_CHECKING:
    from consilience.models.data.settings import Settings
    from consilience.models.trust.dependence import DependentSources


@stored(
    "Trust",
    lambda trust: trust.class_shift.shape[1] in (0, len(trust.class_shares)),
    **dict.fromkeys(("class_shares", "failure_shares"), "classes"),
    **dict.fromkeys(("alarm", "is_classifier", "fault_rate", "floor", "sharpness", "sharpness_alone"), "sources"),
    **dict.fromkeys(("allowance", "nu_all", "nu_few", "nu_alone", "overlap_spread"), "sources"),
    **dict.fromkeys(("class_shift", "class_shift_alone"), "sources shifted shifted"),
    bias="sources classes",
    overlap_with="sources closest <sources",
    overlap="sources closest",
)
@dataclass(frozen=True, kw_only=True)
class Trust:
    """The trust in each source. `messages.py` has the formulas. Arrays are by source, but for the shares.

    Attributes
    ----------
    class_shares, failure_shares
        The share of each class in training, and among the classes that a source names once it has failed.
    alarm
        The `doubt` above which the source is a suspect.
    is_classifier
        Whether the source reports likelihoods. Any other has its calibration and its real faults in its table.
    floor, sharpness, bias, class_shift
        A classifier's calibration. The shifts are (sources, classes, classes), or empty if no source has one.
    allowance
        How far a report is doubted in company, in case the source has begun to fail.
    sharpness_alone, class_shift_alone, nu_alone
        These hold where there is no other source to check a report against.
    nu_all, nu_few
        The exponent with all of the source's overlap present, and with none of it.
    overlap_with, overlap, overlap_spread
        The closest other sources, and how much of this one each repeats; the rest is spread over all others.
    """

    class_shares: Any
    failure_shares: Any
    alarm: Any
    is_classifier: Any
    fault_rate: Any
    floor: Any
    bias: Any
    sharpness: Any
    sharpness_alone: Any
    class_shift: Any
    class_shift_alone: Any
    allowance: Any
    nu_all: Any
    nu_few: Any
    nu_alone: Any
    overlap_with: Any
    overlap: Any
    overlap_spread: Any

    @classmethod
    def plain(cls, class_shares: Floats, is_classifier: Booleans, nu: Floats, fault_rate: Floats) -> Self:
        """Take every report as it comes, with the given exponents and fault rates."""
        sources = len(nu)
        return cls(
            class_shares=class_shares,
            # By this rule two sources that are certain of a class outweigh its prior, however rare it is.
            failure_shares=np.sqrt(class_shares) / np.sqrt(class_shares).sum(),
            alarm=np.full(sources, 0.5),
            is_classifier=is_classifier,
            fault_rate=fault_rate,
            bias=np.zeros((sources, len(class_shares))),
            overlap_with=np.zeros((sources, 1), dtype=np.int64),
            overlap=np.zeros((sources, 1)),
            **dict.fromkeys(("floor", "allowance"), np.zeros(sources)),
            **dict.fromkeys(("sharpness", "sharpness_alone", "overlap_spread"), np.ones(sources)),
            **dict.fromkeys(("class_shift", "class_shift_alone"), np.zeros((sources, 0, 0))),
            **dict.fromkeys(("nu_all", "nu_few", "nu_alone"), nu),
        )

    def moved(self, *, nu: Any, fault_rate: Any, sharpness: Any) -> Self:
        """Put other values in place of `nu_all`, `fault_rate` and `sharpness_alone`. Their companions follow."""
        scale = nu / (self.nu_all + (self.nu_all == 0))
        in_company = self.sharpness * sharpness / self.sharpness_alone
        return replace(
            self,
            nu_all=nu,
            nu_few=self.nu_few * scale,
            fault_rate=fault_rate,
            sharpness_alone=sharpness,
            sharpness=in_company,
        )

    def take(self, sources: Any) -> Self:
        """Return the calibration of some sources. Their exponents need the whole."""
        names = [field.name for field in fields(self) if not field.name.endswith("_shares")]
        return replace(self, **{name: getattr(self, name)[sources] for name in names})


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """`tables` has the (states, classes) likelihoods of each source by itself, or None for a classifier."""

    prior: Any
    trust: Trust
    tables: tuple[Any, ...]
    dependent: "DependentSources | None" = None
    terms: tuple["Term", ...] = ()


class TermInputs(NamedTuple):
    """What the sources said about some rows, in any array API library.

    `tempered` has the (sources, rows, classes) log messages times their exponents, the user's included. `presence`
    is (sources, rows): 0 for a source that is missing or silenced, and below 1 for one that the user has turned down.
    `earlier` is the (rows, classes) sum of the tempered log messages of the terms before this one.
    """

    reports: Reports
    tempered: Any
    presence: Any
    class_shares: Any
    earlier: Any = 0.0


class HeldOut(NamedTuple):
    """What a term learns from: the `reports` on labelled rows, and the `parameters` that were learned before it.

    `pool` is what the rows without a label gave, if there were any.
    """

    parameters: Parameters
    reports: Reports
    sources: Sequence[Any]
    classes: list[Any]
    settings: "Settings"
    pool: Any = None


class Term(Protocol):
    """One more leaf below the class, for what the sources say only together. It is a frozen dataclass of arrays."""

    #: Its key in a stored model. Its leaf has this name in parentheses.
    name: ClassVar[str]

    @classmethod
    def fit(cls, held_out: HeldOut) -> Self | None:
        """Learn the term, or return None if it does not apply or held-out rows show no gain."""

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        """Return the (rows, classes) log message and its (rows,) exponent, in the array API."""

    def suits(self, sizes: Sequence[int]) -> bool:
        """Tell whether its arrays, as they were loaded, fit each other and sources with so many states or classes."""

    @property
    def width(self) -> int:
        """About how many numbers `message` holds for each row."""


def is_revision(term: Term) -> bool:
    """Tell whether a term replaces the engine's answer, through `revised(fused, inputs)`, and does not add to it."""
    return hasattr(term, "revised")
