"""Decision rules for mass functions. Each normalises the mass first."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.core.wording import listing, require_choice, require_count
from consilience.evidence.mass import Mass, require_fraction
from consilience.evidence.sets import members, rounded

Utility: TypeAlias = "Mapping[Any, Mapping[Any, float]] | pd.DataFrame | ArrayLike"

# The gain of predicting a set of s classes that contains the true one (Zaffalon et al. 2012).
_GAINS: dict[str, Callable[[Any], Floats]] = {
    "u65": lambda s: 1.6 / s - 0.6 / s**2,
    "u80": lambda s: 2.2 / s - 1.2 / s**2,
    "f1": lambda s: 2 / (1 + s),
    "discounted": lambda s: 1 / s,
}


def top(
    mass: Mass, n: int = 10, *, by: Literal["pignistic", "plausibility"] = "pignistic", ties: ArrayLike | None = None
) -> list[Hashable]:
    """Rank the classes.

    Parameters
    ----------
    mass : Mass
        The mass function.
    n : int, default 10
        The largest number of classes to list.
    by : {"pignistic", "plausibility"}, default "pignistic"
        The score by which to rank.
    ties : array, shape (classes,), optional
        Scores that break ties, in the order of the frame. Any tie that remains goes to the earlier class.

    Returns
    -------
    list
        The classes, the best first.

    Examples
    --------
    >>> top(Mass({"bus": 0.3, ("car", "van"): 0.7}), 2)
    ['car', 'van']
    """
    require_count(n, "n")
    require_choice(by, ("pignistic", "plausibility"), "by")
    scores = (mass.pignistic() if by == "pignistic" else mass.normalised().contour()).to_numpy()
    order = ranking(scores, np.zeros(len(scores)) if ties is None else np.asarray(ties))
    return [mass.frame[position] for position in order[:n]]


def ranking(scores: Floats, ties: Floats) -> Any:
    """Argsort the last axis by descending score, then by descending `ties`, then by position."""
    return np.lexsort((-rounded(ties), -rounded(scores)))


def expected_utility(mass: Mass, utility: "Utility | None" = None) -> xr.Dataset:
    """Compute the lower, pignistic and upper expected utility of each act.

    Parameters
    ----------
    mass : Mass
        The mass function.
    utility : mapping, DataFrame, or array of shape (acts, classes), optional
        A mapping has the form `{act: {class: utility}}`. To allow rejection, add an act with the same utility for every
        class. By default the acts are the classes, with utility 1 if correct and 0 otherwise.

    Returns
    -------
    xarray.Dataset
        `lower`, `pignistic` and `upper`, over `act`.
    """
    mass, frame = mass.normalised(), list(mass.frame)
    table: Any = pd.DataFrame(np.eye(len(frame)), frame, frame) if utility is None else utility
    if isinstance(table, Mapping):
        table = pd.DataFrame.from_dict(dict(table), orient="index")
    labelled = isinstance(table, pd.DataFrame)
    values = np.asarray(table.reindex(columns=frame) if labelled else table, dtype=float)
    if values.ndim != 2 or values.shape != np.shape(table) or values.shape[1] != len(frame) or np.isnan(values).any():
        raise ValueError(f"Give each act one utility for each of the classes {listing(frame)}, and for no other.")
    parts = [(value, values[:, list(members(bits))]) for bits, value in mass.bits.items()]
    reductions: dict[str, Any] = {"lower": np.min, "pignistic": np.mean, "upper": np.max}
    variables = {name: ("act", sum(m * reduce(u, axis=1) for m, u in parts)) for name, reduce in reductions.items()}
    return xr.Dataset(variables, {"act": state_array(table.index) if labelled else np.arange(len(values))})


def best_act(mass: Mass, utility: "Utility | None" = None, *, pessimism: float | None = None) -> Hashable:
    """Choose the act with the greatest expected utility.

    Parameters
    ----------
    mass : Mass
        The mass function.
    utility : mapping, DataFrame or array, optional
        As in `expected_utility`.
    pessimism : float, optional
        If given, maximise `pessimism * lower + (1 - pessimism) * upper`, and not the pignistic utility.

    Returns
    -------
    hashable
        The act. A tie goes to the first.
    """
    expected = expected_utility(mass, utility)
    worth = expected["pignistic"]
    if pessimism is not None:
        require_fraction(pessimism, "pessimism")
        worth = pessimism * expected["lower"] + (1 - pessimism) * expected["upper"]
    return expected["act"].to_numpy().tolist()[rounded(worth.to_numpy()).argmax()]


def interval_dominance(mass: Mass, utility: "Utility | None" = None) -> list[Hashable]:
    """List the acts whose upper expected utility reaches every act's lower one (Troffaes 2007).

    Parameters
    ----------
    mass : Mass
        The mass function.
    utility : mapping, DataFrame or array, optional
        As in `expected_utility`.

    Returns
    -------
    list
        The acts that are not dominated.
    """
    acts, lower, upper = _bounds(mass, utility)
    return acts[upper >= lower.max()].tolist()


def weak_dominance(mass: Mass, utility: "Utility | None" = None) -> list[Hashable]:
    """List the acts that are Pareto-optimal in their lower and upper expected utilities.

    Parameters
    ----------
    mass : Mass
        The mass function.
    utility : mapping, DataFrame or array, optional
        As in `expected_utility`.

    Returns
    -------
    list
        The acts that are not dominated. They are among those of `interval_dominance`.
    """
    acts, lower, upper = _bounds(mass, utility)
    as_good = (lower[:, None] >= lower) & (upper[:, None] >= upper)
    return acts[~(as_good & ~as_good.T).any(axis=0)].tolist()


def best_set(mass: Mass, gain: Literal["u65", "u80", "f1", "discounted"] = "u65") -> list[Hashable]:
    """Choose the set of classes with the greatest expected gain under the pignistic probabilities.

    Parameters
    ----------
    mass : Mass
        The mass function.
    gain : {"u65", "u80", "f1", "discounted"}, default "u65"
        The gain of a set that contains the true class. It is 1 for one class, and falls as the set grows: for two
        classes it is 0.65, 0.8, 2/3 and 0.5 respectively (Zaffalon et al. 2012).

    Returns
    -------
    list
        The classes, the most probable first.
    """
    require_choice(gain, _GAINS, "gain")
    falling = -np.sort(-mass.pignistic().to_numpy())
    worth = _GAINS[gain](1.0 + np.arange(len(falling))) * np.cumsum(falling)
    return top(mass, int(rounded(worth).argmax()) + 1)


def _bounds(mass: Mass, utility: Any) -> tuple[Any, Floats, Floats]:
    expected = expected_utility(mass, utility)
    return expected["act"].to_numpy(), rounded(expected["lower"].to_numpy()), rounded(expected["upper"].to_numpy())
