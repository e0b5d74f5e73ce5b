"""Pyro's posterior round the fitted trust and tables. docs/uncertainty.md explains its likelihood."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.core.wording import require_known, show
from consilience.models.bridges.rater_model import SITES
from consilience.models.bridges.rater_posterior import Rows, draw_raters
from consilience.models.bridges.sampling import convergence, sample
from consilience.models.learning import tables
from consilience.models.learning.crowds import rater_sources
from consilience.models.learning.state import TrainingState
from consilience.models.learning.updating import new_rows
from consilience.models.model import FittedModel
from consilience.models.sources.crowd import Crowd
from consilience.models.trust.messages import Messages, combine, log_messages
from consilience.models.trust.numbers import converted
from consilience.models.trust.reports import Reports

with needing("pyro"):
    import pyro
    import torch
    from pyro import distributions

# The draws of the raters' tables may hold this many numbers.
_MOST_DRAWN = 50_000_000
_TRUST = ("nu", "fault_rate", "sharpness")


def draw(
    model: FittedModel,
    state: TrainingState,
    raters: xr.Dataset | None,
    rows: Rows,
    method: str,
    priors: Mapping[str, Any],
    shape: tuple[int, int],
) -> xr.Dataset:
    """Return (chains, draws) draws: of the trust given the labels, and of the `raters` given their answers."""
    require_known(priors, (*_TRUST, *SITES), noun="quantity with a prior", where="priors")
    labelled, sites = (rows.labels >= 0).all(), {name: priors[name] for name in SITES if name in priors}
    if not _can_draw(raters, shape, required=bool(sites) or not labelled):
        raters = None
    reports = _labelled_reports(model, state, rows)
    likelihood = _TrustModel(model, state, reports, {name: priors[name] for name in _TRUST if name in priors})
    if labelled and raters is None:
        return _draw_trust(model, state, likelihood, method, shape)
    # With no labels to judge a classifier by, its agreement with the others does.
    faults = {} if len(reports.labels) or labelled else likelihood.priors["fault_rate"]
    faults = {at: prior for at, prior in faults.items() if not isinstance([*model.sources.values()][at], Crowd)}
    if not len(reports.labels):
        likelihood.priors = {quantity: {} for quantity in _TRUST}
    drawn, rates = draw_raters(model, state, raters, rows, priors=sites, faults=faults, method=method, shape=shape)
    moved = {} if labelled else _moved_tables(model, state, drawn)
    trust = _draw_trust(model, state, likelihood, method, shape, rates, moved)
    return trust.merge(drawn, compat="no_conflicts", join="exact").assign_attrs(drawn.attrs)


def _can_draw(raters: xr.Dataset | None, shape: tuple[int, int], *, required: bool) -> bool:
    if raters is None:
        return False
    if raters["is_rule"].all():
        problem = "The raters are all rules, which name one class or keep silent. Only labels give those a posterior."
    elif raters["confusion"].size * shape[0] * shape[1] > _MOST_DRAWN:
        problem = f"The draws of the raters' tables would pass the limit of {_MOST_DRAWN:,} numbers. Ask for fewer."
        if not required:
            warnings.warn(f"{problem} Their rates are left out.", stacklevel=4)
    else:
        return True
    if required:
        raise ValueError(problem)
    return False


def _labelled_reports(model: FittedModel, state: TrainingState, rows: Rows) -> Reports:
    """Return held-out reports on labelled rows. A crowd, or rows without labels, can be held out only in `fit`."""
    if (rows.labels < 0).any() or any(isinstance(source, Crowd) for source in model.sources.values()):
        return state.held_out().labelled()
    y, weights = (pd.Series(values, rows.batch.index) for values in (model.classes[rows.labels], rows.weights))
    new = new_rows(model, state, rows.batch, y, sample_weight=weights)
    return state.held_out(new.bounded(state.settings.seed), counted=new.digests[0] in state.rows.digests)


def _moved_tables(model: FittedModel, state: TrainingState, drawn: xr.Dataset) -> dict[int, Floats]:
    """Move the prior and each voter's table, by node, as the draws move round their mean."""
    moved, fitted = {}, model.network.tables
    ratios = {name: (draws / draws.mean(["chain", "draw"])).fillna(1).to_numpy() for name, draws in drawn.items()}
    if np.array_equal(model.prior, state.class_shares):
        moved[0] = fitted[0] * ratios["prevalence"]
    for at, raters in rater_sources(model, state).items():
        if at in state.priors and at not in model.joined and not drawn["is_rule"][raters.start]:
            votes, leaf = state.priors[at].votes, model.leaves[at]
            moved[leaf] = fitted[leaf] * np.where(votes >= 0, ratios["confusion"][:, :, raters.start][..., votes], 1)
    return {node: table / table.sum(axis=-1, keepdims=True) for node, table in moved.items()}


def _draw_trust(
    model: FittedModel,
    state: TrainingState,
    likelihood: "_TrustModel",
    method: str,
    shape: tuple[int, int],
    fault_rates: Mapping[int, Floats] | None = None,
    moved: Mapping[int, Floats] | None = None,
) -> xr.Dataset:
    """Draw the trust and the tables. Some `fault_rates`, by source, and `moved` tables, by node, are drawn already."""
    network, moved = model.network, moved or {}
    sites, notes = sample(likelihood, method, shape, state.settings.seed)
    values = {quantity: likelihood.gather(quantity, sites, shape).numpy() for quantity in likelihood.priors}
    for source, rates in (fault_rates or {}).items():
        values["fault_rate"][..., source] = rates
    variables, rng = dict[str, Any](), np.random.default_rng(state.settings.seed)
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
        if node in model.leaves and np.isnan(state.settings.fault_rate[source := model.leaves.index(node)]):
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
    """For each node with a learned table, return how many rows each state of its parents had."""
    counts, joined = state.rows.counts, model.numbers.joined
    rows = {model.leaves[source]: seen.sum(axis=1) for source, seen in counts.items() if source not in model.joined}
    if joined is not None:
        for family in joined.families[1:]:
            scope = tuple(sorted(family))
            seen = np.exp(joined.log_marginal([((0,), state.rows.class_counts[None])], scope))[0]
            rows[family[-1]] = seen.transpose([scope.index(node) for node in family]).sum(axis=-1)
    return rows


class _TrustModel:
    """The likelihood of the labels, with one site for each unknown of each source. What the user fixed has none."""

    def __init__(self, model: FittedModel, state: TrainingState, reports: Reports, priors: Mapping[str, Any]) -> None:
        trust, settings, names = model.trust, state.settings, np.array(list(model.sources))
        one, apart = torch.tensor(1.0, dtype=torch.float64), ~np.isin(np.arange(len(names)), model.joined)
        defaults = {
            "nu": (distributions.Gamma(2 * one, 2 * one), np.isnan(settings.nu) & (trust.nu_all > 0) & apart),
            "fault_rate": (distributions.Beta(one, 4 * one), trust.is_classifier & np.isnan(settings.fault_rate)),
            "sharpness": (distributions.LogNormal(0 * one, one / 2), trust.is_classifier & settings.calibrate),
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
        numbers = replace(model.numbers, prior=trust.class_shares)
        self._numbers = _tensors(numbers)
        self._fitted = _tensors(
            {"nu": trust.nu_all, "fault_rate": trust.fault_rate, "sharpness": trust.sharpness_alone}
        )
        self._rows = _tensors((reports, *Messages(numbers, reports).sent(reports.present)))

        # Fitting also weighed simulated failures, whose pull on the exponents just cancels that of the real rows.
        kept, nu = state.held_out().labelled(), self._fitted["nu"].clone().requires_grad_()
        self._together(nu, *_tensors((kept, *Messages(numbers, kept).sent(kept.present)))).backward()
        self._pull = -nu.grad * reports.weights.sum() / max(kept.weights.sum(), 1)

    def gather(self, quantity: str, sites: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Any:
        """Put the sites of a quantity side by side. A source that has none keeps its fitted value."""
        values = [sites.get(f"{quantity}{source}", fitted) for source, fitted in enumerate(self._fitted[quantity])]
        return torch.stack([value.double().expand(shape) for value in values], dim=-1)

    def _together(self, nu: Any, reports: Reports, messages: Any, exponents: Any) -> Any:
        scale = torch.where(reports.present.sum(dim=0) > 1, (nu / self._fitted["nu"].clamp_min(1e-30))[:, None], 1.0)
        logs = combine(self._numbers, reports, messages, exponents * scale)
        return logs.gather(1, reports.labels[:, None])[:, 0] @ reports.weights

    def __call__(self) -> None:
        sites = {
            f"{q}{i}": pyro.sample(f"{q}{i}", prior) for q, free in self.priors.items() for i, prior in free.items()
        }
        drawn, reports = {quantity: self.gather(quantity, sites) for quantity in self.priors}, self._rows[0]
        pyro.factor("together", self._together(drawn["nu"], *self._rows) + self._pull @ drawn["nu"])
        trust = self._numbers.trust.moved(**drawn)
        alone = log_messages(trust, reports.probabilities, torch.ones_like(reports.present[0]))
        truth = alone.take_along_dim(reports.labels[None, :, None], dim=2)[..., 0]
        pyro.factor("alone", (truth * reports.weights)[reports.present & trust.is_classifier[:, None]].sum())


def _tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: torch.tensor(values) for name, values in value.items()}
    return converted(
        value, lambda _, values: torch.tensor(values.astype(np.int64) if values.dtype.kind == "i" else values)
    )
