"""Draw from the posterior of a Pyro model, by SVI or NUTS."""

from collections.abc import Callable
from typing import Any

import numpy as np

from consilience.core.extras import needing
from consilience.core.wording import show

with needing("pyro"):
    import pyro
    import torch
    from pyro import infer

_SVI_STEPS = 600
_WARMUP = 200
_FEWEST_DRAWS = 4

Draws = tuple[dict[str, Any], dict[str, float]]


def sample(model: Callable[[], Any], method: str, shape: tuple[int, int], seed: int) -> Draws:
    """Return (chains, draws) draws of each site, and notes on how the sampling went."""
    if method not in ("svi", "nuts"):
        raise ValueError(f"method is {show(method)}. Give 'svi' or 'nuts'.")
    if shape[0] < 1 or shape[1] < _FEWEST_DRAWS:
        raise ValueError(f"Ask for at least 1 chain and {_FEWEST_DRAWS} draws, not {shape[0]} and {shape[1]}.")
    # Pyro's parameters and torch's generator are global, and the caller's must come through untouched.
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        torch.manual_seed(seed)
        if not pyro.poutine.trace(model).get_trace().stochastic_nodes:
            return {}, {}
        return (_svi if method == "svi" else _nuts)(model, shape)


def _svi(model: Callable[[], Any], shape: tuple[int, int]) -> Draws:
    """Fit a multivariate normal, which keeps the correlation between sources that repeat each other."""
    guide = infer.autoguide.AutoMultivariateNormal(model)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.02 ** (1 / _SVI_STEPS), "clip_norm": 100.0})
    svi = infer.SVI(model, guide, optimiser, infer.Trace_ELBO())
    losses = np.array([svi.step() for _ in range(_SVI_STEPS)]).reshape(6, -1).mean(axis=1)
    with torch.no_grad(), pyro.plate("chain", shape[0], dim=-2), pyro.plate("draw", shape[1], dim=-1):
        return guide(), {"elbo": -losses[-1], "elbo_change": losses[-2] - losses[-1]}


def _nuts(model: Callable[[], Any], shape: tuple[int, int]) -> Draws:
    chains, divergences = [], 0
    for _ in range(shape[0]):
        mcmc = infer.MCMC(infer.NUTS(model, full_mass=True), shape[1], _WARMUP, disable_progbar=True)
        mcmc.run()
        chains.append(mcmc.get_samples())
        divergences += len(mcmc.diagnostics()["divergences"]["chain 0"])
    return {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}, {"divergences": divergences}
