"""The mass function of Dempster-Shafer theory, and the set functions that derive from it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from math import fsum, isfinite
from numbers import Real
from typing import Any, Self, TypeAlias

import numpy as np
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.core.wording import listing, require_known, show
from consilience.evidence import sets
from consilience.evidence.sets import Focal

# Masses typed with six decimals may miss a sum of 1 by this much. They are then rescaled.
SUM_TOLERANCE = 1e-5
_SHOWN = 12

ClassSet: TypeAlias = Hashable | Iterable[Hashable]


class TotalConflictError(ValueError):
    """Raised when all mass is on the empty set, so that the mass function cannot be normalised."""


class Mass:
    """A mass function (basic belief assignment) over sets of classes.

    It is immutable, and stores only its focal sets, which are those with positive mass. `m[classes]` is one set's mass.

    Parameters
    ----------
    masses : mapping
        From a class, or a tuple or frozenset of classes, to its mass. The masses must sum to 1.
    frame : sequence, optional
        The frame of discernment: all the classes, in the order that results use. By default, those in `masses`.

    Attributes
    ----------
    frame : tuple
        The classes.
    bits : dict from int to float
        The focal sets as bit masks, in which bit i stands for `frame[i]`, and their masses.

    Examples
    --------
    >>> m = Mass({"car": 0.6, ("car", "bus"): 0.4})
    >>> m.belief("car"), m.plausibility("bus"), m.pignistic().values
    (0.6, 0.4, array([0.8, 0.2]))
    """

    def __init__(self, masses: Mapping[Any, float], frame: Iterable[Hashable] | None = None) -> None:
        if isinstance(frame, str):
            raise ValueError(f"The frame is the one string {frame!r}. Give a list of classes.")
        if frame is None:
            frame = dict.fromkeys(label for key in masses for label in _labels(key))
        elif isinstance(frame, set | frozenset):
            frame = sorted(frame, key=str)
        self.frame = tuple(label.item() if isinstance(label, np.generic) else label for label in frame)
        self._positions = {label: position for position, label in enumerate(self.frame)}
        if not self.frame or len(self._positions) < len(self.frame):
            raise ValueError(f"The frame is [{listing(self.frame)}]. Give at least one class, and each only once.")
        for key, mass in masses.items():
            if not (isinstance(mass, Real) and isfinite(mass) and mass >= 0):
                raise ValueError(f"The mass of {show(key)} is {show(mass)}. A mass is a number from 0 to 1.")
        total = fsum(masses.values())
        if abs(total - 1) > SUM_TOLERANCE:
            raise ValueError(
                f"The masses sum to {total:.6g}, not 1. Rescale them, or give any rest to the whole frame."
            )
        self.bits: Focal = sets.gather((self.bits_of(key), float(mass) / total) for key, mass in masses.items())

    @classmethod
    def vacuous(cls, frame: Sequence[Hashable]) -> Self:
        """Return total ignorance: the mass function with all mass on the whole frame.

        Parameters
        ----------
        frame : sequence
            The classes.

        Returns
        -------
        Mass
        """
        return cls({frozenset(frame): 1}, frame)

    def with_bits(self, focal: Focal) -> Self:
        """Return another mass function on this frame, without checking or rescaling it.

        Parameters
        ----------
        focal : dict from int to float
            The focal sets, in the form of `bits`.

        Returns
        -------
        Mass
        """
        other = object.__new__(type(self))
        other.frame, other._positions = self.frame, self._positions
        other.bits = {bits: mass for bits, mass in focal.items() if mass > 0}
        return other

    @property
    def whole(self) -> int:
        """The bit mask of the whole frame."""
        return (1 << len(self.frame)) - 1

    def bits_of(self, classes: ClassSet) -> int:
        """Convert a set of classes to a bit mask.

        Parameters
        ----------
        classes : class or collection of classes
            A string is always one class.

        Returns
        -------
        int
        """
        labels = [classes] if isinstance(classes, tuple) and classes in self._positions else _labels(classes)
        if any(label not in self._positions for label in labels):
            require_known(labels, self.frame, noun="class of the frame", where="The set")
        return sum({1 << self._positions[label] for label in labels})

    def _labels_of(self, bits: int) -> tuple[Hashable, ...]:
        return tuple(self.frame[position] for position in sets.members(bits))

    @property
    def focal(self) -> dict[frozenset[Hashable], float]:
        """The mass of each focal set, the smallest sets first."""
        return self._named(self.bits)

    def __getitem__(self, classes: ClassSet) -> float:
        return self.bits.get(self.bits_of(classes), 0.0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mass) and set(self.frame) == set(other.frame) and self.focal == other.focal

    def __hash__(self) -> int:
        return hash(frozenset(self.focal.items()))

    def __repr__(self) -> str:
        def written(bits: int) -> str:
            return listing(self._labels_of(bits)) if bits.bit_count() == 1 else f"({listing(self._labels_of(bits))})"

        heaviest = sorted(sets.by_mass(self.bits)[:_SHOWN], key=sets.set_order)
        parts = [f"{written(bits)}: {self.bits[bits]:.6g}" for bits in heaviest]
        rest = f" and {len(self.bits) - _SHOWN} more sets" * (len(self.bits) > _SHOWN)
        return f"Mass({{{', '.join(parts)}{rest}}}, frame=[{listing(self.frame)}])"

    @property
    def conflict(self) -> float:
        """The mass of the empty set."""
        return self.bits.get(0, 0.0)

    def belief(self, classes: ClassSet) -> float:
        """Return the belief in a set: the total mass of its non-empty subsets.

        Parameters
        ----------
        classes : class or collection of classes

        Returns
        -------
        float
        """
        given = self.bits_of(classes)
        return fsum(mass for bits, mass in self.bits.items() if bits and bits & given == bits)

    def plausibility(self, classes: ClassSet) -> float:
        """Return the plausibility of a set: the total mass of the sets that intersect it.

        Parameters
        ----------
        classes : class or collection of classes

        Returns
        -------
        float
        """
        given = self.bits_of(classes)
        return fsum(mass for bits, mass in self.bits.items() if bits & given)

    def commonality(self, classes: ClassSet) -> float:
        """Return the commonality of a set: the total mass of its supersets.

        Parameters
        ----------
        classes : class or collection of classes

        Returns
        -------
        float
        """
        given = self.bits_of(classes)
        return fsum(mass for bits, mass in self.bits.items() if bits & given == given)

    def implicability(self, classes: ClassSet) -> float:
        """Return the implicability of a set: the total mass of its subsets, including the empty set.

        Parameters
        ----------
        classes : class or collection of classes

        Returns
        -------
        float
        """
        return self.belief(classes) + self.conflict

    def normalised(self) -> Self:
        """Drop the mass of the empty set, and rescale the rest to sum to 1.

        Returns
        -------
        Mass

        Raises
        ------
        TotalConflictError
            If all mass is on the empty set.
        """
        # Computing this as 1 - conflict would lose precision when the conflict is near 1.
        total = fsum(mass for bits, mass in self.bits.items() if bits)
        if total == 0:
            raise TotalConflictError(
                "The sources are in total conflict: no class is plausible to all. Discount them, or use a rule that "
                "redistributes conflict, such as 'dpcr'."
            )
        return self.with_bits({bits: mass / total for bits, mass in self.bits.items() if bits})

    def contour(self) -> xr.DataArray:
        """Return the contour function: the plausibility of each single class.

        Returns
        -------
        xarray.DataArray
            Over `label`.
        """
        return self._by_class(self.bits)

    def pignistic(self) -> xr.DataArray:
        """Divide each focal set's normalised mass equally among its classes (Smets and Kennes 1994).

        Returns
        -------
        xarray.DataArray
            The pignistic probabilities, over `label`.
        """
        return self._by_class({bits: mass / bits.bit_count() for bits, mass in self.normalised().bits.items()})

    def plausibility_transform(self) -> xr.DataArray:
        """Rescale the contour function to sum to 1 (Cobb and Shenoy 2006).

        Returns
        -------
        xarray.DataArray
            Probabilities over `label`.
        """
        contour = self.normalised().contour()
        return contour / contour.sum()

    def conjunctive_weights(self) -> dict[frozenset[Hashable], float]:
        """Decompose this mass into the conjunctive combination of the masses {A: 1 - w(A), frame: w(A)}.

        Returns
        -------
        dict from frozenset to float
            The weights w; any other set has the weight 1. They exist only if the whole frame has mass.
        """
        return self._named(weights_of(self, disjunctive=False))

    def disjunctive_weights(self) -> dict[frozenset[Hashable], float]:
        """Decompose this mass into the disjunctive combination of the masses {A: 1 - v(A), empty set: v(A)}.

        Returns
        -------
        dict from frozenset to float
            The weights v; any other set has the weight 1. They exist only if the empty set has mass.
        """
        return self._named(sets.complemented(weights_of(self, disjunctive=True), self.whole))

    def _named(self, focal: Focal) -> dict[frozenset[Hashable], float]:
        return {frozenset(self._labels_of(bits)): focal[bits] for bits in sorted(focal, key=sets.set_order)}

    def _by_class(self, focal: Focal) -> xr.DataArray:
        values: Floats = np.zeros(len(self.frame))
        for bits, value in focal.items():
            values[list(sets.members(bits))] += value
        return xr.DataArray(values, {"label": state_array(self.frame)}, "label")


def _labels(classes: Any) -> list[Any]:
    if isinstance(classes, set | frozenset):
        return sorted(classes, key=str)
    return list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str | bytes) else [classes]


def weights_of(mass: Mass, *, disjunctive: bool) -> Focal:
    """Return the conjunctive weights of a mass function or, if `disjunctive`, of its complement."""
    focal = sets.complemented(mass.bits, mass.whole) if disjunctive else mass.bits
    if mass.whole not in focal:
        raise ValueError(
            "The mass is normal: with nothing on the empty set, it has no disjunctive weights. Move a little there."
            if disjunctive
            else "The mass is dogmatic: with nothing on the whole frame, it has no weights. Discount it first."
        )
    return sets.weights(focal, mass.whole)


def on_one_frame(masses: Iterable[Mass]) -> list[Mass]:
    """Check that the masses share a frame, and return them with their classes in the order of the first."""
    masses = list(masses)
    if not masses or not all(isinstance(mass, Mass) for mass in masses):
        raise ValueError("Give a list of at least one Mass. Leave a missing source out of it.")
    frame = masses[0].frame
    for position, mass in enumerate(masses):
        if differing := set(mass.frame).symmetric_difference(frame):
            raise ValueError(
                f"Masses 0 and {position} have unequal frames: only one has {listing(sorted(differing, key=str))}. "
                "Give all of them the same frame=."
            )
    return [mass if mass.frame == frame else Mass(mass.focal, frame) for mass in masses]


def require_fraction(value: Any, name: str) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(f"{name} is {show(value)}. Give a number from 0 to 1.")
