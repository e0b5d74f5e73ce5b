"""Draw from the posterior of a Pyro model, by SVI or NUTS."""

from collections.abc import Callable, Mapping
from math import ceil
from typing import Any

import numpy as np

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.core.wording import show

with needing("pyro"):
    import pyro
    import torch
    from pyro import infer
    from pyro.infer.reparam import NeuTraReparam
    from pyro.ops import stats

_SVI_STEPS = 600
_WARMUP = 200
_FEWEST_DRAWS = 4
# With more latent variables than this, the guide is low-rank and the mass matrix of NUTS is diagonal.
_MOST_DENSE = 100
_RANK = 10
_MOST_PARTICLES = 16
_WALKERS = 25, 100
_HMC_WARMUP = 15
# In standard deviations of the guide. A length near pi would only negate a Gaussian draw, and not change its spread.
_TRAJECTORY_LENGTH = 2.0
_MOST_LEAPFROG_STEPS = 20

Draws = tuple[dict[str, Any], dict[str, float]]


def sample(
    model: Callable[[], Any],
    method: str,
    shape: tuple[int, int],
    seed: int,
    start: Mapping[str, Any] | None = None,
    batch: int = 1,
) -> Draws:
    """Return (chains, draws) draws of each site, and the sampler's diagnostics.

    `start` gives initial values for some sites. `batch` is how many draws the model can evaluate at once, along a
    leading axis. SVI then uses several particles a step, and a large enough batch lets HMC correct its result.
    """
    if method not in ("svi", "nuts"):
        raise ValueError(f"method is {show(method)}. Give 'svi' or 'nuts'.")
    if shape[0] < 1 or shape[1] < _FEWEST_DRAWS:
        raise ValueError(f"Ask for at least 1 chain and {_FEWEST_DRAWS} draws, not {shape[0]} and {shape[1]}.")
    # Pyro's parameter store and torch's generator are global, so the caller's state is restored afterwards.
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        torch.manual_seed(seed)
        trace = pyro.poutine.trace(model).get_trace()
        unknowns = sum(trace.nodes[name]["value"].numel() for name in trace.stochastic_nodes)
        if not unknowns:
            return {}, {}
        first = infer.autoguide.init_to_value(values=dict(start or {}), fallback=infer.autoguide.init_to_median)
        if method == "nuts":
            return _nuts(model, shape, full_mass=unknowns <= _MOST_DENSE, init_strategy=first)
        if unknowns <= _MOST_DENSE:
            return _svi(model, infer.autoguide.AutoMultivariateNormal(model, first), shape, batch)
        return _svi(model, _LowRankGuide(model, first, rank=_RANK), shape, batch)


def convergence(draws: Floats) -> tuple[Floats, Floats]:
    """Return the worst split R-hat and effective sample size over the last axis of (chains, draws, ...) `draws`."""
    values = torch.tensor(draws)
    r_hat, ess = stats.split_gelman_rubin(values).numpy(), stats.effective_sample_size(values).numpy()
    return np.fmax.reduce(r_hat, axis=-1), np.fmin.reduce(ess, axis=-1)


def _svi(model: Callable[[], Any], guide: Any, shape: tuple[int, int], batch: int) -> Draws:
    """Fit a multivariate normal guide, which keeps the posterior correlation between redundant sources."""
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.02 ** (1 / _SVI_STEPS), "clip_norm": 100.0})
    particles = min(max(batch // 4, 1), _MOST_PARTICLES)
    elbo = infer.Trace_ELBO(particles, max_plate_nesting=0, vectorize_particles=particles > 1)
    guide()
    svi = infer.SVI(model, guide, optimiser, elbo)
    losses = np.array([svi.step() for _ in range(_SVI_STEPS)]).reshape(6, -1).mean(axis=1)
    notes = {"elbo": -losses[-1], "elbo_change": losses[-2] - losses[-1]}
    if batch >= _WALKERS[0]:
        sites, notes["accepted"] = _hmc(model, guide, min(batch, _WALKERS[1]), shape[0] * shape[1])
        return {name: values.unflatten(0, shape) for name, values in sites.items()}, notes
    with torch.no_grad(), pyro.plate("chain", shape[0], dim=-2), pyro.plate("draw", shape[1], dim=-1):
        return guide(), notes


def _hmc(model: Callable[[], Any], guide: Any, walkers: int, count: int) -> tuple[dict[str, Any], float]:
    """Correct the `guide`, which is too narrow, by HMC. Return `count` draws of each site, and the acceptance rate.

    The walkers are independent copies of the model in one plate, so that one run of the model moves them all.
    NeuTra (Hoffman et al., 2019) gives them coordinates in which the guide is about a standard normal.
    """
    # The guide takes the precision of the priors, which may be single, but the momentum is in double precision.
    neutra = NeuTraReparam(guide.double().requires_grad_(False))
    stacked = pyro.plate("walkers", walkers, dim=-1)(model)
    kernel = _BoundedHMC(
        pyro.poutine.reparam(stacked, dict.fromkeys(guide.median(), neutra)),
        step_size=0.1,
        trajectory_length=_TRAJECTORY_LENGTH,
        adapt_mass_matrix=False,
        max_plate_nesting=1,
        init_strategy=infer.autoguide.init_to_sample,
    )
    kept = ceil(count / walkers)
    # Pyro's diagnostics raise a warning on a chain shorter than _FEWEST_DRAWS.
    mcmc = infer.MCMC(kernel, max(kept, _FEWEST_DRAWS), _HMC_WARMUP, disable_progbar=True)
    # A divergent trajectory must be rejected, where validation would raise an error.
    with pyro.validation_enabled(False):
        mcmc.run()
    (positions,) = mcmc.get_samples().values()
    sites = neutra.transform_sample(positions[-kept:].transpose(0, 1).flatten(0, 1)[:count])
    return sites, mcmc.diagnostics()["acceptance rate"]["chain 0"]


def _nuts(model: Callable[[], Any], shape: tuple[int, int], **settings: Any) -> Draws:
    chains, divergences = [], 0
    for _ in range(shape[0]):
        mcmc = infer.MCMC(infer.NUTS(model, **settings), shape[1], _WARMUP, disable_progbar=True)
        mcmc.run()
        chains.append(mcmc.get_samples())
        divergences += len(mcmc.diagnostics()["divergences"]["chain 0"])
    return {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}, {"divergences": divergences}


class _BoundedHMC(infer.HMC):
    """HMC whose cost stays bounded when the warm-up tries a very small step size."""

    @property
    def num_steps(self) -> int:
        return min(int(super().num_steps), _MOST_LEAPFROG_STEPS)


class _LowRankGuide(infer.autoguide.AutoLowRankMultivariateNormal):
    """Pyro's low-rank guide, with the transform that NeuTra needs. It whitens the marginals only."""

    def get_base_dist(self) -> Any:
        return pyro.distributions.Normal(torch.zeros_like(self.loc), 1.0).to_event(1)

    def get_transform(self) -> Any:
        return torch.distributions.AffineTransform(self.loc, self.get_posterior().stddev, event_dim=1)
