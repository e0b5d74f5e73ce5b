"""The posterior of the trust and the tables, in Pyro. docs/guides/uncertainty.md explains its likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.arrays import converted
from consilience.core.batch import Batch
from consilience.core.extras import needing
from consilience.core.numerics import MISSING, Floats, Integers
from consilience.core.states import state_array
from consilience.core.wording import require_known, show
from consilience.inference.program import Program
from consilience.inference.schedule import Output
from consilience.models.bridges.sampling import convergence, sample
from consilience.models.bridges.torch_terms import with_readings
from consilience.models.learning.rows import count_rows
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import held_out_reports, training_of
from consilience.models.model import FittedModel
from consilience.models.sources import tables
from consilience.models.trust.messages import Messages, combine, log_messages
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

with needing("pyro"):
    import pyro
    import torch
    from pyro import distributions

TRUST = ("nu", "fault_rate", "sharpness")


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The data that a posterior is conditioned on. A row without a label has the label -1."""

    batch: Batch
    labels: Integers
    weights: Floats


def labelled_reports(model: FittedModel, state: TrainingState, rows: Rows) -> Reports:
    """Return out-of-fold reports on the labelled rows.

    With a crowd or with unlabelled rows, only `fit` can hold rows out, so the stored validation sample is used.
    """
    if (rows.labels < 0).any() or any(source.needs_others for source in model.sources.values()):
        return state.held_out().labelled()
    y, weights = (pd.Series(values, rows.batch.index) for values in (model.classes[rows.labels], rows.weights))
    training = training_of(model, state, rows.batch, y, sample_weight=weights)
    new = count_rows(held_out_reports(model.sources, rows.batch), state.priors, training)
    new = replace(new, numbers=model.numbers(rows.batch, slice(0, rows.batch.rows)))
    return state.held_out(new.bounded(state.settings.seed), counted=new.digests[0] in state.rows.digests)


def draw_trust(
    model: FittedModel,
    state: TrainingState,
    likelihood: "TrustModel",
    method: str,
    shape: tuple[int, int],
    fault_rates: Mapping[int, Floats] | None = None,
    moved: Mapping[int, Floats] | None = None,
) -> xr.Dataset:
    """Draw the trust and the tables, for `shape` (chains, draws).

    `fault_rates`, by source, and the tables `moved`, by node, are draws that the rater model has already made.
    """
    network = model.network
    moved = moved or {}
    sites, notes = sample(likelihood, method, shape, state.settings.seed)
    values = {quantity: likelihood.gather(quantity, sites, shape).numpy() for quantity in likelihood.priors}
    for source, rates in (fault_rates or {}).items():
        values["fault_rate"][..., source] = rates
    variables = dict[str, Any]()
    rng = np.random.default_rng(state.settings.seed)
    prior = {0: state.rows.class_counts.sum()} if 0 in moved else {}
    for node, rows in (prior | _rows_behind(model, state)).items():
        # A table's posterior is a Dirichlet, whose mean is the fitted table.
        table = network.tables[node]
        drawn = rng.gamma(table * (rows[..., None] + table.shape[-1]), size=shape + table.shape)
        drawn = moved.get(node, drawn / drawn.sum(axis=-1, keepdims=True))
        axes = {
            f"{network.names[n]}_state" if n else "label": state_array(network.states[n]) for n in network.family(node)
        }
        variables[f"{network.names[node]}_table"] = xr.DataArray(drawn, axes, ("chain", "draw", *axes))
        source = model.leaves.index(node) if node in model.leaves else MISSING
        if source != MISSING and source not in model.dependent and np.isnan(state.settings.fault_rate[source]):
            unlikely = tables.unlikely_cells(table, state.class_shares, rows.sum())
            values["fault_rate"][..., source] = tables.fault_share(drawn, state.class_shares, unlikely)
    r_hat, ess = convergence(np.stack([values["nu"], values["fault_rate"]], axis=-1))
    values["reliability"] = 1 - values["fault_rate"]
    variables |= {name: (("chain", "draw", "source"), value) for name, value in values.items()}
    coordinates = {
        "chain": np.arange(shape[0]),
        "draw": np.arange(shape[1]),
        "source": list(model.sources),
        "r_hat": ("source", r_hat),
        "ess": ("source", ess),
    }
    return xr.Dataset(variables, coordinates, {"method": method, "rows": likelihood.rows, **notes})


def _rows_behind(model: FittedModel, state: TrainingState) -> dict[int, Floats]:
    """For each node with a learned table, return the number of training rows in each state of its parents."""
    counts, network = state.rows.counts, model.network
    rows = {model.leaves[source]: seen.sum(axis=1) for source, seen in counts.items() if source not in model.dependent}
    counted = replace(network, tables=(state.rows.class_counts, *network.tables[1:]))
    nodes = network.ancestry(model.leaves) - {0, *model.leaves}
    nodes |= {network.numbers[name] for at, name in enumerate(model.sources) if at in counts and at in model.dependent}
    for node in sorted(node for node in nodes if network.names[node] not in model.kept):
        shares = Program(counted, (), (Output("cavity", node),)).unconditional
        rows[node] = state.rows.class_counts.sum() * shares.reshape(network.tables[node].shape).sum(axis=-1)
    return rows


class TrustModel:
    """A Pyro model of the labels, with one sample site for each trust parameter that the user did not fix."""

    def __init__(self, model: FittedModel, state: TrainingState, reports: Reports, priors: Mapping[str, Any]) -> None:
        trust = model.trust
        settings = state.settings
        names = np.array(list(model.sources))
        one = torch.tensor(1.0, dtype=torch.float64)
        independent = ~np.isin(np.arange(len(names)), model.dependent)
        defaults = {
            "nu": (distributions.Gamma(2 * one, 2 * one), np.isnan(settings.nu) & (trust.nu_all > 0) & independent),
            "fault_rate": (
                distributions.Beta(one, 4 * one),
                trust.is_classifier & np.isnan(settings.fault_rate) & independent,
            ),
            "sharpness": (
                distributions.LogNormal(0 * one, one / 2),
                trust.is_classifier & settings.calibrate & independent,
            ),
        }
        self.rows = len(reports.labels)
        self.priors: dict[str, dict[int, Any]] = {}
        for quantity, (default, free) in defaults.items():
            given = priors.get(quantity, {})
            given = given if isinstance(given, Mapping) else dict.fromkeys(names[free].tolist(), given)
            require_known(given, names[free].tolist(), noun=f"source with a {quantity} to draw", where="priors")
            for name, prior in given.items():
                if not isinstance(prior, distributions.Distribution) or prior.shape():
                    raise ValueError(
                        f"The prior of {quantity} for {show(name)} must be a Pyro distribution of one number."
                    )
            self.priors[quantity] = {
                source: given.get(names[source], default) for source in np.flatnonzero(free).tolist()
            }
        fitted = zip(TRUST, (trust.nu_all, trust.fault_rate, trust.sharpness_alone), strict=True)
        self._fitted = {quantity: torch.tensor(values) for quantity, values in fitted}
        self._rows = _in_torch(model, reports)

        # The fit also included simulated faults. At its optimum their gradient cancels that of the real rows, so adding
        # it as a linear term centres the posterior on the fitted exponents.
        kept = state.held_out().labelled()
        nu = self._fitted["nu"].clone().requires_grad_()
        self._fused_log_likelihood(nu, *_in_torch(model, kept)).backward()
        self._penalty_gradient = -nu.grad * reports.weights.sum() / max(kept.weights.sum(), 1)

    def gather(self, quantity: str, sites: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Any:
        """Stack the sites of one quantity along a source axis. A source without a site keeps its fitted value."""
        values = [sites.get(f"{quantity}{source}", fitted) for source, fitted in enumerate(self._fitted[quantity])]
        return torch.stack([value.double().expand(shape) for value in values], dim=-1)

    def _fused_log_likelihood(
        self, nu: Any, parameters: Parameters, reports: Reports, messages: Any, exponents: Any
    ) -> Any:
        scale = torch.where(reports.present.sum(dim=0) > 1, (nu / self._fitted["nu"].clamp_min(1e-30))[:, None], 1.0)
        logs = combine(parameters, reports, messages, exponents * scale)
        return logs.gather(1, reports.labels[:, None])[:, 0] @ reports.weights

    def __call__(self) -> None:
        sites = {
            f"{q}{i}": pyro.sample(f"{q}{i}", prior) for q, free in self.priors.items() for i, prior in free.items()
        }
        drawn = {quantity: self.gather(quantity, sites) for quantity in self.priors}
        parameters, reports, *_ = self._rows
        pyro.factor(
            "together", self._fused_log_likelihood(drawn["nu"], *self._rows) + self._penalty_gradient @ drawn["nu"]
        )
        trust = parameters.trust.moved(**drawn)
        alone = log_messages(trust, reports.probabilities, torch.ones_like(reports.present[0]))
        truth = alone.take_along_dim(reports.labels[None, :, None], dim=2)[..., 0]
        pyro.factor("alone", (truth * reports.weights)[reports.present & trust.is_classifier[:, None]].sum())


def _in_torch(model: FittedModel, reports: Reports) -> tuple[Parameters, Reports, Any, Any]:
    """Return the parameters, and the reports, log messages and exponents of some rows, as tensors."""
    parameters = replace(model.parameters, prior=model.trust.class_shares)
    tensors, rows, messages, exponents = converted(
        (parameters, reports, *Messages(parameters, reports).sent(reports.present)),
        lambda _, values: torch.tensor(values.astype(np.int64) if values.dtype.kind == "i" else values),
    )
    return with_readings(tensors, model, reports.numbers, reports.present, reports.folds), rows, messages, exponents
