"""Find the most probable values of some unknowns, each with a Gaussian prior on a suitable scale."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, logit

from consilience.core.numerics import Floats

Values = dict[str, Floats]
_MAX_STEPS = 100
_TOLERANCE = 1e-6
# A line search may try wild values. This many units on the log or logit scale are beyond anything that it could accept.
_REACH = 25.0


@dataclass(frozen=True)
class Unknown:
    """An array that is expected near `centre`, and stays there where it is not `free`.

    On its `scale`, all entries move together with the standard deviation `common`, and each by itself with `apart`.
    """

    centre: Floats
    scale: Literal["log", "logit", "linear"]
    apart: Any
    common: float = 0.0
    free: Any = True

    def at(self, x: Floats) -> tuple[Floats, Floats]:
        """Return the values for standard normal `x`, the first of which is the common one, and their slopes."""
        step = np.clip(self.common * x[0] + self.apart * x[1:].reshape(self.centre.shape), -_REACH, _REACH)
        if self.scale == "log":
            values = slopes = self.centre * np.exp(step)
        elif self.scale == "logit":
            values = expit(logit(self.centre) + step)
            slopes = values * (1 - values)
        else:
            values = self.centre + step
            slopes = np.ones_like(step)
        return np.where(self.free, values, self.centre), slopes * self.free

    def by_step(self, gradient: Floats, slopes: Floats) -> Floats:
        return gradient * slopes

    def least(self) -> Floats:
        """Return the lower bound of each entry of `x`."""
        return np.full(1 + self.centre.size, -np.inf)


@dataclass(frozen=True)
class UprightShift(Unknown):
    """Class shifts. In those that are `upright`, each row's diagonal is at least the mean of its other entries."""

    upright: Any = None
    shares: Any = None

    def at(self, x: Floats) -> tuple[Floats, Floats]:
        values, slopes = super().at(x)
        return values + np.eye(len(self.shares)) * (values * self._others()).sum(axis=2, keepdims=True), slopes

    def by_step(self, gradient: Floats, slopes: Floats) -> Floats:
        return gradient + self._others() * np.diagonal(gradient, axis1=1, axis2=2)[..., None]

    def least(self) -> Floats:
        return np.append(
            -np.inf, np.where(self.upright[:, None, None] & np.eye(len(self.shares), dtype=bool), 0, -np.inf)
        )

    def _others(self) -> Floats:
        weights = self.shares * (1 - np.eye(len(self.shares)))
        return self.upright[:, None, None] * (weights / weights.sum(axis=1, keepdims=True))


def most_probable(
    objective: Callable[[Values], tuple[float, Values]], fixed: Values, unknowns: Mapping[str, Unknown]
) -> Values:
    """Minimise a negative log-likelihood plus the priors. Return the `fixed` values and the unknowns'."""
    cuts = np.cumsum([1 + unknown.centre.size for unknown in unknowns.values()])

    def unpack(x: Floats) -> tuple[Values, Values]:
        pairs = {name: unknowns[name].at(part) for name, part in zip(unknowns, np.split(x, cuts[:-1]), strict=True)}
        return fixed | {name: pair[0] for name, pair in pairs.items()}, {name: pair[1] for name, pair in pairs.items()}

    def penalised(x: Floats) -> tuple[float, Floats]:
        values, slopes = unpack(x)
        loss, gradient = objective(values)
        parts: list[Any] = []
        for name, unknown in unknowns.items():
            by_step = unknown.by_step(gradient[name], slopes[name])
            parts += [[unknown.common * by_step.sum()], (unknown.apart * by_step).ravel()]
        return float(loss + x @ x / 2), np.concatenate(parts) + x

    x = np.zeros(cuts[-1])
    if any(np.any(unknown.free) for unknown in unknowns.values()):
        bounds = Bounds(np.concatenate([unknown.least() for unknown in unknowns.values()]))
        options = {"maxiter": _MAX_STEPS, "ftol": _TOLERANCE}
        x = minimize(penalised, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return unpack(x)[0]
