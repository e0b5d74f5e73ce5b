"""Correct the draws of a variational fit, which are too narrow, by Hamiltonian moves on many of them at once."""

from collections.abc import Callable
from math import ceil, exp
from typing import Any

from consilience.core.extras import needing

with needing("pyro"):
    import pyro
    import torch
    from torch.distributions import biject_to

_WARMUP, _LEAPS = 15, 10
# The step, in the guide's standard deviations, is tuned during the warm-up so that this share of moves is accepted.
_FIRST_STEP, _ACCEPTED = 0.25, 0.75


def polished(model: Callable[[], Any], guide: Any, walkers: int, count: int) -> tuple[dict[str, Any], float]:
    """Return `count` draws of each site, from `walkers` chains that start in the `guide`, and the share accepted."""
    target = _Target(model, guide)
    position, step = torch.randn(walkers, guide.latent_dim, dtype=torch.float64), _FIRST_STEP
    energy, slope = target.energy(position)
    kept, rates = [], []
    for move in range(_WARMUP + ceil(count / walkers)):
        first = torch.randn_like(position)
        steps = step * (0.5 + torch.rand(walkers, 1, dtype=torch.float64))
        there, momentum, pull = position, first, slope
        for _ in range(_LEAPS):
            momentum = momentum - steps / 2 * pull
            there = there + steps * momentum
            new_energy, pull = target.energy(there)
            momentum = momentum - steps / 2 * pull
        gain = energy - new_energy + (first.square() - momentum.square()).sum(dim=1) / 2
        taken = torch.rand_like(gain).log() < gain
        position, slope = torch.where(taken[:, None], there, position), torch.where(taken[:, None], pull, slope)
        energy, rate = torch.where(taken, new_energy, energy), taken.double().mean().item()
        if move < _WARMUP:
            step *= exp(rate - _ACCEPTED)
        else:
            kept.append(position)
            rates.append(rate)
    return target.sites(torch.stack(kept, dim=1).flatten(0, 1)[:count])[0], sum(rates) / len(rates)


class _Target:
    """The model's posterior, in coordinates in which the guide is about a standard normal."""

    def __init__(self, model: Callable[[], Any], guide: Any) -> None:
        fitted = guide.get_posterior()
        self._model, self._guide, self._centre = model, guide, fitted.mean.detach().double()
        is_dense = isinstance(fitted, torch.distributions.MultivariateNormal)
        self._scale = (fitted.scale_tril.T if is_dense else fitted.stddev).detach().double()

    def sites(self, position: Any) -> tuple[dict[str, Any], Any]:
        """Return the value of each site, and the log of the volume that the change of coordinates adds."""
        free = self._centre + (position @ self._scale if self._scale.ndim == 2 else position * self._scale)
        values, volume = {}, 0
        for site, unbounded in self._guide._unpack_latent(free):
            bound = biject_to(site["fn"].support)
            values[site["name"]] = bound(unbounded)
            volume += bound.log_abs_det_jacobian(unbounded, values[site["name"]]).reshape(len(position), -1).sum(dim=1)
        return values, volume

    def energy(self, position: Any) -> tuple[Any, Any]:
        """Return minus the log density of each walker, and its gradient. One that has strayed gets NaN, and stays."""
        position = position.detach().requires_grad_()
        with pyro.validation_enabled(False):
            values, total = self.sites(position)
            trace = pyro.poutine.trace(pyro.condition(self._model, values)).get_trace()
            trace.compute_log_prob()
        total = total + sum(node["log_prob"] for node in trace.nodes.values() if node["type"] == "sample")
        return -total.detach(), -torch.autograd.grad(total.sum(), position)[0]
