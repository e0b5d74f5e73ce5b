"""Credible intervals from the draws of a posterior."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.wording import listing, show
from consilience.models.engines.recognition import allowing_for_unknown
from consilience.models.model import FittedModel
from consilience.models.trust.messages import log_posterior
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Report, Reports, report_of

# Rows are taken in chunks, so that the probabilities under all draws hold at most about this many numbers.
_HELD_VALUES = 2**23


def intervals(
    model: FittedModel, posterior: xr.Dataset, batch: Batch | None, level: float, rates: Iterable[str]
) -> xr.Dataset:
    """Return equal-tailed intervals for the trust, any `rates` that were drawn, and a `batch`'s probabilities."""
    if not 0 < level < 1:
        raise ValueError(f"level is {show(level)}. Give a probability between 0 and 1, such as 0.9.")
    names = list(model.sources)
    if not isinstance(posterior, xr.Dataset) or list(posterior.indexes.get("source", [])) != names:
        raise ValueError(f"Give the Dataset that this fusion's posterior(X, y) returned, for {listing(names)}.")
    shares = [(1 - level) / 2, 0.5, (1 + level) / 2]
    drawn = posterior[[name for name in ("reliability", "fault_rate", "nu", *rates) if name in posterior]]
    bounds = drawn.reset_coords(drop=True).quantile(shares, ["chain", "draw"], skipna=False)
    bounds = bounds.rename(quantile="bound").assign_coords(bound=["lower", "median", "upper"]).transpose(..., "bound")
    if batch is None:
        return bounds
    draws = list(_drawn_models(model, posterior))
    out = np.empty((batch.rows, len(model.classes), len(shares)))
    step = max(1, _HELD_VALUES // (max(len(draws), len(names)) * len(model.classes)))
    for start in range(0, batch.rows, step):
        rows = slice(start, min(start + step, batch.rows))
        redrawn = zip(draws, _drawn_reports(model, posterior, batch, rows), strict=False)
        numbers = model.numbers(batch, rows)
        fused = [
            log_posterior(draw, replace(Reports.of(reports, draw.tables, draw.trust.class_shares), numbers=numbers))
            for draw, reports in redrawn
        ]
        out[rows] = np.moveaxis(np.quantile(np.exp(fused), shares, axis=0), 0, -1)
    out = allowing_for_unknown(out, model, batch)
    probability = xr.DataArray(out, {"label": model.classes}, ("sample", "label", "bound"))
    return bounds.assign(probability=probability).assign_coords(batch.coordinate())


def _drawn_reports(model: FittedModel, posterior: xr.Dataset, batch: Batch, rows: slice) -> Iterator[list[Report]]:
    """Yield the sources' reports under each draw."""
    by_source = [
        source.posterior_reports(batch.readings(name, rows), report.values, posterior)
        if name in batch.columns
        else repeat(report.values)
        for (name, source), report in zip(model.sources.items(), model.reports(batch, rows).by_source, strict=True)
    ]
    return (list(map(report_of, drawn)) for drawn in zip(*by_source, strict=False))


def _drawn_models(model: FittedModel, posterior: xr.Dataset) -> Iterator[Parameters]:
    """Yield the parameters of the fitted model, including its terms, with each draw's values in place."""
    network = model.network
    drawn: dict[Any, Any] = {
        name: values.transpose("chain", "draw", ...).to_numpy() for name, values in posterior.items()
    }
    for at in np.ndindex(drawn["nu"].shape[:2]):
        tables = tuple(
            drawn[f"{name}_table"][at] if f"{name}_table" in drawn else table
            for name, table in zip(network.names, network.tables, strict=True)
        )
        trust = model.trust.moved(**{name: drawn[name][at] for name in ("nu", "fault_rate", "sharpness")})
        yield replace(model, network=replace(network, tables=tables), trust=trust).parameters
