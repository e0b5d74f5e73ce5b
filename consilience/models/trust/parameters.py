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
    """The learned reliability parameters. `messages.py` has the formulas.

    The first axis of each array is the source, except in the two class distributions.

    Attributes
    ----------
    class_shares, failure_shares
        The class distribution in training, and the distribution of the classes that a failed source reports.
    alarm
        The value of `explanation.doubt` above which the source is a suspect.
    is_classifier
        Whether the source reports likelihoods. For any other source, the conditional probability table already includes
        the calibration and the observed faults.
    floor, sharpness, bias, class_shift
        A classifier's calibration, in which `sharpness` is the inverse temperature. `class_shift` corrects confusions
        between classes. It is (sources, classes, classes), or empty if no source has one.
    allowance
        The contamination rate: the assumed rate of future faults. It applies only if other sources are present.
    sharpness_alone, class_shift_alone, nu_alone
        The values that apply where the source is the only one present.
    nu_all, nu_few
        The tempering exponent when all of the sources that it overlaps with are present, and when none is.
    overlap_with, overlap, overlap_spread
        The positions of the sources whose errors correlate most with this one's, and the fraction of its overlap (its
        redundancy) that is with each. The remaining fraction is spread evenly over all other sources.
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
        """Return a trust with the given exponents and fault rates, and no calibration or contamination."""
        sources = len(nu)
        return cls(
            class_shares=class_shares,
            # With the square root, two sources that are certain of a class outweigh its prior, however rare it is.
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
        """Replace `nu_all`, `fault_rate` and `sharpness_alone`, and scale `nu_few` and `sharpness` in proportion."""
        scale = nu / (self.nu_all + (self.nu_all == 0))
        with_others = self.sharpness * sharpness / self.sharpness_alone
        return replace(
            self,
            nu_all=nu,
            nu_few=self.nu_few * scale,
            fault_rate=fault_rate,
            sharpness_alone=sharpness,
            sharpness=with_others,
        )

    def take(self, sources: Any) -> Self:
        """Return the calibration of some sources. The result cannot give exponents, which depend on all sources."""
        names = [field.name for field in fields(self) if not field.name.endswith("_shares")]
        return replace(self, **{name: getattr(self, name)[sources] for name in names})


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """A fitted model as plain arrays.

    `tables` has the (states, classes) likelihoods of each source, or None for a classifier.
    """

    prior: Any
    trust: Trust
    tables: tuple[Any, ...]
    dependent: "DependentSources | None" = None
    terms: tuple["Term", ...] = ()


class TermInputs(NamedTuple):
    """The inputs of a term's message for some rows, in any array API library.

    `tempered` has the (sources, rows, classes) log messages times their exponents, including any that the user gave.
    `presence` is (sources, rows). It is 0 for a source that is missing or has exponent 0, and below 1 for one that the
    user has down-weighted. `earlier` is the (rows, classes) sum of the tempered log messages of the preceding terms,
    plus any correction for dependence between sources.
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
    """An extra factor of the network, attached as a leaf below the class. It is a frozen dataclass of arrays.

    A term that reads raw numbers also has `numeric`, `faults` and `misfit`, as `CovarianceTerm` does.
    """

    #: Its key in a stored model. Its leaf has this name in parentheses.
    name: ClassVar[str]

    @classmethod
    def fit(cls, held_out: HeldOut) -> Self | None:
        """Learn the term, or return None if it does not apply or held-out rows show no gain."""

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        """Return the (rows, classes) log message and its (rows,) exponent, in the array API."""

    def suits(self, sizes: Sequence[int]) -> bool:
        """Tell whether the loaded arrays fit each other, and fit sources with these numbers of states."""

    @property
    def width(self) -> int:
        """The approximate number of values that `message` holds for each row, which sets the size of a chunk."""


def is_revision(term: Term) -> bool:
    """Tell whether a term replaces the engine's answer, through `revised(fused, inputs)`, and does not add to it."""
    return hasattr(term, "revised")
