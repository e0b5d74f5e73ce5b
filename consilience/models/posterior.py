"""Pyro's posterior over what is learned. The model is the fusion itself, with real faults and no allowance for more."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.core.wording import require_known, show
from consilience.models.torch_module import boosts, calibrated, log_posterior, stacked
from consilience.models.trust import tables
from consilience.models.trust.experience import Experience
from consilience.models.trust.sample import Sample

with needing("pyro"):
    import pyro
    import torch
    from pyro import distributions, infer
    from pyro.ops import stats

_SVI_STEPS = 600
_WARMUP = 200
# The two parts of the likelihood see the same labels. At full weight, intervals were too narrow in simulation.
_SHARED_LABELS = 0.75
_FEWEST_DRAWS = 4


def draw(
    experience: Experience,
    sample: Sample,
    states: Mapping[str, Sequence[Any] | None],
    classes: Any,
    method: str,
    priors: Mapping[str, Any],
    shape: tuple[int, int],
) -> xr.Dataset:
    """Return (chains, draws) draws given the labelled `sample`. `states` names the sources and their states."""
    if method not in ("svi", "nuts"):
        raise ValueError(f"method is {show(method)}. Give 'svi' or 'nuts'.")
    if shape[0] < 1 or shape[1] < _FEWEST_DRAWS:
        raise ValueError(f"Ask for at least 1 chain and {_FEWEST_DRAWS} draws, not {shape[0]} and {shape[1]}.")
    names = list(states)
    model = _Model(experience, sample, names, priors)
    # Pyro's parameters and torch's generator are global, and the caller's must come through untouched.
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        torch.manual_seed(experience.settings.seed)
        sites, notes = (_svi if method == "svi" else _nuts)(model, shape)
    values = {name: model.gather(name, sites, shape).numpy() for name in model.priors}
    variables: dict[str, Any] = {}
    rng = np.random.default_rng(experience.settings.seed)
    for source, (name, own) in enumerate(states.items()):
        if own is not None:
            drawn, values["fault_rate"][..., source] = _draw_table(experience, source, shape, rng)
            variables[f"{name}_table"] = xr.DataArray(
                drawn,
                {"label": classes, f"{name}_state": state_array(own)},
                ("chain", "draw", "label", f"{name}_state"),
            )
    learned = torch.tensor(np.stack([values["nu"], values["fault_rate"]], axis=-1))
    values["reliability"] = 1 - values["fault_rate"]
    variables |= {name: (("chain", "draw", "source"), value) for name, value in values.items()}
    coordinates = {
        "chain": np.arange(shape[0]),
        "draw": np.arange(shape[1]),
        "source": names,
        "r_hat": ("source", np.fmax.reduce(stats.split_gelman_rubin(learned).numpy(), axis=-1)),
        "ess": ("source", np.fmin.reduce(stats.effective_sample_size(learned).numpy(), axis=-1)),
    }
    return xr.Dataset(variables, coordinates, {"method": method, "rows": len(sample.labels), **notes})


def _draw_table(
    experience: Experience, source: int, shape: tuple[int, int], rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """A table's posterior is a Dirichlet, and its fault rate follows from it."""
    counts, prior, mix = experience.memory.counts[source], experience.pseudo_counts[source], experience.mix
    assert counts is not None
    assert prior is not None
    # A strong prior was itself learned from these counts, and would have them count twice.
    prior = prior / max(prior.mean(), 1)
    drawn = np.stack([rng.dirichlet(np.maximum(row, 1e-9), shape) for row in counts + prior], axis=-2)
    given = np.nan_to_num(experience.settings.fault_rate[source])
    drawn = (1 - given) * drawn + given * (mix @ drawn)[..., None, :]
    return drawn, tables.fault_share(drawn, mix, tables.unlikely_cells(experience.tables[source], mix, counts.sum()))


class _Model:
    """The likelihood of the labels, with one site for each unknown of each source.

    It is a composite of two parts. Each classifier alone must predict the labels, which is what identifies its fault
    rate; and so must all sources together, which identifies the exponents.
    """

    def __init__(self, experience: Experience, sample: Sample, names: list[str], priors: Mapping[str, Any]) -> None:
        trust, one = experience.trust, torch.tensor(1.0, dtype=torch.float64)
        defaults = {
            "nu": (distributions.Gamma(2 * one, 2 * one), np.ones(len(names), dtype=bool)),
            "fault_rate": (distributions.Beta(one, 4 * one), sample.soft),
            "sharpness": (distributions.LogNormal(0 * one, one / 2), sample.soft & experience.settings.calibrate),
        }
        require_known(priors, defaults, noun="quantity with a prior", where="priors")
        self.priors: dict[str, dict[int, Any]] = {}
        for quantity, (default, free) in defaults.items():
            given = priors.get(quantity, {})
            given = given if isinstance(given, Mapping) else dict.fromkeys(np.array(names)[free].tolist(), given)
            require_known(
                given, np.array(names)[free].tolist(), noun=f"source with a {quantity} to draw", where="priors"
            )
            for name, prior in given.items():
                if not isinstance(prior, distributions.TorchDistribution | distributions.Distribution) or prior.shape():
                    raise ValueError(
                        f"The prior of {quantity} for {show(name)} must be a Pyro distribution of one number."
                    )
            self.priors[quantity] = {
                source: given.get(names[source], default) for source in np.flatnonzero(free).tolist()
            }
        self._count, self._rows = len(names), torch.tensor(sample.probabilities.transpose(1, 0, 2))
        self._present, self._labels = torch.tensor(sample.present.T), torch.tensor(sample.labels)[:, None]
        self._floor, self._bias, self._mix = map(torch.tensor, (trust.floor[:, None], trust.bias, trust.mix))
        self._boosts = boosts(self._rows, stacked(trust.confusion_alone, len(trust.mix)), self._mix)
        self._scored = self._present & torch.tensor(sample.soft)

    def gather(self, quantity: str, sites: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Any:
        """Put the sites of a quantity side by side. A source that has none gets the neutral value."""
        neutral = torch.full(shape, float(quantity != "fault_rate"), dtype=torch.float64)
        return torch.stack([sites.get(f"{quantity}{i}", neutral).double() for i in range(self._count)], dim=-1)

    def __call__(self) -> None:
        sites = {f"{q}{i}": pyro.sample(f"{q}{i}", prior) for q, own in self.priors.items() for i, prior in own.items()}
        nu, fault_rate, sharpness = (self.gather(quantity, sites) for quantity in self.priors)
        evidence = calibrated(self._rows, self._floor, sharpness[:, None], self._bias, self._mix) * self._boosts
        fused = log_posterior(evidence, fault_rate, nu * self._present, self._mix, self._mix)
        pyro.factor("labels", fused.gather(1, self._labels).sum())
        own = evidence.take_along_dim(self._labels[..., None], dim=2)[..., 0] / (evidence @ self._mix)
        pyro.factor("each", _SHARED_LABELS * ((1 - fault_rate) * own + fault_rate)[self._scored].log().sum())


def _svi(model: Callable[[], None], shape: tuple[int, int]) -> tuple[dict[str, Any], dict[str, float]]:
    """Fit a multivariate normal, which keeps the correlation between sources that repeat each other."""
    guide = infer.autoguide.AutoMultivariateNormal(model)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.02 ** (1 / _SVI_STEPS), "clip_norm": 100.0})
    svi = infer.SVI(model, guide, optimiser, infer.Trace_ELBO())
    losses = np.array([svi.step() for _ in range(_SVI_STEPS)]).reshape(6, -1).mean(axis=1)
    with torch.no_grad(), pyro.plate("chain", shape[0], dim=-2), pyro.plate("draw", shape[1], dim=-1):
        return guide(), {"elbo": -losses[-1], "elbo_change": losses[-2] - losses[-1]}


def _nuts(model: Callable[[], None], shape: tuple[int, int]) -> tuple[dict[str, Any], dict[str, float]]:
    chains, divergences = [], 0
    for _ in range(shape[0]):
        mcmc = infer.MCMC(infer.NUTS(model, full_mass=True), shape[1], _WARMUP, disable_progbar=True)
        mcmc.run()
        chains.append(mcmc.get_samples())
        divergences += len(mcmc.diagnostics()["divergences"]["chain 0"])
    return {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}, {"divergences": divergences}
