"""Credible intervals from the draws of a posterior."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from consilience.core.chunks import for_chunks
from consilience.core.extras import needing
from consilience.core.wording import listing, show
from consilience.models.torch_module import boosts, calibrated, log_posterior, stacked

with needing("pyro"):
    import torch

if TYPE_CHECKING:
    from consilience.models.bayes import BayesFusion


def intervals(fusion: "BayesFusion", posterior: xr.Dataset, X: Any, level: float) -> xr.Dataset:
    if not 0 < level < 1:
        raise ValueError(f"level is {show(level)}. Give a share between 0 and 1, such as 0.9.")
    names = list(fusion.sources_)
    if not isinstance(posterior, xr.Dataset) or list(posterior.indexes.get("source", [])) != names:
        raise ValueError(f"Give the Dataset that this fusion's posterior(X, y) returned, for {listing(names)}.")
    shares = [(1 - level) / 2, 0.5, (1 + level) / 2]
    bounds = posterior[["reliability", "fault_rate", "nu"]].reset_coords(drop=True).quantile(shares, ["chain", "draw"])
    bounds = bounds.rename(quantile="bound").assign_coords(bound=["lower", "median", "upper"]).transpose(..., "bound")
    if X is None:
        return bounds

    def drawn(name: str) -> Any:
        values = posterior[name].transpose("chain", "draw", ...).to_numpy()
        return torch.tensor(values.reshape(-1, 1, *values.shape[2:]))

    module, batch = fusion.to_torch(), fusion._read(X)
    reports = module.inputs(X)
    own, present = module.posteriors(reports)
    nu, fault_rate, sharpness = drawn("nu"), drawn("fault_rate") * module.soft, drawn("sharpness")
    tables = {i: drawn(f"{name}_table")[:, 0].mT for i, name in enumerate(names) if not module.soft[i]}
    confusion = stacked(fusion._compiled.trust.confusion_alone, len(module.mix))
    out = np.empty((batch.rows, len(module.mix), len(shares)))

    def work(rows: slice) -> None:
        evidence = calibrated(own[rows], module.floor[:, None], sharpness[..., None], module.bias, module.mix)
        evidence *= boosts(own[rows], confusion, module.mix)
        for source, table in tables.items():
            evidence[:, :, source] = table[:, reports[names[source]][rows].clamp_min(0)]
        fused = log_posterior(evidence, fault_rate, nu * present[rows], module.mix, module.prior).exp()
        out[rows] = np.moveaxis(np.quantile(fused.numpy(), shares, axis=0), 0, -1)

    for_chunks(work, batch.rows, len(nu) * len(names) * len(module.mix), threaded=False)
    probability = xr.DataArray(out, {"label": fusion.classes_}, ("sample", "label", "bound"))
    return bounds.assign(probability=probability).assign_coords(batch.coordinate())
