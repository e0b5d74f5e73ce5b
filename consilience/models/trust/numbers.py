"""The numbers that turn reports into a posterior, as plain arrays that any array API library can hold."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np

from consilience.core.numerics import Array, Booleans, Floats
from consilience.models.trust.joined import JoinedSources
from consilience.models.trust.joint import JointTerm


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
class Numbers:
    """`tables` has the (states, classes) likelihoods of each source by itself, or None for a classifier."""

    prior: Any
    trust: Trust
    tables: tuple[Any, ...]
    joined: JoinedSources | None = None
    joint: JointTerm | None = None


def converted(value: Any, convert: Callable[[str, Array], Any], name: str = "") -> Any:
    """Return a record with each of its arrays, however deep, replaced by `convert(name, array)`."""
    if is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: getattr(value, part.name) for part in fields(value)}
        return replace(value, **{key: converted(part, convert, f"{name}_{key}") for key, part in parts.items()})
    if isinstance(value, tuple):
        return tuple(converted(part, convert, f"{name}_{position}") for position, part in enumerate(value))
    return convert(name.removeprefix("_"), value) if isinstance(value, np.ndarray) else value
