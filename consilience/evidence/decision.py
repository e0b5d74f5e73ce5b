"""Decide from a mass. Each rule normalises it first."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.core.wording import listing, require_choice, require_count
from consilience.evidence.mass import Mass, require_share
from consilience.evidence.sets import members, rounded

# What a set of s classes earns if it holds the truth (Zaffalon et al. 2012).
_GAINS: dict[str, Callable[[Any], Floats]] = {
    "u65": lambda s: 1.6 / s - 0.6 / s**2,
    "u80": lambda s: 2.2 / s - 1.2 / s**2,
    "f1": lambda s: 2 / (1 + s),
    "discounted": lambda s: 1 / s,
}


def top(
    mass: Mass, n: int = 10, *, by: Literal["pignistic", "plausibility"] = "pignistic", ties: Any = None
) -> list[Hashable]:
    """List the `n` best classes. Those that tie go by the scores `ties`, in the frame's order, and then by position."""
    require_count(n, "n")
    require_choice(by, ("pignistic", "plausibility"), "by")
    scores = (mass.pignistic() if by == "pignistic" else mass.normalised().contour()).to_numpy()
    order = ranking(scores, np.zeros(len(scores)) if ties is None else np.asarray(ties))
    return [mass.frame[position] for position in order[:n]]


def ranking(scores: Floats, ties: Floats) -> Any:
    """Sort the last axis by falling score, then by falling `ties`, then by position."""
    return np.lexsort((-rounded(ties), -rounded(scores)))


def expected_utility(mass: Mass, utility: Any = None) -> xr.Dataset:
    """Return the `lower`, `pignistic` and `upper` expected utility of each `act`.

    `utility` is a mapping `{act: {class: utility}}`, or a DataFrame or array of acts by classes. To allow rejection,
    add an act with the same utility for every class. By default the acts are the classes, and a right one earns 1.
    """
    mass, frame = mass.normalised(), list(mass.frame)
    if utility is None:
        utility = pd.DataFrame(np.eye(len(frame)), frame, frame)
    elif isinstance(utility, Mapping):
        utility = pd.DataFrame.from_dict(dict(utility), orient="index")
    labelled = isinstance(utility, pd.DataFrame)
    values = np.asarray(utility.reindex(columns=frame) if labelled else utility, dtype=float)
    if values.ndim != 2 or values.shape != np.shape(utility) or values.shape[1] != len(frame) or np.isnan(values).any():
        raise ValueError(f"Give each act one utility for each of the classes {listing(frame)}, and for no other.")
    parts = [(value, values[:, list(members(bits))]) for bits, value in mass.bits.items()]
    reductions: dict[str, Any] = {"lower": np.min, "pignistic": np.mean, "upper": np.max}
    variables = {name: ("act", sum(m * reduce(u, axis=1) for m, u in parts)) for name, reduce in reductions.items()}
    return xr.Dataset(variables, {"act": state_array(utility.index) if labelled else np.arange(len(values))})


def best_act(mass: Mass, utility: Any = None, *, pessimism: float | None = None) -> Hashable:
    """Return the act of greatest pignistic utility, or else of `pessimism * lower + (1 - pessimism) * upper`."""
    expected = expected_utility(mass, utility)
    worth = expected["pignistic"]
    if pessimism is not None:
        require_share(pessimism, "pessimism")
        worth = pessimism * expected["lower"] + (1 - pessimism) * expected["upper"]
    return expected["act"].to_numpy().tolist()[rounded(worth.to_numpy()).argmax()]


def interval_dominance(mass: Mass, utility: Any = None) -> list[Hashable]:
    """List the acts whose upper utility reaches every lower one (Troffaes 2007)."""
    acts, lower, upper = _bounds(mass, utility)
    return acts[upper >= lower.max()].tolist()


def weak_dominance(mass: Mass, utility: Any = None) -> list[Hashable]:
    """List the acts that no other equals on one bound and beats on the other, or beats on both."""
    acts, lower, upper = _bounds(mass, utility)
    as_good = (lower[:, None] >= lower) & (upper[:, None] >= upper)
    return acts[~(as_good & ~as_good.T).any(axis=0)].tolist()


def best_set(mass: Mass, gain: Literal["u65", "u80", "f1", "discounted"] = "u65") -> list[Hashable]:
    """Return the set of classes with the greatest expected `gain`, which falls as the set grows."""
    require_choice(gain, _GAINS, "gain")
    falling = -np.sort(-mass.pignistic().to_numpy())
    worth = _GAINS[gain](1.0 + np.arange(len(falling))) * np.cumsum(falling)
    return top(mass, int(rounded(worth).argmax()) + 1)


def _bounds(mass: Mass, utility: Any) -> tuple[Any, Floats, Floats]:
    expected = expected_utility(mass, utility)
    return expected["act"].to_numpy(), rounded(expected["lower"].to_numpy()), rounded(expected["upper"].to_numpy())
