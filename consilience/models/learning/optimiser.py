"""Maximum a posteriori estimation of arrays that have Gaussian priors on a linear, log or logit scale."""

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
# A line search may try extreme values. Steps are clipped at this size, far beyond any that it could accept.
_LARGEST_STEP = 25.0


@dataclass(frozen=True)
class Unknown:
    """An array to estimate, whose prior is centred on `centre`. Entries that are not `free` stay at the centre.

    On its `scale`, each entry is the centre plus a shared offset with the standard deviation `common`, plus an offset
    of its own with the standard deviation `apart`.
    """

    centre: Floats
    scale: Literal["log", "logit", "linear"]
    apart: Any
    common: float = 0.0
    free: Any = True

    def at(self, x: Floats) -> tuple[Floats, Floats]:
        """Return the values and their derivatives at the standardised offsets `x`, whose first is the shared one."""
        step = np.clip(
            self.common * x[0] + self.apart * x[1:].reshape(self.centre.shape), -_LARGEST_STEP, _LARGEST_STEP
        )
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
        """Convert a gradient with respect to the values into one with respect to their offsets."""
        return gradient * slopes

    def lower_bounds(self) -> Floats:
        """Return the lower bound of each entry of `x`."""
        return np.full(1 + self.centre.size, -np.inf)


@dataclass(frozen=True)
class UprightShift(Unknown):
    """Class-shift matrices, constrained so that a report of a class cannot count against that class.

    In each matrix that is `upright`, a diagonal entry is at least the mean of its row's other entries, weighted by the
    class `shares`. It is parameterised as that mean plus a non-negative excess.
    """

    upright: Any = None
    shares: Any = None

    def at(self, x: Floats) -> tuple[Floats, Floats]:
        values, slopes = super().at(x)
        return values + np.eye(len(self.shares)) * (values * self._others()).sum(axis=2, keepdims=True), slopes

    def by_step(self, gradient: Floats, slopes: Floats) -> Floats:
        return gradient + self._others() * np.diagonal(gradient, axis1=1, axis2=2)[..., None]

    def lower_bounds(self) -> Floats:
        return np.append(
            -np.inf, np.where(self.upright[:, None, None] & np.eye(len(self.shares), dtype=bool), 0, -np.inf)
        )

    def _others(self) -> Floats:
        weights = self.shares * (1 - np.eye(len(self.shares)))
        return self.upright[:, None, None] * (weights / weights.sum(axis=1, keepdims=True))


def most_probable(
    objective: Callable[[Values], tuple[float, Values]], fixed: Values, unknowns: Mapping[str, Unknown]
) -> Values:
    """Minimise a negative log-likelihood plus the negative log priors. Return the `fixed` and the estimated values."""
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
        bounds = Bounds(np.concatenate([unknown.lower_bounds() for unknown in unknowns.values()]))
        options = {"maxiter": _MAX_STEPS, "ftol": _TOLERANCE}
        x = minimize(penalised, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    return unpack(x)[0]
